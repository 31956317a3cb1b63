//! Queries for the device's attributes, tables, clock and asynchronous events.

use softverbs_abi::c::*;
use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use super::object::from_context;
use crate::driver::Kind;
use crate::failure::Verb;

impl Device {
    pub(super) fn device_attr(&self) -> Result<DeviceAttr> {
        const VERB: Verb = Verb::plain("query_device");
        let context = self.context.0;
        let mut c = ibv_device_attr_ex::default();
        let size = size_of_val(&c);
        // SAFETY: the context is open, and the driver is told the structure's size.
        unsafe {
            let query = extended!(context, query_device_ex);
            if query.is_none_or(|query| query(context, std::ptr::null(), &mut c, size) != 0) {
                c = ibv_device_attr_ex::default();
                VERB.status((self.lib.ibv_query_device)(context, &mut c.orig_attr))?;
            }
            let mut attr = DeviceAttr::from(&c);
            attr.num_comp_vectors = (*context).num_comp_vectors.try_into().unwrap_or(0);
            Ok(attr)
        }
    }

    pub(super) fn port_attr(&self, port: u8) -> Result<PortAttr> {
        const VERB: Verb = Verb("query_port", "the device has no such port; they count from 1");
        let context = self.context.0;
        let mut c = ibv_port_attr::default();
        let size = size_of_val(&c);
        // SAFETY: the context is open; the older call fills a prefix of the structure.
        VERB.status(unsafe {
            match extended!(context, query_port) {
                Some(query) => query(context, port, &mut c, size),
                None => (self.lib.ibv_query_port)(context, port, &mut c),
            }
        })?;
        let mut attr = PortAttr::from(&c);
        // The kernel sets this flag only for InfiniBand, but RoCE and EFA address by the GID alone.
        attr.grh_required |=
            attr.link_layer == LinkLayer::ETHERNET || self.driver.kind == Kind::Efa;
        Ok(attr)
    }

    pub(super) fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        const VERB: Verb = Verb("query_gid", "there is no such port, or no such row in its table");
        let mut c = ibv_gid_entry::default();
        let size = size_of_val(&c);
        // SAFETY: the context is open, and the library is told the structure's size.
        let status = unsafe {
            (self.lib._ibv_query_gid_ex)(self.context.0, port.into(), index, &mut c, 0, size)
        };
        if status == libc::ENODATA {
            return Ok(None);
        }
        VERB.status(status)?;
        Ok(Some(GidEntry::from(&c)).filter(|entry| self.is_filled(entry)))
    }

    /// An unused InfiniBand row has the subnet's prefix and a GUID of 0 (`__mlx4_ib_query_gid`). An
    /// iWARP row also ends in zeros, since it holds only a MAC address.
    fn is_filled(&self, entry: &GidEntry) -> bool {
        let has_prefix = entry.gid_type == GidType::IB && !self.driver.iwarp;
        entry.gid.0[if has_prefix { 8 } else { 0 }..].iter().any(|&byte| byte != 0)
    }

    pub(super) fn gid_table(&self, port: u8) -> Result<Vec<GidEntry>> {
        let rows = self.port_attr(port)?.gid_tbl_len;
        // One call returns the filled rows of all ports, and fails if they do not fit.
        let mut all = vec![ibv_gid_entry::default(); 128];
        let (room, size) = (all.len(), size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and the library is told the array's shape.
        let filled = unsafe {
            (self.lib._ibv_query_gid_table)(self.context.0, all.as_mut_ptr(), room, 0, size)
        };
        match usize::try_from(filled).ok().and_then(|filled| all.get(..filled)) {
            Some(all) => {
                let rows = all.iter().map(GidEntry::from);
                Ok(rows.filter(|row| row.port == port && self.is_filled(row)).collect())
            }
            None => (0..rows).filter_map(|index| self.gid(port, index).transpose()).collect(),
        }
    }

    pub(super) fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        const VERB: Verb = Verb("query_pkey", "there is no such port, or no such row in its table");
        let mut pkey = 0;
        // SAFETY: the context is open.
        let status =
            unsafe { (self.lib.ibv_query_pkey)(self.context.0, port, index.into(), &mut pkey) };
        // The library reads a file named after the port and the index.
        VERB.status(status).map_err(|error| match error.errno() {
            libc::ENOENT => VERB.error(libc::EINVAL),
            _ => error,
        })?;
        Ok(u16::from_be(pkey))
    }

    pub(super) fn clock(&self) -> Result<u64> {
        const VERB: Verb = Verb::plain("query_clock");
        let mut c = ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        // SAFETY: the context is open.
        VERB.status(unsafe {
            VERB.provided(extended!(self.context.0, query_rt_values))?(self.context.0, &mut c)
        })?;
        // Drivers put the whole tick count in the nanoseconds.
        let (seconds, ticks) = (c.raw_clock.tv_sec as u64, c.raw_clock.tv_nsec as u64);
        Ok(seconds.wrapping_mul(1_000_000_000).wrapping_add(ticks))
    }

    pub(super) fn next_async_event(&self) -> Result<Option<AsyncEvent>> {
        use AsyncEventKind as K;
        let mut c = ibv_async_event::default();
        // SAFETY: the context is open.
        let status = unsafe { (self.lib.ibv_get_async_event)(self.context.0, &mut c) };
        if !Verb::plain("get_async_event").took_event(status)? {
            return Ok(None);
        }
        let kind = AsyncEventKind(c.event_type);
        // SAFETY: the kind says which member is set, and destroying that object waits for the
        // acknowledgement.
        unsafe {
            let element = match kind {
                K::CQ_ERR => Element::Cq(from_context((*c.element.cq).cq_context)),
                K::SRQ_ERR | K::SRQ_LIMIT_REACHED => {
                    Element::Srq(from_context((*c.element.srq).srq_context))
                }
                K::QP_FATAL
                | K::QP_REQ_ERR
                | K::QP_ACCESS_ERR
                | K::COMM_EST
                | K::SQ_DRAINED
                | K::PATH_MIG
                | K::PATH_MIG_ERR
                | K::QP_LAST_WQE_REACHED => Element::Qp(from_context((*c.element.qp).qp_context)),
                K::PORT_ACTIVE
                | K::PORT_ERR
                | K::LID_CHANGE
                | K::PKEY_CHANGE
                | K::SM_CHANGE
                | K::CLIENT_REREGISTER
                | K::GID_CHANGE => Element::Port(c.element.port_num as u8),
                _ => Element::Device,
            };
            (self.lib.ibv_ack_async_event)(&mut c);
            Ok(Some(AsyncEvent::new(kind, element)))
        }
    }
}
