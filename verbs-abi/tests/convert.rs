//! Each conversion puts values where C expects them, and the other direction gives them back.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr::{null_mut, without_provenance_mut};

use softverbs_abi::c::*;
use softverbs_abi::convert::*;
use softverbs_api::raw::*;
use softverbs_api::*;

fn address() -> AhAttr {
    let route = GlobalRoute::new(Gid([9; 16]), 3).flow_label(0x12345).hop_limit(7).traffic_class(8);
    AhAttr::new(2).grh(route).dlid(0x1234).sl(5).src_path_bits(6).static_rate(16)
}

#[test]
fn guids_are_big_endian_and_wide_capabilities_survive() {
    let mut attr = DeviceAttr::default();
    (attr.fw_ver, attr.node_guid, attr.max_qp) = ("1.2".into(), 0x0102_0304_0506_0708, 99);
    attr.caps = DeviceCaps::XRC | DeviceCaps::from_bits_retain(IBV_DEVICE_RAW_SCATTER_FCS);
    (attr.odp.implicit, attr.odp.rc, attr.odp.xrc) = (true, OdpOps::READ, OdpOps::SEND);
    let c = ibv_device_attr_ex::from(&attr);
    assert_eq!(c.orig_attr.node_guid.to_ne_bytes(), [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(c.orig_attr.device_cap_flags, IBV_DEVICE_XRC);
    assert_eq!(c.odp_caps.general_caps, IBV_ODP_SUPPORT_IMPLICIT);
    assert_eq!(DeviceAttr::from(&c), attr);

    (attr.fw_ver, attr.max_qp) = ("x".repeat(100), u32::MAX);
    let c = ibv_device_attr_ex::from(&attr).orig_attr;
    assert_eq!((read_text(&c.fw_ver).len(), c.max_qp), (63, i32::MAX));
}

#[test]
fn an_infiniband_address_has_a_lid_and_no_route() {
    let c = ibv_ah_attr::from(&AhAttr::new(1).dlid(17));
    assert_eq!((c.is_global, c.dlid, c.port_num), (0, 17, 1));
    assert_eq!(AhAttr::from(&c).grh, None);
    assert_eq!(AhAttr::from(&ibv_ah_attr::from(&address())), address());
}

#[test]
fn every_qp_attribute_survives_alone_and_with_the_others() {
    let all = QpAttr::to(QpState::Sqd).cur_state(QpState::Rts).sqd_async_notify(true);
    let all = all.access(Access::REMOTE_READ).pkey_index(1).port(2).qkey(3).av(address());
    let all = all.path_mtu(Mtu::B2048).timeout(4).retry_cnt(5).rnr_retry(6).rq_psn(7);
    let all = all.max_rd_atomic(8).min_rnr_timer(9).sq_psn(10).max_dest_rd_atomic(11);
    let all = all.alt_path(AltPath::new(address().sl(1)).port(3).pkey_index(12).timeout(13));
    let all = all.path_mig_state(MigState::ARMED).cap(QpCap::new(14, 15).max_inline_data(16));
    let all = all.dest_qp_num(17).rate_limit(18);
    assert_eq!(all.mask(), QpAttrMask::all());
    for attr in QpAttrMask::all().iter().map(|bit| all.only(bit)).chain([all]) {
        let (c, mask) = qp_attr_to_c(&attr);
        assert_eq!(qp_attr_from_c(&c, mask).unwrap(), attr);
    }
    let (c, mask) = qp_attr_to_c(&QpAttr::to(QpState::Rtr).path_mtu(Mtu::B1024).dest_qp_num(5));
    assert_eq!((c.qp_state, c.path_mtu), (IBV_QPS_RTR, IBV_MTU_1024));
    assert_eq!(mask, IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN);
}

#[test]
fn a_bad_state_mtu_or_bit_is_refused_only_under_the_mask() {
    let c = ibv_qp_attr { qp_state: 99, path_mtu: 6, ..Default::default() };
    for mask in [IBV_QP_STATE, IBV_QP_PATH_MTU, 1 << 22] {
        assert_eq!(qp_attr_from_c(&c, mask).unwrap_err().errno(), libc::EINVAL);
    }
    assert_eq!(qp_attr_from_c(&c, IBV_QP_PORT).unwrap().mask(), QpAttrMask::PORT);
}

#[test]
fn an_immediate_is_big_endian_and_an_invalidated_rkey_is_not() {
    let mut wc = Wc::default();
    wc.imm_or_rkey = 0x0102_0304;
    for (flags, bytes) in
        [(WcFlags::WITH_IMM, [1, 2, 3, 4]), (WcFlags::WITH_INV, wc.imm_or_rkey.to_ne_bytes())]
    {
        wc.flags = flags;
        let c = ibv_wc::from(&wc);
        assert_eq!((c.imm_data.to_ne_bytes(), Wc::from(&c)), (bytes, wc));
    }
}

/// Objects whose addresses are their handles.
struct Numbered;

impl Pointers for Numbered {
    fn ah(&mut self, ah: AhHandle) -> Result<*mut ibv_ah> {
        Ok(without_provenance_mut(ah.0 as usize))
    }

    fn mw(&mut self, mw: MwHandle) -> Result<*mut ibv_mw> {
        Ok(without_provenance_mut(mw.0 as usize))
    }

    fn mr(&mut self, mr: Option<MrHandle>) -> Result<*mut ibv_mr> {
        Ok(mr.map_or(null_mut(), |mr| without_provenance_mut(mr.0 as usize)))
    }
}

impl Handles for Numbered {
    unsafe fn ah(&self, ah: *mut ibv_ah) -> AhHandle {
        AhHandle(ah.addr() as u64)
    }

    unsafe fn mw(&self, mw: *mut ibv_mw) -> MwHandle {
        MwHandle(mw.addr() as u64)
    }

    unsafe fn mr(&self, mr: *mut ibv_mr) -> MrHandle {
        MrHandle(mr.addr() as u64)
    }
}

#[test]
fn every_request_survives_on_its_transport() {
    let (at, sges) = (RemoteAddr::new(1, 2), [Sge { addr: 3, length: 4, lkey: 5 }; 2]);
    let bind = MwBind { mr: Some(MrHandle(6)), addr: 7, length: 8, access: Access::REMOTE_READ };
    let ud = Target::Ud { ah: AhHandle(9), qp_num: 10, qkey: 11 };
    let rc = |op| SendWr::new(12, op, &sges).flags(SendFlags::FENCE);
    let requests = [
        (rc(SendOp::Send).target(ud), QpType::Ud, IBV_WR_SEND),
        (rc(SendOp::SendWithImm(13)), QpType::Rc, IBV_WR_SEND_WITH_IMM),
        (rc(SendOp::SendWithInv(14)), QpType::Rc, IBV_WR_SEND_WITH_INV),
        (rc(SendOp::Write(at)).target(Target::XrcSrq(15)), QpType::XrcSend, IBV_WR_RDMA_WRITE),
        (rc(SendOp::WriteWithImm(at, 16)), QpType::Uc, IBV_WR_RDMA_WRITE_WITH_IMM),
        (rc(SendOp::Read(at)), QpType::Rc, IBV_WR_RDMA_READ),
        (
            rc(SendOp::CompareSwap { remote: at, compare: 17, swap: 18 }),
            QpType::Rc,
            IBV_WR_ATOMIC_CMP_AND_SWP,
        ),
        (rc(SendOp::FetchAdd(at, 19)), QpType::Rc, IBV_WR_ATOMIC_FETCH_AND_ADD),
        (SendWr::new(0, SendOp::LocalInv(20), &[]), QpType::Rc, IBV_WR_LOCAL_INV),
        (
            SendWr::new(0, SendOp::BindMw { mw: MwHandle(21), rkey: 22, bind }, &[]),
            QpType::Rc,
            IBV_WR_BIND_MW,
        ),
    ];
    for (wr, qp_type, opcode) in requests {
        let c = send_wr_to_c(&wr, qp_type, &mut Numbered).unwrap();
        // SAFETY: `c` is whole, and `Numbered` follows no pointer.
        let back = unsafe { send_wr_from_c(&c, qp_type, &Numbered) }.unwrap();
        assert_eq!((c.opcode, format!("{back:?}")), (opcode, format!("{wr:?}")));
    }
}

#[test]
fn a_request_with_a_null_where_it_needs_an_object_is_refused() {
    let send = ibv_send_wr { opcode: IBV_WR_SEND, ..Default::default() };
    let bind = ibv_send_wr { opcode: IBV_WR_BIND_MW, ..send };
    let (null_list, negative) =
        (ibv_send_wr { num_sge: 1, ..send }, ibv_send_wr { num_sge: -1, ..send });
    for (c, qp_type) in
        [(send, QpType::Ud), (bind, QpType::Rc), (null_list, QpType::Rc), (negative, QpType::Rc)]
    {
        // SAFETY: every pointer is null.
        let error = unsafe { send_wr_from_c(&c, qp_type, &Numbered) }.unwrap_err();
        assert_eq!(error.errno(), libc::EINVAL);
    }
}

#[test]
fn socket_addresses_are_in_network_byte_order() {
    for (text, len) in [("192.0.2.1:258", 16), ("[fe80::1%3]:258", 28)] {
        let addr: SocketAddr = text.parse().unwrap();
        let (c, c_len) = sockaddr_to_c(addr);
        // SAFETY: the storage is zeroed, and longer than this.
        let head = unsafe { (&raw const c).cast::<[u8; 8]>().read() };
        assert_eq!((&head[2..4], c_len, sockaddr_from_storage(&c)), (&[1, 2][..], len, Some(addr)));
        assert!(addr.is_ipv6() || head[4..] == [192, 0, 2, 1]);
    }
    assert_eq!(sockaddr_from_storage(&sockaddr_to_c(None).0), None);
}

#[test]
fn cm_events_survive_for_both_transports() {
    let mut request = CmEvent::new(CmEventKind::CONNECT_REQUEST, CmIdHandle(1));
    request.param = ConnParam::new().private_data([1, 2]).initiator_depth(3).srq(true).qp_num(4);
    let mut found = CmEvent::new(CmEventKind::ESTABLISHED, CmIdHandle(1));
    let mut ud = UdParam::default();
    (ud.ah_attr, ud.qp_num, ud.qkey) = (address(), 5, RDMA_UDP_QKEY);
    (found.ud, found.param.private_data) = (Some(ud), vec![6; 136]);
    for (event, qp_type) in [(request, QpType::Rc), (found, QpType::Ud)] {
        let c = cm_event_to_c(&event, qp_type).unwrap();
        // SAFETY: `event` still owns the private data.
        assert_eq!(unsafe { cm_event_from_c(&c, event.id, qp_type) }, event);
    }
    assert!(conn_param_to_c(&ConnParam::new().private_data([0; 256])).is_err());
}

fn exactly<T>(value: T, mask: T) -> Masked<T> {
    Masked { value, mask }
}

#[test]
fn a_flow_rule_is_laid_out_back_to_back_in_network_byte_order() {
    let (port, byte, mac) = (exactly(0x0102, 0xffff), exactly(3, 0xf), exactly([4; 6], [0xff; 6]));
    let v4 = exactly(Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::BROADCAST);
    let v6 = exactly(Ipv6Addr::LOCALHOST, Ipv6Addr::from_bits(!0));
    let any = Masked::default();
    let specs = [
        FlowSpec::Udp { src_port: Masked::default(), dst_port: port },
        FlowSpec::Eth {
            dst: mac,
            src: Masked::default(),
            ether_type: port,
            vlan: Masked::default(),
        },
        FlowSpec::Ipv4 {
            src: v4,
            dst: exactly(0.into(), 0.into()),
            proto: byte,
            tos: any,
            ttl: any,
            flags: any,
        },
        FlowSpec::Ipv6 {
            src: v6,
            dst: v6,
            flow_label: exactly(5, 7),
            next_header: any,
            traffic_class: byte,
            hop_limit: any,
        },
        FlowSpec::Tcp { src_port: port, dst_port: Masked::default() },
    ];
    let attr = FlowAttr::new(1, specs).priority(2).dont_trap(true);
    let mut rule = flow_to_c(&attr).unwrap();
    let head = rule.as_mut_ptr();
    // SAFETY: the rule is whole, and its first specification is for UDP.
    unsafe {
        let udp = head.add(1).cast::<ibv_flow_spec_tcp_udp>();
        assert_eq!((*head).size, 20 + 16 + 40 + 32 + 88 + 16);
        assert_eq!(((*udp).type_, (*udp).val.dst_port.to_ne_bytes()), (IBV_FLOW_SPEC_UDP, [1, 2]));
        assert_eq!(flow_from_c(head).unwrap(), attr);
        (*udp).size = 0;
        assert_eq!(flow_from_c(head).unwrap_err().errno(), libc::EINVAL);
        (*udp).type_ = IBV_FLOW_SPEC_GRE;
        assert_eq!(flow_from_c(head).unwrap_err().errno(), libc::EOPNOTSUPP);
    }
}
