//! Opening and closing a device, and a context's asynchronous events.

use std::sync::Arc;

use softverbs_api::Result;
use softverbs_api::raw::*;

use super::Device;
use crate::engine::events::EventQueue;
use crate::engine::table::Owner;
use crate::signal::Signal;

impl Device {
    pub fn open(&mut self) -> Result<Owner> {
        self.check_alive()?;
        let events = self.event_queue("an asynchronous event");
        self.shared.contexts.insert(0, events)
    }

    pub(super) fn event_queue<T>(&self, what: &str) -> EventQueue<T> {
        let config = self.config();
        let signal =
            Signal::new(format!("{what} of {}", config.addresses[0]), self.shared.real_time);
        EventQueue::new(signal, config.limits.max_events)
    }

    pub fn get_async_event(&mut self, owner: Owner) -> Option<AsyncEvent> {
        self.shared.contexts[owner].pop()
    }

    pub fn async_signal(&self, owner: Owner) -> Arc<Signal> {
        self.shared.contexts[owner].signal.clone()
    }

    /// Destroys all that a context has, users before what they use, so that none is busy.
    pub fn close(&mut self, owner: Owner) {
        macro_rules! destroy_all {
            ($($table:expr => $destroy:ident($handle:ident),)*) => {$(
                for handle in $table.owned_by(owner) {
                    let result = self.$destroy(owner, $handle(handle));
                    debug_assert_eq!(result, Ok(()));
                }
            )*};
        }
        self.detach_all(owner);
        // Parent domains go before the PDs under them.
        let is_parent = |handle: &u64| self.pds[*handle as u32].parent.is_some();
        let parents: Vec<u64> = self.pds.owned_by(owner).into_iter().filter(is_parent).collect();
        destroy_all! {
            self.flows => destroy_flow(FlowHandle),
        }
        for spreader in self.spreaders(owner) {
            let result = self.destroy_qp(owner, spreader);
            debug_assert_eq!(result, Ok(()));
        }
        destroy_all! {
            self.qp_shares => close_qp(QpHandle),
            self.qps => destroy_qp(QpHandle),
            self.shared.srqs => destroy_srq(SrqHandle),
            self.shared.ahs => destroy_ah(AhHandle),
            self.shared.memory.windows => dealloc_mw(MwHandle),
            self.shared.memory.regions => dereg_mr(MrHandle),
            self.dms => free_dm(DmHandle),
            self.shared.cqs => destroy_cq(CqHandle),
            self.shared.channels => destroy_comp_channel(CompChannelHandle),
            self.xrcds => close_xrcd(XrcdHandle),
        }
        for parent in parents {
            let result = self.dealloc_pd(owner, PdHandle(parent));
            debug_assert_eq!(result, Ok(()));
        }
        destroy_all! {
            self.pds => dealloc_pd(PdHandle),
            self.tds => dealloc_td(TdHandle),
        }
        self.shared.contexts.remove(owner);
    }
}
