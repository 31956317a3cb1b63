//! Address handles.

use std::sync::Arc;

use super::wr_table::KeepAlive;
use super::{Completion, Pd, destroyed};
use crate::raw::{AhHandle, reply_address};
use crate::{AhAttr, GRH_LEN, Result};

/// An address handle, which names the destination of UD sends. A request that uses the handle keeps
/// it alive until the request completes.
#[doc(alias = "ibv_ah")]
#[derive(Clone)]
pub struct Ah(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub pd: Pd,
    handle: AhHandle,
}

object!(Ah: handle);

impl Pd {
    /// Creates an address handle for the destination in `attr`.
    #[doc(alias = "ibv_create_ah")]
    pub fn create_ah(&self, attr: &AhAttr) -> Result<Ah> {
        let handle = self.context().raw().create_ah(self.handle(), attr)?;
        Ok(Ah(Arc::new(Inner { pd: self.clone(), handle })))
    }

    /// Creates an address handle for replying to a datagram. `received` is the completion of a
    /// successful UD receive, and `port` is the port that the datagram arrived on.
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
    /// Returns the raw handle, for calls on [`Context::verbs`](super::Context::verbs).
    pub fn handle(&self) -> AhHandle {
        self.0.handle
    }
}

impl KeepAlive for Inner {}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.pd.context().raw().destroy_ah(self.handle));
    }
}
