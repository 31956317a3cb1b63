//! Thread domains and parent domains.

use std::sync::Arc;

use super::{Context, Pd, destroyed};
use crate::Result;
use crate::raw::{ParentDomainDesc, QueueAllocator, TdHandle};

/// A thread domain: a hint to the device that the queues created under it are used by only one
/// thread. It is still safe to share those queues between threads.
#[doc(alias = "ibv_td")]
#[derive(Clone)]
pub struct ThreadDomain(Arc<Inner>);

struct Inner {
    context: Context,
    handle: TdHandle,
}

object!(ThreadDomain: handle);

/// The parameters for creating a parent domain.
#[doc(alias = "ibv_parent_domain_init_attr")]
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ParentDomainInit {
    /// The thread domain.
    pub thread_domain: Option<ThreadDomain>,
    /// The allocator for queues that are created in the parent domain.
    pub allocator: Option<Arc<dyn QueueAllocator>>,
}

impl ParentDomainInit {
    setters!(cloned thread_domain: ThreadDomain);
    setters!(some allocator: Arc<dyn QueueAllocator>);
}

impl Context {
    /// Allocates a thread domain.
    #[doc(alias = "ibv_alloc_td")]
    pub fn alloc_thread_domain(&self) -> Result<ThreadDomain> {
        let handle = self.raw().alloc_td()?;
        Ok(ThreadDomain(Arc::new(Inner { context: self.clone(), handle })))
    }
}

impl Pd {
    /// Allocates a parent domain. The result can be used like any PD. It shares this PD's
    /// protection, and adds the thread domain and allocator of `init`.
    #[doc(alias = "ibv_alloc_parent_domain")]
    pub fn alloc_parent_domain(&self, init: ParentDomainInit) -> Result<Pd> {
        let (context, mut desc) = (self.context(), ParentDomainDesc::new(self.handle()));
        desc.allocator = init.allocator;
        if let Some(td) = &init.thread_domain {
            context.check_same(&td.0.context, "thread domain", "alloc_parent_domain")?;
            desc.td = Some(td.0.handle);
        }
        let handle = context.raw().alloc_parent_domain(&desc)?;
        Ok(Pd::new(context, handle, Some((self.clone(), init.thread_domain))))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        destroyed(self.context.raw().dealloc_td(self.handle));
    }
}
