//! Cases for raw packet QPs, and for the rules that steer frames to them.

use std::net::{Ipv4Addr, Ipv6Addr};

use softverbs_api::{FlowAttr, FlowSpec, Masked};

use crate::support::*;

cases![
    it_starts_in_reset_with_its_sizes,
    it_reports_what_was_set,
    an_extended_qp_reaches_rts,
    a_hundred_frames_arrive_whole,
    without_a_rule_nothing_arrives,
    rules_match_on_ethernet,
    rules_match_on_ipv4,
    rules_match_on_ipv6,
    rules_match_on_tcp,
    rules_match_on_udp,
    the_rule_of_higher_rank_takes_the_frame,
    a_rule_that_does_not_trap_shares_the_frame,
    a_short_receive_fails,
    it_has_no_writes,
    a_qp_with_a_rule_is_busy,
];

const RAW: Setup = Setup { qp_type: QpType::RawPacket, cap: QpCap::new(8, 8), ..RC };

/// A locally administered address that no interface has.
const MAC: [u8; 6] = [0x02, 0x53, 0x56, 0, 0, 1];
const TCP: u8 = 6;
const UDP: u8 = 17;

/// The fields of a frame that rules match on. Its IP addresses are loopback addresses.
#[derive(Clone, Copy)]
struct Frame {
    mac: [u8; 6],
    ipv6: bool,
    /// The last byte of the destination IP address.
    host: u8,
    protocol: u8,
    port: u16,
}

const FRAME: Frame = Frame { mac: MAC, ipv6: false, host: 1, protocol: UDP, port: 5000 };

impl Frame {
    fn bytes(&self, seed: u8) -> Vec<u8> {
        let mut segment = pattern(seed, 200);
        segment[2..6].copy_from_slice(&[self.port.to_be_bytes(), [0, 200]].concat());
        segment[12] = 0x50;
        let packet = if self.ipv6 {
            let addresses = [Ipv6Addr::LOCALHOST, Ipv6Addr::from_bits(self.host.into())];
            let head = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 200, self.protocol, 1];
            [&head, addresses.map(|ip| ip.octets()).as_flattened()].concat()
        } else {
            let head = [0x08, 0, 0x45, 0, 0, 220, 0, 0, 0x40, 0, 1, self.protocol, 0, 0];
            [&head[..], &[127, 0, 0, 1, 127, 0, 0, self.host]].concat()
        };
        [&self.mac[..], &[0x02, 0x53, 0x56, 0, 0, 2], &packet, &segment].concat()
    }
}

fn exactly<T, const N: usize>(value: T) -> Masked<T>
where
    T: From<[u8; N]>,
{
    Masked { value, mask: T::from([0xff; N]) }
}

fn port(value: u16) -> Masked<u16> {
    Masked { value, mask: u16::MAX }
}

fn any<T: Default>() -> Masked<T> {
    Masked::default()
}

fn to_mac() -> FlowSpec {
    FlowSpec::Eth { dst: exactly(MAC), src: any(), ether_type: any(), vlan: any() }
}

fn to_ipv4(dst: Masked<Ipv4Addr>) -> FlowSpec {
    let src = Masked { value: Ipv4Addr::UNSPECIFIED, mask: Ipv4Addr::UNSPECIFIED };
    FlowSpec::Ipv4 { src, dst, proto: any(), tos: any(), ttl: any(), flags: any() }
}

/// Skips the case unless this user can create raw packet QPs, which on a NIC takes `CAP_NET_RAW`.
fn need_raw_packet(rig: &Rig) {
    need_caps(rig, DeviceCaps::MANAGED_FLOW_STEERING);
    need(rig.a.is_roce(), "an Ethernet port");
    let dev = Device::open(&rig.a);
    let made = dev.create_qp(&dev.qp_desc(QpType::RawPacket));
    need(!made.is_err_and(|error| error.errno() == libc::EPERM), "raw packet QPs to this user");
}

/// Skips the case unless the frames that the first host sends can reach the second.
///
/// On hardware both hosts are one port, and nothing obliges a port to receive the frames that it
/// sends.
pub(crate) fn need_frame_loopback(rig: &Rig) {
    need_raw_packet(rig);
    if !rig.a.is_hardware() {
        return;
    }
    let (a, b) = rig.pair(RAW);
    steer(&b, &rule(&b, &[to_mac()]));
    b.recv(1);
    transmit(&a, FRAME, 1);
    if rig.b.within(10 * QUIET_PERIOD, || b.dev.poll(b.recv_cq)).is_none() {
        skip("the port does not receive the frames that it sends");
    }
}

/// Returns two raw packet QPs in RTS, of which the first can send frames to the second.
fn pair(rig: &Rig) -> (End, End) {
    need_frame_loopback(rig);
    rig.pair(RAW)
}

fn rule(end: &End, specs: &[FlowSpec]) -> FlowAttr {
    FlowAttr::new(end.dev.host.port, specs)
}

fn steer(end: &End, rule: &FlowAttr) -> FlowHandle {
    end.dev.create_flow(end.qp.handle, rule).unwrap()
}

/// Sends a frame from memory that is not shared, because mlx5 and mlx4 read its header with the
/// CPU.
fn transmit(a: &End, frame: Frame, seed: u8) {
    a.run(SendOp::Send, &[a.dev.register_constant(frame.bytes(seed))]);
}

#[track_caller]
fn arrives(b: &End, frame: Frame, seed: u8) {
    let bytes = frame.bytes(seed);
    assert_eq!(b.received(1).byte_len as usize, bytes.len());
    b.mr.holds(0, &bytes);
}

fn it_starts_in_reset_with_its_sizes(rig: &Rig) {
    need_raw_packet(rig);
    starts_in_reset(rig, RAW);
}

fn it_reports_what_was_set(rig: &Rig) {
    need_raw_packet(rig);
    reports_what_was_set(rig, RAW);
}

fn an_extended_qp_reaches_rts(rig: &Rig) {
    need_raw_packet(rig);
    let extended = Setup { send_ops: Some(SendOps::SEND), ..RAW };
    starts_in_reset(rig, extended);
    reports_what_was_set(rig, extended);
}

fn a_hundred_frames_arrive_whole(rig: &Rig) {
    let (a, b) = pair(rig);
    steer(&b, &rule(&b, &[to_mac()]));
    for seed in 0..100 {
        b.recv(1);
        transmit(&a, FRAME, seed);
        arrives(&b, FRAME, seed);
    }
}

fn without_a_rule_nothing_arrives(rig: &Rig) {
    let (a, b) = pair(rig);
    b.dev.destroy_flow(steer(&b, &rule(&b, &[to_mac()]))).unwrap();
    b.recv(1);
    transmit(&a, FRAME, 1);
    b.receives_nothing();
}

/// Requires that a rule with `specs` matches `hit` and none of `misses`.
#[track_caller]
fn selects(rig: &Rig, specs: &[FlowSpec], hit: Frame, misses: &[Frame]) {
    let (a, b) = pair(rig);
    steer(&b, &rule(&b, &[&[to_mac()], specs].concat()));
    b.recv(1);
    misses.iter().for_each(|miss| transmit(&a, *miss, 1));
    transmit(&a, hit, 2);
    arrives(&b, hit, 2);
}

fn rules_match_on_ethernet(rig: &Rig) {
    selects(rig, &[], FRAME, &[Frame { mac: [0x02, 0x53, 0x56, 0, 0, 3], ..FRAME }]);
}

fn rules_match_on_ipv4(rig: &Rig) {
    let subnet = Masked { value: Ipv4Addr::new(127, 0, 0, 16), mask: Ipv4Addr::from_bits(!15) };
    let hit = Frame { host: 21, ..FRAME };
    selects(rig, &[to_ipv4(subnet)], hit, &[FRAME, Frame { ipv6: true, ..hit }]);
}

fn rules_match_on_ipv6(rig: &Rig) {
    let spec = FlowSpec::Ipv6 {
        src: exactly::<_, 16>(Ipv6Addr::LOCALHOST),
        dst: exactly::<_, 16>(Ipv6Addr::LOCALHOST),
        flow_label: any(),
        next_header: any(),
        traffic_class: any(),
        hop_limit: any(),
    };
    let hit = Frame { ipv6: true, ..FRAME };
    selects(rig, &[spec], hit, &[FRAME, Frame { host: 2, ..hit }]);
}

fn selects_port(rig: &Rig, spec: FlowSpec, protocol: u8, other: u8) {
    let hit = Frame { protocol, ..FRAME };
    let misses = [Frame { port: 5001, ..hit }, Frame { protocol: other, ..hit }];
    selects(rig, &[to_ipv4(exactly::<_, 4>(Ipv4Addr::LOCALHOST)), spec], hit, &misses);
}

fn rules_match_on_tcp(rig: &Rig) {
    selects_port(rig, FlowSpec::Tcp { src_port: any(), dst_port: port(5000) }, TCP, UDP);
}

fn rules_match_on_udp(rig: &Rig) {
    selects_port(rig, FlowSpec::Udp { src_port: any(), dst_port: port(5000) }, UDP, TCP);
}

/// Sends a frame that matches the rules of two QPs. Requires that the QP with the higher priority
/// receives it, and returns the other QP.
fn send_to_two_rules(rig: &Rig, dont_trap: bool) -> End {
    let (a, low) = pair(rig);
    let high = End::new(&low.dev, RAW);
    high.bring_to(QpState::Rts, &a);
    steer(&low, &rule(&low, &[to_mac()]).priority(1));
    steer(&high, &rule(&high, &[to_mac()]).dont_trap(dont_trap));
    low.recv(1);
    high.recv(1);
    transmit(&a, FRAME, 1);
    arrives(&high, FRAME, 1);
    low
}

fn the_rule_of_higher_rank_takes_the_frame(rig: &Rig) {
    send_to_two_rules(rig, false).receives_nothing();
}

fn a_rule_that_does_not_trap_shares_the_frame(rig: &Rig) {
    arrives(&send_to_two_rules(rig, true), FRAME, 1);
}

fn a_short_receive_fails(rig: &Rig) {
    let (a, b) = pair(rig);
    steer(&b, &rule(&b, &[to_mac()]));
    b.recv_into(1, &[b.mr.sge(0, 100)]);
    transmit(&a, FRAME, 1);
    b.recv_ends(1, &[WcStatus::LOC_LEN_ERR]);
    b.mr.untouched(100, 200);
}

fn it_has_no_writes(rig: &Rig) {
    need_raw_packet(rig);
    let (a, b) = rig.pair(RAW);
    refuses_operation(&a, SendOp::Write(b.mr.remote(0)));
}

fn a_qp_with_a_rule_is_busy(rig: &Rig) {
    need_raw_packet(rig);
    let (_a, b) = rig.pair(RAW);
    let flow = steer(&b, &rule(&b, &[to_mac()]));
    refused(b.dev.destroy_qp(b.qp.handle), &[EBUSY]);
    b.dev.destroy_flow(flow).unwrap();
    refused(b.dev.destroy_flow(flow), &[EINVAL]);
    b.destroy();
}
