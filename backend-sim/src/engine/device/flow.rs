//! Flow steering: which raw packet QPs get an Ethernet frame.

use softverbs_api::raw::{FlowHandle, QpHandle};
use softverbs_api::{FlowAttr, FlowSpec, Masked, QpType, Result};

use super::Device;
use super::query::check_port;
use crate::engine::errors::require;
use crate::engine::table::Owner;
use crate::engine::transport::frame_group;
use crate::observe::DropReason;

/// The most specs in a rule. It allows one for each header that a frame can have, and a few more.
const MAX_SPECS: usize = 8;

#[derive(Debug)]
pub(super) struct Flow {
    qp: u32,
    attr: FlowAttr,
}

impl Device {
    pub fn create_flow(
        &mut self,
        owner: Owner,
        qp: QpHandle,
        attr: &FlowAttr,
    ) -> Result<FlowHandle> {
        let qp = self.qps.find(owner, qp.0)?;
        require!(
            self.qps[qp].qpc.id.qp_type == QpType::RawPacket,
            "only a raw packet QP takes flow rules"
        );
        check_port(attr.port)?;
        require!(
            attr.specs.len() <= MAX_SPECS,
            "a rule has at most {MAX_SPECS} specs, not {}",
            attr.specs.len()
        );
        let index = self.flows.insert(owner, Flow { qp, attr: attr.clone() })?;
        self.qps[qp].users += 1;
        self.update_frame_group();
        Ok(FlowHandle(self.flows.handle(index)))
    }

    pub fn destroy_flow(&mut self, owner: Owner, flow: FlowHandle) -> Result<()> {
        let index = self.flows.find(owner, flow.0)?;
        self.qps[self.flows.remove(index).qp].users -= 1;
        self.update_frame_group();
        Ok(())
    }

    fn update_frame_group(&mut self) {
        let (group, wanted) = (frame_group(self.config().addresses[0]), self.flows.len() > 0);
        self.change_groups(group, |groups| groups.frames = wanted.then_some(group));
    }

    /// Gives a frame to the QPs of the matching rules, down to the first priority that traps it.
    pub(super) fn steer(&mut self, bytes: &[u8]) -> Result<(), DropReason> {
        let frame = Frame::parse(bytes).ok_or(DropReason::Malformed)?;
        let matching = self.flows.iter().map(|(_, flow)| flow);
        let matching: Vec<&Flow> = matching
            .filter(|flow| flow.attr.specs.iter().all(|spec| frame.matches(spec)))
            .collect();
        let trap = matching
            .iter()
            .filter(|flow| !flow.attr.dont_trap)
            .map(|flow| flow.attr.priority)
            .min();
        let reached =
            matching.iter().filter(|flow| trap.is_none_or(|trap| flow.attr.priority <= trap));
        let qps: std::collections::BTreeSet<u32> =
            reached.map(|flow| self.rss_target(flow.qp, &frame)).collect();
        for &qp in &qps {
            if let Err(reason) = self.qps[qp].handle_frame(&mut self.resources, bytes) {
                self.resources.counters.count_drop(reason);
            }
        }
        if qps.is_empty() { Err(DropReason::NoListener) } else { Ok(()) }
    }
}

/// The headers of a frame. One that is absent or cut short is `None`.
pub(super) struct Frame<'a> {
    macs: &'a [u8; 12],
    vlan: Option<u16>,
    ether_type: u16,
    pub ipv4: Option<&'a [u8; 20]>,
    pub ipv6: Option<&'a [u8; 40]>,
    /// The IP protocol, and the first four bytes of its header.
    pub ports: Option<(u8, &'a [u8; 4])>,
}

const VLAN: u16 = 0x8100;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;

/// Reads up to 16 bytes as a big-endian number.
fn number(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |number, byte| number << 8 | u128::from(*byte))
}

fn fits<T: Copy + Into<u128>>(wanted: &Masked<T>, field: u128) -> bool {
    (field ^ wanted.value.into()) & wanted.mask.into() == 0
}

fn bytes_fit<T: Copy, const N: usize>(
    wanted: &Masked<T>,
    octets: fn(T) -> [u8; N],
    field: &[u8],
) -> bool {
    fits(
        &Masked { value: number(&octets(wanted.value)), mask: number(&octets(wanted.mask)) },
        number(field),
    )
}

impl<'a> Frame<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let word = |bytes: &'a [u8]| {
            bytes.split_first_chunk().map(|(word, rest)| (u16::from_be_bytes(*word), rest))
        };
        let (macs, rest) = bytes.split_first_chunk()?;
        let (mut vlan, (mut ether_type, mut rest)) = (None, word(rest)?);
        if ether_type == VLAN {
            let (tag, inner) = word(rest)?;
            (vlan, (ether_type, rest)) = (Some(tag), word(inner)?);
        }
        let ipv4 = rest.first_chunk::<20>().filter(|_| ether_type == IPV4);
        let ipv6 = rest.first_chunk::<40>().filter(|_| ether_type == IPV6);
        // Only the first fragment of an IPv4 datagram has the ports.
        let unfragmented = ipv4.filter(|ip| number(&ip[6..8]) & 0x1fff == 0);
        let above = unfragmented
            .map(|ip| (ip[9], usize::from(ip[0] & 15) * 4))
            .or(ipv6.map(|ip| (ip[6], 40)));
        let ports =
            above.and_then(|(protocol, at)| Some((protocol, rest.get(at..)?.first_chunk()?)));
        Some(Self { macs, vlan, ether_type, ipv4, ipv6, ports })
    }

    fn matches(&self, spec: &FlowSpec) -> bool {
        let ports_fit = |protocol, src, dst| {
            self.ports.is_some_and(|(its, ports)| {
                its == protocol && fits(src, number(&ports[..2])) && fits(dst, number(&ports[2..]))
            })
        };
        match spec {
            FlowSpec::Eth { dst, src, ether_type, vlan } => {
                bytes_fit(dst, |mac| mac, &self.macs[..6])
                    && bytes_fit(src, |mac| mac, &self.macs[6..])
                    && fits(ether_type, self.ether_type.into())
                    && self.vlan.map_or(vlan.mask == 0, |tag| fits(vlan, tag.into()))
            }
            FlowSpec::Ipv4 { src, dst, proto, tos, ttl, flags } => self.ipv4.is_some_and(|ip| {
                bytes_fit(src, |address| address.octets(), &ip[12..16])
                    && bytes_fit(dst, |address| address.octets(), &ip[16..])
                    && [(proto, ip[9]), (tos, ip[1]), (ttl, ip[8]), (flags, ip[6] >> 5)]
                        .iter()
                        .all(|(wanted, field)| fits(wanted, (*field).into()))
            }),
            FlowSpec::Ipv6 { src, dst, flow_label, next_header, traffic_class, hop_limit } => {
                self.ipv6.is_some_and(|ip| {
                    bytes_fit(src, |address| address.octets(), &ip[8..24])
                        && bytes_fit(dst, |address| address.octets(), &ip[24..])
                        && fits(flow_label, number(&ip[..4]) & 0xf_ffff)
                        && fits(traffic_class, number(&ip[..4]) >> 20 & 0xff)
                        && fits(next_header, ip[6].into())
                        && fits(hop_limit, ip[7].into())
                })
            }
            FlowSpec::Tcp { src_port, dst_port } => ports_fit(TCP, src_port, dst_port),
            FlowSpec::Udp { src_port, dst_port } => ports_fit(UDP, src_port, dst_port),
            _ => false,
        }
    }
}
