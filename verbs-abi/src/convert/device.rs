//! Converts the attributes of devices, ports and addresses.

use softverbs_api::*;

use super::field::{Field, read_text, write_text};
use crate::c::*;

// `num_comp_vectors` is not here: C keeps it in the context.
paired! {
    DeviceAttr = DeviceAttr::default(), ibv_device_attr_ex {
        vendor_id: orig_attr.vendor_id,
        vendor_part_id: orig_attr.vendor_part_id,
        hw_ver: orig_attr.hw_ver,
        max_mr_size: orig_attr.max_mr_size,
        page_size_cap: orig_attr.page_size_cap,
        max_qp: orig_attr.max_qp,
        max_qp_wr: orig_attr.max_qp_wr,
        max_sge: orig_attr.max_sge,
        max_sge_rd: orig_attr.max_sge_rd,
        max_cq: orig_attr.max_cq,
        max_cqe: orig_attr.max_cqe,
        max_mr: orig_attr.max_mr,
        max_pd: orig_attr.max_pd,
        max_qp_rd_atom: orig_attr.max_qp_rd_atom,
        max_qp_init_rd_atom: orig_attr.max_qp_init_rd_atom,
        max_res_rd_atom: orig_attr.max_res_rd_atom,
        atomic_cap: orig_attr.atomic_cap,
        max_mw: orig_attr.max_mw,
        max_mcast_grp: orig_attr.max_mcast_grp,
        max_mcast_qp_attach: orig_attr.max_mcast_qp_attach,
        max_total_mcast_qp_attach: orig_attr.max_total_mcast_qp_attach,
        max_ah: orig_attr.max_ah,
        max_srq: orig_attr.max_srq,
        max_srq_wr: orig_attr.max_srq_wr,
        max_srq_sge: orig_attr.max_srq_sge,
        max_pkeys: orig_attr.max_pkeys,
        local_ca_ack_delay: orig_attr.local_ca_ack_delay,
        phys_port_cnt: orig_attr.phys_port_cnt,
        completion_timestamp_mask: completion_timestamp_mask,
        hca_core_clock: hca_core_clock,
        max_dm_size: max_dm_size,
        odp: odp_caps,
    }
    |rust, c| {
        c.orig_attr.fw_ver = write_text(&rust.fw_ver);
        c.orig_attr.node_guid = rust.node_guid.to_be();
        c.orig_attr.sys_image_guid = rust.sys_image_guid.to_be();
        c.orig_attr.device_cap_flags = rust.caps.bits() as u32;
        c.device_cap_flags_ex = rust.caps.bits();
        c.xrc_odp_caps = rust.odp.xrc.to_c();
        c.phys_port_cnt_ex = rust.phys_port_cnt.into();
    },
    |c, rust| {
        rust.fw_ver = read_text(&c.orig_attr.fw_ver);
        rust.node_guid = u64::from_be(c.orig_attr.node_guid);
        rust.sys_image_guid = u64::from_be(c.orig_attr.sys_image_guid);
        let caps = c.device_cap_flags_ex | u64::from(c.orig_attr.device_cap_flags);
        rust.caps = DeviceCaps::from_bits_retain(caps);
        rust.odp.xrc = Field::from_c(&c.xrc_odp_caps);
    },
}

paired! {
    OdpCaps = OdpCaps::default(), ibv_odp_caps {
        rc: rc_odp_caps,
        uc: uc_odp_caps,
        ud: ud_odp_caps,
    }
    |rust, c| {
        c.general_caps = (u64::from(rust.explicit) * IBV_ODP_SUPPORT)
            | (u64::from(rust.implicit) * IBV_ODP_SUPPORT_IMPLICIT);
    },
    |c, rust| {
        rust.explicit = c.general_caps & IBV_ODP_SUPPORT != 0;
        rust.implicit = c.general_caps & IBV_ODP_SUPPORT_IMPLICIT != 0;
    },
}

paired! {
    PortAttr = PortAttr::default(), ibv_port_attr {
        state: state,
        phys_state: phys_state,
        link_layer: link_layer,
        max_mtu: max_mtu,
        active_mtu: active_mtu,
        max_msg_sz: max_msg_sz,
        gid_tbl_len: gid_tbl_len,
        pkey_tbl_len: pkey_tbl_len,
        port_cap_flags: port_cap_flags,
        bad_pkey_cntr: bad_pkey_cntr,
        qkey_viol_cntr: qkey_viol_cntr,
        lid: lid,
        sm_lid: sm_lid,
        lmc: lmc,
        active_width: active_width,
        active_speed: active_speed,
    }
    |rust, c| {
        c.flags = u8::from(rust.grh_required) * IBV_QPF_GRH_REQUIRED;
        // This code means one data lane. 0 is not a valid code.
        c.max_vl_num = 1;
    },
    |c, rust| rust.grh_required = c.flags & IBV_QPF_GRH_REQUIRED != 0,
}

paired! {
    GidEntry = GidEntry::default(), ibv_gid_entry {
        gid: gid,
        index: gid_index,
        port: port_num,
        gid_type: gid_type,
        ifindex: ndev_ifindex,
    }
}

paired! {
    GlobalRoute = GlobalRoute::new(Gid::default(), 0), ibv_global_route {
        dgid: dgid,
        sgid_index: sgid_index,
        flow_label: flow_label,
        hop_limit: hop_limit,
        traffic_class: traffic_class,
    }
}

paired! {
    AhAttr = AhAttr::default(), ibv_ah_attr {
        port: port_num,
        dlid: dlid,
        sl: sl,
        src_path_bits: src_path_bits,
        static_rate: static_rate,
    }
    |rust, c| {
        if let Some(grh) = &rust.grh {
            (c.is_global, c.grh) = (1, grh.into());
        }
    },
    |c, rust| rust.grh = (c.is_global != 0).then(|| (&c.grh).into()),
}
