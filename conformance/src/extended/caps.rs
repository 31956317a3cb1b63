//! Cases that check that a feature is available exactly when the device reports it.

use softverbs_api::{MwType, SrqAttr};

use crate::support::*;

cases![
    flags_match_what_can_be_made,
    srq_resize_matches_its_flag,
    a_bad_qkey_is_counted_if_reported
];

fn flags_match_what_can_be_made(rig: &Rig) {
    let (dev, attr) = (Device::open(&rig.a), &rig.a.attr);
    let has = |caps| attr.caps.intersects(caps);
    let type_2 = DeviceCaps::MEM_WINDOW_TYPE_2A | DeviceCaps::MEM_WINDOW_TYPE_2B;
    let srq = SrqDesc::new(dev.pd, SrqAttr::new(4, 1));
    let stamped = CqDesc::new(4).timestamps(true);
    let features = [
        ("SRQ", attr.max_srq > 0, dev.create_srq(&srq).is_ok()),
        ("XRC", has(DeviceCaps::XRC), dev.open_xrcd(&XrcdDesc::default()).is_ok()),
        ("type 1", has(DeviceCaps::MEM_WINDOW), dev.alloc_mw(dev.pd, MwType::Type1).is_ok()),
        ("type 2", has(type_2), dev.alloc_mw(dev.pd, MwType::Type2).is_ok()),
        ("timestamps", attr.completion_timestamp_mask != 0, dev.create_cq(&stamped).is_ok()),
        ("device memory", attr.max_dm_size > 0, dev.alloc_dm(64, 3).is_ok()),
        ("ODP", attr.odp.explicit, dev.try_region(dev.pd, PAGE, Access::ON_DEMAND).is_ok()),
        ("implicit ODP", attr.odp.implicit, dev.register_on_demand(None, Access::empty()).is_ok()),
    ];
    let wrong = features.iter().filter(|(_, reported, made)| reported != made);
    let wrong = Vec::from_iter(wrong.map(|(name, reported, _)| (name, reported)));
    assert!(wrong.is_empty(), "wrongly reported: {wrong:?}");
}

fn srq_resize_matches_its_flag(rig: &Rig) {
    need(rig.a.attr.max_srq > 0, "SRQs");
    let dev = Device::open(&rig.a);
    let srq = dev.create_srq(&SrqDesc::new(dev.pd, SrqAttr::new(4, 1))).unwrap();
    let resized = dev.modify_srq(srq.handle, Some(64), None).is_ok();
    assert_eq!(resized, rig.a.attr.caps.contains(DeviceCaps::SRQ_RESIZE));
}

fn a_bad_qkey_is_counted_if_reported(rig: &Rig) {
    need_caps(rig, DeviceCaps::BAD_QKEY_CNTR);
    let (mut a, b) = rig.pair(UD);
    let count = || b.dev.query_port(rig.b.port).unwrap().qkey_viol_cntr;
    let before = count();
    a.target = a.datagrams_to(&b, QKEY + 1);
    a.run(SendOp::Send, &[]);
    rig.b.until("a higher count", || (count() > before).then_some(()));
}
