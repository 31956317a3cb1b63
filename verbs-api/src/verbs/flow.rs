//! Flow steering rules.

use super::{Qp, destroyed};
use crate::raw::FlowHandle;
use crate::{FlowAttr, Result};

/// A rule that steers frames to a raw packet QP. Dropping it removes the rule.
#[doc(alias = "ibv_flow")]
#[derive(Debug)]
#[must_use = "dropping it removes the rule"]
pub struct Flow {
    qp: Qp,
    handle: FlowHandle,
}

impl Qp {
    /// Creates a rule that steers the frames that match `attr` to this QP, which must be a raw
    /// packet QP.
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
