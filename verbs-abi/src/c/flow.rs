//! Flow steering. In memory the specifications follow `ibv_flow_attr` back to back.

use super::*;

abi! {
    // enum ibv_flow_flags
    const u32 {
        IBV_FLOW_ATTR_FLAGS_DONT_TRAP = 1 << 1,
        IBV_FLOW_ATTR_FLAGS_EGRESS = 1 << 2,
    }

    // enum ibv_flow_attr_type
    const u32 {
        IBV_FLOW_ATTR_NORMAL = 0,
        IBV_FLOW_ATTR_ALL_DEFAULT = 1,
        IBV_FLOW_ATTR_MC_DEFAULT = 2,
        IBV_FLOW_ATTR_SNIFFER = 3,
    }

    struct ibv_flow_attr {
        comp_mask: u32,
        type_ as "type": u32,
        size: u16,
        priority: u16,
        num_of_specs: u8,
        port: u8,
        flags: u32,
    }

    struct ibv_flow {
        comp_mask: u32,
        context: *mut ibv_context,
        handle: u32,
    }

    // enum ibv_flow_spec_type
    const u32 {
        IBV_FLOW_SPEC_ETH = 0x20,
        IBV_FLOW_SPEC_IPV4 = 0x30,
        IBV_FLOW_SPEC_IPV6 = 0x31,
        IBV_FLOW_SPEC_IPV4_EXT = 0x32,
        IBV_FLOW_SPEC_ESP = 0x34,
        IBV_FLOW_SPEC_TCP = 0x40,
        IBV_FLOW_SPEC_UDP = 0x41,
        IBV_FLOW_SPEC_VXLAN_TUNNEL = 0x50,
        IBV_FLOW_SPEC_GRE = 0x51,
        IBV_FLOW_SPEC_MPLS = 0x60,
        IBV_FLOW_SPEC_INNER = 0x100,
        IBV_FLOW_SPEC_ACTION_TAG = 0x1000,
        IBV_FLOW_SPEC_ACTION_DROP = 0x1001,
        IBV_FLOW_SPEC_ACTION_HANDLE = 0x1002,
        IBV_FLOW_SPEC_ACTION_COUNT = 0x1003,
    }

    struct ibv_flow_spec_hdr in ibv_flow_spec.hdr {
        type_ as "type": u32,
        size: u16,
    }

    struct ibv_flow_eth_filter {
        dst_mac: [u8; 6],
        src_mac: [u8; 6],
        ether_type: u16,
        vlan_tag: u16,
    }

    struct ibv_flow_spec_eth {
        type_ as "type": u32,
        size: u16,
        val: ibv_flow_eth_filter,
        mask: ibv_flow_eth_filter,
    }

    struct ibv_flow_ipv4_filter {
        src_ip: u32,
        dst_ip: u32,
    }

    struct ibv_flow_spec_ipv4 {
        type_ as "type": u32,
        size: u16,
        val: ibv_flow_ipv4_filter,
        mask: ibv_flow_ipv4_filter,
    }

    struct ibv_flow_ipv4_ext_filter {
        src_ip: u32,
        dst_ip: u32,
        proto: u8,
        tos: u8,
        ttl: u8,
        flags: u8,
    }

    struct ibv_flow_spec_ipv4_ext {
        type_ as "type": u32,
        size: u16,
        val: ibv_flow_ipv4_ext_filter,
        mask: ibv_flow_ipv4_ext_filter,
    }

    struct ibv_flow_ipv6_filter {
        src_ip: [u8; 16],
        dst_ip: [u8; 16],
        flow_label: u32,
        next_hdr: u8,
        traffic_class: u8,
        hop_limit: u8,
    }

    struct ibv_flow_spec_ipv6 {
        type_ as "type": u32,
        size: u16,
        val: ibv_flow_ipv6_filter,
        mask: ibv_flow_ipv6_filter,
    }

    struct ibv_flow_tcp_udp_filter {
        dst_port: u16,
        src_port: u16,
    }

    struct ibv_flow_spec_tcp_udp {
        type_ as "type": u32,
        size: u16,
        val: ibv_flow_tcp_udp_filter,
        mask: ibv_flow_tcp_udp_filter,
    }

    struct ibv_flow_esp_filter {
        spi: u32,
        seq: u32,
    }

    struct ibv_flow_spec_esp {
        type_ as "type": u32,
        size: u16,
        val: ibv_flow_esp_filter,
        mask: ibv_flow_esp_filter,
    }

    struct ibv_flow_gre_filter {
        c_ks_res0_ver: u16,
        protocol: u16,
        key: u32,
    }

    struct ibv_flow_spec_gre {
        type_ as "type": u32,
        size: u16,
        val: ibv_flow_gre_filter,
        mask: ibv_flow_gre_filter,
    }

    struct ibv_flow_mpls_filter {
        label: u32,
    }

    struct ibv_flow_spec_mpls {
        type_ as "type": u32,
        size: u16,
        val: ibv_flow_mpls_filter,
        mask: ibv_flow_mpls_filter,
    }

    struct ibv_flow_tunnel_filter {
        tunnel_id: u32,
    }

    struct ibv_flow_spec_tunnel {
        type_ as "type": u32,
        size: u16,
        val: ibv_flow_tunnel_filter,
        mask: ibv_flow_tunnel_filter,
    }

    struct ibv_flow_spec_action_tag {
        type_ as "type": u32,
        size: u16,
        tag_id: u32,
    }

    struct ibv_flow_spec_action_drop {
        type_ as "type": u32,
        size: u16,
    }

    struct ibv_flow_action {
        context: *mut ibv_context,
    }

    struct ibv_counters {
        context: *mut ibv_context,
    }

    struct ibv_counters_init_attr {
        comp_mask: u32,
    }

    struct ibv_counter_attach_attr {
        counter_desc: u32,
        index: u32,
        comp_mask: u32,
    }
}
