//! Refuses the work requests that a driver would crash on, or would carry out on the wrong memory.
//!
//! An SGE's address belongs to its region, and need not be an address in the process. A few drivers
//! still copy through it with `memcpy`. That reaches arbitrary memory if the region has an iova or
//! is device memory, and races with the program's atomics if the region is shared.

use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use crate::driver::Kind;
use crate::failure::Verb;

impl Device {
    #[inline]
    pub(super) fn check_send(&self, verb: Verb, qp_type: QpType, wr: &SendWr<'_>) -> Result<()> {
        let kind = self.driver.kind;
        if !matches!(kind, Kind::Mlx5 | Kind::Mlx4 | Kind::Unknown) {
            return Ok(());
        }
        let first_len = wr.sges.first().map_or(0, |sge| sge.length);
        let atomic = matches!(wr.op, SendOp::CompareSwap { .. } | SendOp::FetchAdd(..));
        // `set_data_ptr_seg_atomic` has the NIC write 8 bytes, whatever the entry's length.
        if atomic && kind != Kind::Mlx4 && first_len < 8 {
            return Err(verb.invalid("the result of an atomic needs one buffer of 8 bytes"));
        }
        if qp_type == QpType::RawPacket {
            // `mlx4_post_send` reads the destination MAC from the first entry, unchecked.
            if kind != Kind::Mlx5 && first_len < 6 {
                return Err(verb.invalid("a frame's first buffer must hold its destination MAC"));
            }
            // mlx5 reads the header in `copy_eth_inline_headers`.
            if !wr.flags.contains(SendFlags::INLINE) {
                return self.check_copyable(verb, wr.sges, Access::empty());
            }
        }
        if kind == Kind::Unknown && (atomic || matches!(wr.op, SendOp::Read(_))) {
            return self.check_copyable(verb, wr.sges, Access::LOCAL_WRITE);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn check_receive(&self, verb: Verb, wr: &RecvWr<'_>) -> Result<()> {
        match self.driver.kind {
            // hns copies small messages in `handle_recv_inl_data`, and cannot be told not to.
            Kind::Hns | Kind::Unknown => self.check_copyable(verb, wr.sges, Access::LOCAL_WRITE),
            // `efa_post_recv` accepts such a request, but never passes it to the device.
            Kind::Efa if wr.sges.is_empty() => Err(verb.invalid("on EFA a receive needs a buffer")),
            _ => Ok(()),
        }
    }

    /// Checks that the driver may copy through the address of each entry, with the `access` given.
    fn check_copyable(&self, verb: Verb, sges: &[Sge], access: Access) -> Result<()> {
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            let handle = self.regions_by_lkey.read().get(&sge.lkey).copied();
            let mr = handle.and_then(|handle| self.get(verb, handle).ok()).filter(|mr| {
                let offset = sge.addr.checked_sub(mr.iova);
                let end = offset.and_then(|offset| offset.checked_add(sge.length.into()));
                mr.access.contains(access) && end.is_some_and(|end| end <= mr.len as u64)
            });
            let why = "an entry lies outside the region of its lkey, or lacks LOCAL_WRITE there";
            let mr = mr.ok_or_else(|| verb.invalid(why))?;
            if mr.shared || mr.ptr.map(|ptr| ptr as u64) != Some(mr.iova) {
                let why = "may copy this data through the buffer's address, which is unsound for a \
                           SharedRegion, device memory or a region with an iova; use a Buf";
                return Err(self.driver.unsupported(verb, why));
            }
        }
        Ok(())
    }
}
