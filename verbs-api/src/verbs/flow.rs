//! Flow steering rules.

use super::{Qp, destroyed};
use crate::raw::FlowHandle;
use crate::{FlowAttr, Result};

/// A rule that steers frames to a raw packet QP, until it is dropped.
#[doc(alias = "ibv_flow")]
#[derive(Debug)]
#[must_use = "dropping it removes the rule"]
pub struct Flow {
    qp: Qp,
    handle: FlowHandle,
}

impl Qp {
    /// Steers the frames that match `attr` to this raw packet QP.
    #[doc(alias = "ibv_create_flow")]
    pub fn create_flow(&self, attr: &FlowAttr) -> Result<Flow> {
        let handle = self.context().raw().create_flow(self.handle(), attr)?;
        Ok(Flow { qp: self.clone(), handle })
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        destroyed(self.qp.context().raw().destroy_flow(self.handle));
    }
}
