//! On-demand regions, with the system's own allocator.

#![cfg(all(feature = "sim", target_os = "linux"))]

use softverbs::sim::Network;
use softverbs::{Access, Result};

#[test]
fn an_on_demand_region_brings_in_no_page() -> Result<()> {
    const LEN: usize = 64 << 20;
    let pd = Network::memory().host()?.open_default()?.alloc_pd()?;
    let region = pd.alloc_shared(LEN, Access::LOCAL_WRITE | Access::ON_DEMAND)?;
    let start = std::ptr::from_ref(region.atomic(0)?).cast_mut();
    let mut resident = vec![0u8; LEN / 4096];
    // SAFETY: `resident` has a byte for each page of the region.
    assert_eq!(unsafe { libc::mincore(start.cast(), LEN, resident.as_mut_ptr()) }, 0);
    assert!(resident.iter().filter(|page| *page & 1 == 1).count() < resident.len() / 8);
    Ok(())
}
