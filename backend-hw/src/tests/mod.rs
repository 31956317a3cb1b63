//! Runs the safe layer and this backend against a [`stand_in`] for each driver.

mod calls;
mod memory;
mod stand_in;
mod transports;

use std::fmt::Debug;
use std::sync::Arc;

use softverbs_api::*;

use self::stand_in::{Nic, nic};

const MESSAGE: &[u8; 8] = b"8 bytes!";

/// An open stand-in device. Dropping it fails the test if the driver has met a fault.
struct Fixture {
    host: Host,
    context: Context,
    pd: Pd,
    cq: Cq,
}

/// Makes `device` the stand-in of this thread.
fn host_with(device: Nic) -> Host {
    nic(|nic| *nic = device);
    Host::new(Arc::new(stand_in::provider()))
}

impl Fixture {
    fn new(driver: &'static str) -> Self {
        let host = host_with(Nic::new(driver));
        let context = host.open("nic0").unwrap();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(16).unwrap());
        Self { host, context, pd, cq }
    }

    fn init(&self, qp_type: QpType) -> QpInit {
        QpInit::new(qp_type, &self.cq, QpCap::new(2, 2))
    }

    /// Creates a QP in RTS, which is connected to itself.
    fn ready(&self, init: &QpInit) -> Qp {
        let qp = self.pd.create_qp(init).unwrap();
        qp.bring_up(&QpAttr::default()).unwrap();
        qp
    }

    /// Returns a buffer that holds [`MESSAGE`].
    fn message(&self) -> Buf {
        self.pd.buf_from(MESSAGE).unwrap()
    }

    /// Takes the next completion, which must have succeeded.
    fn completion(&self) -> Completion {
        let completion = self.cq.poll().unwrap().expect("a completion");
        completion.result().unwrap();
        completion
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let (driver, faults) = nic(|nic| (nic.driver, nic.faults.clone()));
        assert!(faults.is_empty() || std::thread::panicking(), "on {driver}: {faults:?}");
    }
}

/// Checks that a call has failed with `kind`, and that its explanation contains `words`.
#[track_caller]
fn refused<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) {
    let error: Error = result.map_err(Into::into).unwrap_err();
    assert!(error.kind() == kind && error.explanation().contains(words), "{error}");
}
