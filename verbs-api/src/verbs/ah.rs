//! Address handles.

use std::sync::Arc;

use super::book::Rider;
use super::{Completion, Pd, destroyed};
use crate::raw::{AhHandle, reply_address};
use crate::{AhAttr, GRH_LEN, Result};

/// The address of a UD destination. A send that names it keeps it alive.
#[doc(alias = "ibv_ah")]
#[derive(Clone)]
pub struct Ah(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub pd: Pd,
    handle: AhHandle,
}

object!(Ah: handle);

impl Pd {
    /// Makes an address handle.
    #[doc(alias = "ibv_create_ah")]
    pub fn create_ah(&self, attr: &AhAttr) -> Result<Ah> {
        let handle = self.context().raw().create_ah(self.handle(), attr)?;
        Ok(Ah(Arc::new(Inner { pd: self.clone(), handle })))
    }

    /// Makes the address handle that answers a datagram, which was received on `port`.
    #[doc(alias = "ibv_create_ah_from_wc", alias = "ibv_init_ah_from_wc")]
    pub fn create_reply_ah(&self, received: &Completion, port: u8) -> Result<Ah> {
        let mut grh = [0; GRH_LEN];
        if !received.result()?.opcode.is_recv() || !received.buffers().copy_front(&mut grh)? {
            return Err(invalid!("create_ah_from_wc", "the completion holds no datagram"));
        }
        self.create_ah(&reply_address(self.context().raw(), port, received.wc(), &grh)?)
    }
}

impl Ah {
    /// Its name in [`Context::verbs`](super::Context::verbs).
    pub fn handle(&self) -> AhHandle {
        self.0.handle
    }
}

impl Rider for Inner {}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.pd.context().raw().destroy_ah(self.handle));
    }
}
