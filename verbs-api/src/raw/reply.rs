//! Derives the address of a datagram's sender.

use std::net::IpAddr;

use super::{Verbs, Wc};
use crate::{AhAttr, Error, ErrorKind, GRH_LEN, Gid, GidType, GlobalRoute, LinkLayer, Result};
use crate::{GidEntry, WcFlags};

/// Returns the address vector for replying to a datagram that was received on `port`. `wc` is the
/// receive's completion, and `grh` is the start of its buffer.
///
/// # Errors
///
/// Fails with `EINVAL` if `grh` holds no valid header, and with `ENOENT` if the datagram was not
/// addressed to one of the port's GIDs.
#[doc(alias = "ibv_init_ah_from_wc")]
pub fn reply_address(verbs: &dyn Verbs, port: u8, wc: &Wc, grh: &[u8; GRH_LEN]) -> Result<AhAttr> {
    let attr = AhAttr::new(port).dlid(wc.slid).sl(wc.sl).src_path_bits(wc.dlid_path_bits);
    if !wc.flags.contains(WcFlags::GRH) {
        return Ok(attr);
    }
    let header = Header::parse(grh).ok_or_else(|| {
        let why = "the first 40 bytes of the buffer hold neither an IPv4 header nor a GRH";
        Error::new(ErrorKind::InvalidInput, why).in_verb("init_ah_from_wc")
    })?;
    let ethernet = verbs.query_port(port)?.link_layer == LinkLayer::ETHERNET;
    let fits = |entry: &GidEntry| {
        entry.gid == header.dst && (!ethernet || (entry.gid_type == GidType::ROCE_V2) == header.udp)
    };
    let index = verbs.query_gid_table(port)?.into_iter().find(fits).map(|entry| entry.index);
    let index = index.and_then(|index| u8::try_from(index).ok()).ok_or_else(|| {
        let why = format!("the datagram went to {}, which is no GID of port {port}", header.dst);
        Error::from_errno(libc::ENOENT, why).in_verb("init_ah_from_wc")
    })?;
    let route = GlobalRoute::new(header.src, index).hop_limit(header.hop_limit);
    Ok(attr.grh(route.traffic_class(header.traffic_class).flow_label(header.flow_label)))
}

#[derive(Debug, PartialEq)]
struct Header {
    src: Gid,
    dst: Gid,
    traffic_class: u8,
    flow_label: u32,
    hop_limit: u8,
    /// Whether this is an IP header followed by UDP, which means RoCEv2.
    udp: bool,
}

impl Header {
    fn parse(grh: &[u8; GRH_LEN]) -> Option<Self> {
        // With IPv4 the first 20 bytes are undefined, so they may look like an IPv6 header. The end
        // of an IPv6 header may also look like an IPv4 header. Only the IPv4 checksum tells the two
        // cases apart.
        let v4 = &grh[20..];
        let sum: u32 = v4.chunks(2).map(|w| u32::from(u16::from_be_bytes([w[0], w[1]]))).sum();
        let looks_v6 = grh[0] >> 4 == 6;
        if v4[0] == 0x45 && (sum.is_multiple_of(0xffff) || !looks_v6) {
            let gid = |at: usize| Some(IpAddr::from(*v4[at..].first_chunk::<4>()?).into());
            let (src, dst, traffic_class, hop_limit) = (gid(12)?, gid(16)?, v4[1], v4[8]);
            return Some(Self { src, dst, traffic_class, flow_label: 0, hop_limit, udp: true });
        }
        let first = u32::from_be_bytes(*grh.first_chunk()?);
        looks_v6.then_some(Self {
            src: Gid(*grh[8..].first_chunk()?),
            dst: Gid(*grh[24..].first_chunk()?),
            traffic_class: (first >> 20) as u8,
            flow_label: first & 0xf_ffff,
            hop_limit: grh[7],
            udp: grh[6] == 17,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv4_header_wins_over_stale_bytes_that_look_like_ipv6() {
        let mut grh = [0x60; GRH_LEN];
        grh[20..].copy_from_slice(&[
            0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0,
            199,
        ]);
        assert_eq!(Header::parse(&grh).unwrap().src.to_ip(), IpAddr::from([192, 168, 0, 1]));
        grh[30] ^= 1;
        assert_eq!(Header::parse(&grh).unwrap().src.0[..12], [0x60; 12]);
        assert_eq!(Header::parse(&[0; GRH_LEN]), None);
    }
}
