//! The state that all CM ids of one host share.

use std::collections::BTreeMap;
use std::sync::Weak;

use parking_lot::Mutex;

use super::{CmId, id};
use crate::raw::CmIdHandle;
use crate::verbs::WeakPd;
use crate::{Host, Pd, Result};

#[derive(Default)]
pub(crate) struct Registry {
    pub(super) ids: Mutex<BTreeMap<CmIdHandle, Weak<id::Inner>>>,
    /// The default PD of each device. A PD is kept only for as long as something uses it.
    pds: Mutex<BTreeMap<String, WeakPd>>,
}

impl Registry {
    pub(super) fn find(&self, handle: CmIdHandle) -> Option<CmId> {
        self.ids.lock().get(&handle).and_then(Weak::upgrade).map(CmId)
    }

    pub(super) fn pd(&self, host: &Host, device: &str) -> Result<Pd> {
        let mut pds = self.pds.lock();
        if let Some(pd) = pds.get(device).and_then(WeakPd::upgrade) {
            return Ok(pd);
        }
        let pd = host.open(device)?.alloc_pd()?;
        pds.insert(device.to_owned(), pd.downgrade());
        Ok(pd)
    }
}
