//! The model of one side's regions and windows.

use std::ops::Range;
use std::rc::Rc;

use softverbs_api::raw::{MrInfo, MwBind, MwHandle, Sge};
use softverbs_api::{Access, RemoteAddr};

use super::steps::{REGION_LEN, REGIONS};

/// The index of a region, and a range of its bytes.
pub(super) type Extent = (usize, Range<usize>);

#[derive(Clone, Copy, Debug)]
pub(super) struct Region {
    pub info: MrInfo,
    pub access: Access,
    /// Whether the region is in another PD than the queues.
    pub other_pd: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Binding {
    pub extent: Extent,
    pub start: u64,
    access: Access,
    /// The serial number of the QP that bound the window.
    pub qp: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Window {
    pub handle: Option<MwHandle>,
    pub rkey: u32,
    pub binding: Option<Binding>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Memory {
    pub regions: [Option<Region>; REGIONS],
    pub bytes: [Rc<Vec<u8>>; REGIONS],
    /// The first window is of type 1, and the second of type 2.
    pub windows: [Window; 2],
    /// The bytes that the latest step has left undefined. The model copies them from the device.
    pub undefined: Vec<Extent>,
}

/// Returns the offsets of the `len` bytes at `addr`, if they lie within the `size` bytes at
/// `start`.
fn within(addr: u64, len: u64, start: u64, size: usize) -> Option<Range<usize>> {
    let offset = addr.checked_sub(start)?;
    (offset.checked_add(len)? <= size as u64).then_some(offset as usize..(offset + len) as usize)
}

impl Memory {
    fn find(
        &self,
        named: impl Fn(&MrInfo) -> bool,
        addr: u64,
        len: u64,
        need: Access,
    ) -> Option<Extent> {
        let index = self.regions.iter().position(|it| it.is_some_and(|it| named(&it.info)))?;
        let region = self.regions[index].filter(|it| !it.other_pd && it.access.contains(need))?;
        Some((index, within(addr, len, region.info.iova, REGION_LEN)?))
    }

    fn local(&self, sge: &Sge, need: Access) -> Option<Extent> {
        self.find(|info| info.lkey == sge.lkey, sge.addr, sge.length.into(), need)
    }

    /// Returns the bytes that a remote request reaches through the QP with serial number `qp`, or
    /// `None` if access is denied.
    pub fn remote(&self, qp: u64, at: RemoteAddr, len: u32, need: Access) -> Option<Extent> {
        let Some(window) = self.bound(at.rkey) else {
            return self.find(|info| info.rkey == at.rkey, at.addr, len.into(), need);
        };
        let binding = self.windows[window].binding.as_ref()?;
        let (region, whole) = &binding.extent;
        let part = within(at.addr, len.into(), binding.start, whole.len())?;
        let allowed = binding.access.contains(need) && (window == 0 || binding.qp == qp);
        allowed.then_some((*region, whole.start + part.start..whole.start + part.end))
    }

    pub fn bound(&self, rkey: u32) -> Option<usize> {
        self.windows.iter().position(|window| window.rkey == rkey && window.binding.is_some())
    }

    pub fn has_window(&self, region: usize) -> bool {
        self.windows.iter().flat_map(|window| &window.binding).any(|it| it.extent.0 == region)
    }

    pub fn load(&self, (region, range): Extent) -> &[u8] {
        &self.bytes[region][range]
    }

    pub fn store(&mut self, (region, range): Extent, data: &[u8]) {
        Rc::make_mut(&mut self.bytes[region])[range].copy_from_slice(data);
    }

    pub fn gather(&self, sges: &[Sge]) -> Option<Vec<u8>> {
        let mut data = Vec::new();
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            data.extend_from_slice(self.load(self.local(sge, Access::empty())?));
        }
        Some(data)
    }

    /// Returns the extents that the first `len` bytes of an SGE list cover, or `None` if one is not
    /// writable.
    pub fn scatter_extents(&self, sges: &[Sge], mut len: usize) -> Option<Vec<Extent>> {
        let mut extents = Vec::new();
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            let take = len.min(sge.length as usize);
            if take > 0 {
                let (region, range) = self.local(sge, Access::LOCAL_WRITE)?;
                extents.push((region, range.start..range.start + take));
            }
            len -= take;
        }
        Some(extents)
    }

    /// Writes `data` to an SGE list that is long enough for it. Returns false if the list is not
    /// writable.
    pub fn scatter(&mut self, sges: &[Sge], mut data: &[u8]) -> bool {
        let Some(extents) = self.scatter_extents(sges, data.len()) else { return false };
        for extent in extents {
            let piece = data.split_off(..extent.1.len()).expect("the places add up to the data");
            self.store(extent, piece);
        }
        true
    }

    /// Marks the buffer of a failed request as undefined.
    pub fn mark_undefined(&mut self, sges: &[Sge]) {
        let extents: Vec<_> =
            sges.iter().filter_map(|sge| self.local(sge, Access::LOCAL_WRITE)).collect();
        self.undefined.extend(extents);
    }

    /// Binds a window. Returns false, and changes nothing, if the bind fails.
    pub fn bind(&mut self, qp: u64, mw: MwHandle, rkey: u32, bind: &MwBind) -> bool {
        let window = usize::from(self.windows[1].handle == Some(mw));
        let zero_based = bind.access.contains(Access::ZERO_BASED);
        if window == 1 && (bind.length == 0 || self.windows[1].binding.is_some()) {
            return false;
        }
        let mut binding = None;
        if bind.length > 0 {
            let writes = bind.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
            let need = if writes { Access::MW_BIND | Access::LOCAL_WRITE } else { Access::MW_BIND };
            let extent =
                self.find(|info| Some(info.handle) == bind.mr, bind.addr, bind.length, need);
            let by_address = |it: &Extent| {
                self.regions[it.0].is_some_and(|it| !it.access.contains(Access::ZERO_BASED))
            };
            let Some(extent) = extent.filter(by_address) else { return false };
            binding = Some(Binding {
                extent,
                start: if zero_based { 0 } else { bind.addr },
                access: bind.access,
                qp,
            });
        }
        (self.windows[window].rkey, self.windows[window].binding) = (rkey, binding);
        true
    }

    /// Invalidates the type 2 window, and returns whether that succeeded. A remote request comes
    /// `through` a QP, and can invalidate only a window which that QP has bound.
    pub fn invalidate(&mut self, rkey: u32, through: Option<u64>) -> bool {
        let window = &mut self.windows[1];
        let tied = |binding: &mut Binding| through.is_none_or(|qp| qp == binding.qp);
        window.rkey == rkey && window.binding.take_if(tied).is_some()
    }
}
