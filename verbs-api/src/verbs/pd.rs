//! Protection domains.

use std::sync::{Arc, Weak};

use super::{Context, ThreadDomain, destroyed};
use crate::Result;
use crate::raw::PdHandle;

/// A protection domain. Memory can be used only by the QPs, SRQs and windows of the PD that it is
/// registered in.
#[doc(alias = "ibv_pd")]
#[derive(Clone)]
pub struct Pd(Arc<Inner>);

struct Inner {
    context: Context,
    handle: PdHandle,
    /// For a parent domain, the PD and thread domain that it keeps alive.
    _parts: Option<(Pd, Option<ThreadDomain>)>,
}

object!(Pd: handle);

/// A reference to a PD that does not keep it alive.
pub(crate) struct WeakPd(Weak<Inner>);

impl WeakPd {
    pub fn upgrade(&self) -> Option<Pd> {
        self.0.upgrade().map(Pd)
    }
}

impl Context {
    /// Allocates a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn alloc_pd(&self) -> Result<Pd> {
        Ok(Pd::new(self, self.raw().alloc_pd()?, None))
    }
}

impl Pd {
    pub(super) fn new(
        context: &Context,
        handle: PdHandle,
        parts: Option<(Pd, Option<ThreadDomain>)>,
    ) -> Self {
        Self(Arc::new(Inner { context: context.clone(), handle, _parts: parts }))
    }

    pub(crate) fn downgrade(&self) -> WeakPd {
        WeakPd(Arc::downgrade(&self.0))
    }

    /// Returns the context that the PD was allocated in.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Returns the raw handle, for calls on [`Context::verbs`].
    pub fn handle(&self) -> PdHandle {
        self.0.handle
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.context.raw().dealloc_pd(self.handle));
    }
}
