//! Every failure names its cause: in a completion, an event, a refused call or the CM.

mod calls;
mod cm;
mod completions;
mod events;
mod warnings;

use std::fmt::Display;
use std::time::Duration;

use softverbs::sim::{Network, Simulation};
use softverbs::{Context, Cq, Error, Host, Pd, Qp, QpAttr, QpCap, QpInit, QpType, Result};
use softverbs::{ErrorKind, SendRequest, WcStatus};

const PATIENCE: Duration = Duration::from_secs(100);

/// Asserts that `text` has each of `parts`, in that order.
#[track_caller]
fn says(text: impl Display, parts: &[&str]) {
    let text = text.to_string();
    println!("{text}");
    parts.iter().fold(&text[..], |rest, part| match rest.split_once(part) {
        Some((_, rest)) => rest,
        None => panic!("{text:?} does not say {part:?}"),
    });
}

/// A QP on a device of its own, with one CQ.
struct End {
    context: Context,
    pd: Pd,
    cq: Cq,
    qp: Qp,
}

impl End {
    fn new(host: &Host, qp_type: QpType) -> Result<Self> {
        let context = host.open_default()?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(8)?);
        let qp = pd.create_qp(&QpInit::new(qp_type, &cq, QpCap::new(16, 16)))?;
        Ok(Self { context, pd, cq, qp })
    }

    /// Brings the QP up with the usual attributes, after `change` has edited them.
    fn connect(&self, peer: &Self, change: impl FnOnce(QpAttr) -> QpAttr) -> Result<()> {
        self.qp.bring_up(&change(self.qp.endpoint()?.qp_attr(&peer.qp.endpoint()?)))
    }

    /// Returns the error of the next completion, which must have `status`.
    #[track_caller]
    fn failure(&self, status: WcStatus) -> Error {
        let error = self.cq.wait(PATIENCE).unwrap().result().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Completion(status), "{error}");
        error
    }

    #[track_caller]
    fn fails(&self, request: SendRequest<'_>, status: WcStatus) -> Error {
        self.qp.post_send(request).unwrap();
        self.failure(status)
    }

    /// Returns the explanation of the next asynchronous event, which must be of `kind`.
    #[track_caller]
    fn event(&self, kind: softverbs::AsyncEventKind) -> String {
        let event = self.context.wait_event(PATIENCE).unwrap();
        assert_eq!(event.kind, kind);
        event.explanation.expect("an explanation")
    }
}

/// Makes two ends at 10.0.0.1 and 10.0.0.2, which are not yet connected.
fn ends(network: &Network, qp_type: QpType) -> Result<(End, End)> {
    Ok((End::new(&network.host()?, qp_type)?, End::new(&network.host()?, qp_type)?))
}

fn joined((a, b): (End, End)) -> Result<(End, End)> {
    a.connect(&b, |attr| attr)?;
    b.connect(&a, |attr| attr)?;
    Ok((a, b))
}

/// Makes two connected RC ends, and the simulation that they are in.
fn pair() -> Result<(Simulation, End, End)> {
    let sim = Simulation::new(0);
    let (a, b) = joined(ends(&sim, QpType::Rc)?)?;
    Ok((sim, a, b))
}

/// Makes two connected RC ends that share only the wire, as two processes do.
fn pair_apart() -> Result<(Network, End, End)> {
    let here = Network::udp()?;
    let there = Network::builder().join(&here.id().expect("a udp network has an id"))?;
    let (a, b) = (End::new(&here.host()?, QpType::Rc)?, End::new(&there.host()?, QpType::Rc)?);
    joined((a, b)).map(|(a, b)| (here, a, b))
}
