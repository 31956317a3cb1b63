//! Protection domains.

use std::sync::{Arc, Weak};

use super::{Context, ThreadDomain, destroyed};
use crate::Result;
use crate::raw::PdHandle;

/// A protection domain: memory serves only the QPs, SRQs and windows of its own.
#[doc(alias = "ibv_pd")]
#[derive(Clone)]
pub struct Pd(Arc<Inner>);

struct Inner {
    context: Context,
    handle: PdHandle,
    /// What a parent domain is made of.
    _parts: Option<(Pd, Option<ThreadDomain>)>,
}

object!(Pd: handle);

/// A PD that is remembered, but not kept alive.
pub(crate) struct WeakPd(Weak<Inner>);

impl WeakPd {
    pub fn upgrade(&self) -> Option<Pd> {
        self.0.upgrade().map(Pd)
    }
}

impl Context {
    /// Makes a protection domain.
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

    /// The context that it was made in.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Its name in [`Context::verbs`].
    pub fn handle(&self) -> PdHandle {
        self.0.handle
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.context.raw().dealloc_pd(self.handle));
    }
}
