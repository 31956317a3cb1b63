//! Helpers that move a QP to RTS without the connection manager.

use super::Qp;
use crate::{Access, AhAttr, Gid, GlobalRoute, Mtu, QpAttr, QpState, QpType, Result, transition};

/// The format version, which is the first byte of [`Endpoint::to_bytes`].
const FORMAT: u8 = 1;

/// The information that a peer needs in order to connect to a QP.
///
/// Get it from [`Qp::endpoint`], exchange it with the peer by any means, and pass the peer's to
/// [`Qp::connect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The QP's port number.
    pub port: u8,
    /// The GID that the QP sends from.
    pub gid: Gid,
    /// That GID's index in the port's table.
    pub gid_index: u8,
    /// The port's LID, on InfiniBand.
    pub lid: u16,
    /// The port's active MTU.
    pub mtu: Mtu,
    /// The QP's number.
    pub qp_num: u32,
    /// The first PSN that the QP sends.
    pub psn: u32,
    /// The maximum number of reads and atomics that the QP has outstanding, and that it serves at
    /// once.
    pub read_depth: u8,
}

impl Endpoint {
    /// Creates the endpoint of a QP whose details came in another form, such as from a C program.
    ///
    /// It has port 1, GID index 0, LID 0, an MTU of 1024 and a read depth of 1. Use the setters to
    /// change them.
    pub const fn new(gid: Gid, qp_num: u32, psn: u32) -> Self {
        Self { port: 1, gid, gid_index: 0, lid: 0, mtu: Mtu::B1024, qp_num, psn, read_depth: 1 }
    }

    setters!(port: u8, gid_index: u8, lid: u16, mtu: Mtu, read_depth: u8);

    /// Returns the address vector for sending from this endpoint to `peer`.
    pub fn ah_attr(&self, peer: &Self) -> AhAttr {
        AhAttr::new(self.port).dlid(peer.lid).grh(GlobalRoute::new(peer.gid, self.gid_index))
    }

    /// Returns all the attributes that [`Qp::bring_up`] needs to connect this endpoint to `peer`.
    ///
    /// They allow every remote operation, 7 retries with a timeout of 67 ms, and unlimited RNR
    /// retries. Use the setters of [`QpAttr`] to change any of them.
    pub fn qp_attr(&self, peer: &Self) -> QpAttr {
        let depth = self.read_depth.min(peer.read_depth);
        let attr = QpAttr::default().port(self.port).access(Access::READ_WRITE_ATOMIC);
        let attr = attr.av(self.ah_attr(peer)).path_mtu(self.mtu.min(peer.mtu));
        let attr = attr.dest_qp_num(peer.qp_num).rq_psn(peer.psn).sq_psn(self.psn);
        let attr = attr.max_dest_rd_atomic(depth).max_rd_atomic(depth);
        attr.timeout(14).retry_cnt(7).rnr_retry(7).min_rnr_timer(12)
    }

    /// Serialises the endpoint, to send it to the peer.
    pub fn to_bytes(&self) -> [u8; 32] {
        let mut bytes = [0; 32];
        bytes[..5].copy_from_slice(&[
            FORMAT,
            self.port,
            self.gid_index,
            self.mtu as u8,
            self.read_depth,
        ]);
        bytes[6..8].copy_from_slice(&self.lid.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.qp_num.to_be_bytes());
        bytes[12..16].copy_from_slice(&self.psn.to_be_bytes());
        bytes[16..].copy_from_slice(&self.gid.0);
        bytes
    }

    /// Parses the output of [`to_bytes`](Self::to_bytes) from the start of `bytes`. Returns `None`
    /// if `bytes` is too short or is not an endpoint.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.first_chunk::<32>().filter(|bytes| bytes[0] == FORMAT)?;
        Some(Self {
            port: bytes[1],
            gid_index: bytes[2],
            mtu: Mtu::from_code(bytes[3].into())?,
            read_depth: bytes[4],
            lid: u16::from_be_bytes(*bytes[6..].first_chunk()?),
            qp_num: u32::from_be_bytes(*bytes[8..].first_chunk()?),
            psn: u32::from_be_bytes(*bytes[12..].first_chunk()?),
            gid: Gid(*bytes[16..].first_chunk()?),
        })
    }
}

impl Qp {
    /// Returns the endpoint at which peers reach this QP. It uses
    /// [`Context::default_gid`](super::Context::default_gid).
    ///
    /// The PSN stays the same until the QP is reset. It then changes, so that a late packet of the
    /// old connection is not taken for one of the new.
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.endpoint_with(self.0.psn.lock().get(self))
    }

    fn endpoint_with(&self, psn: u32) -> Result<Endpoint> {
        let context = self.context();
        let (entry, device) = (context.default_gid()?, context.query_device()?);
        let port = context.query_port(entry.port)?;
        let gid_index = u8::try_from(entry.index)
            .map_err(|_| invalid!("query_gid", "GID index {} fits no address", entry.index))?;
        Ok(Endpoint {
            port: entry.port,
            gid: entry.gid,
            gid_index,
            lid: port.lid,
            mtu: port.active_mtu,
            qp_num: self.qp_num(),
            psn,
            read_depth: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).min(255) as u8,
        })
    }

    /// Connects an RC, UC or XRC QP to `peer` and moves it to RTS, with the attributes of
    /// [`Endpoint::qp_attr`].
    ///
    /// After a reset, exchange new endpoints. If both sides reuse the old ones instead, they keep
    /// their old PSNs, and a late packet can pass for a new one. An endpoint from before the reset
    /// also works with a new peer, unless [`endpoint`](Self::endpoint) has been called since.
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        let psn = self.0.psn.lock().for_peer(self, peer);
        self.bring_up(&self.endpoint_with(psn)?.qp_attr(peer))
    }

    /// Moves the QP from RESET, INIT or RTR to RTS. Each transition takes its required attributes
    /// from `attr`.
    ///
    /// The port defaults to 1, and the P_Key index and send PSN default to 0. A UD QP therefore
    /// needs only `QpAttr::default().qkey(..)`, and a raw packet QP needs no attributes.
    pub fn bring_up(&self, attr: &QpAttr) -> Result<()> {
        use QpState::{Init, Reset, Rtr, Rts};
        let mut attr = QpAttr::default().port(1).pkey_index(0).sq_psn(0).merged(attr);
        if self.qp_type() == QpType::Uc {
            attr.access = attr.access.map(|it| it - Access::REMOTE_READ - Access::REMOTE_ATOMIC);
        }
        let (state, path) = (self.state()?, [Reset, Init, Rtr, Rts]);
        let start = path[..3].iter().position(|step| *step == state).ok_or_else(|| {
            invalid!("modify_qp", "the QP is in {state}: reset it before bringing it up")
        })?;
        path[start..].windows(2).try_for_each(|step| {
            let rule = transition::rule(self.qp_type(), step[0], step[1]);
            self.modify(
                &attr.only(rule.map(|rule| rule.required).unwrap_or_default()).state(step[1]),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_carry_every_field_and_nothing_else_parses() {
        let (gid, mtu) = (Gid([9; 16]), Mtu::B2048);
        let end =
            Endpoint { port: 2, gid, gid_index: 3, lid: 4, mtu, qp_num: 5, psn: 6, read_depth: 7 };
        assert_eq!(Endpoint::from_bytes(&end.to_bytes()), Some(end));
        assert_eq!(Endpoint::from_bytes(&end.to_bytes()[..31]), None);
        assert_eq!(Endpoint::from_bytes(&[2; 32]), None);
    }
}
