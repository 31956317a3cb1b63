//! UD and raw packet QPs, where one request is one packet and nothing is acknowledged.
//!
//! The simulated network carries only RoCEv2, so an Ethernet frame travels as the payload of a UD
//! multicast to a group of its own, which devices with flow rules join.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use softverbs_api::raw::{SendOp, Target, Wc};
use softverbs_api::{QpState, SendFlags, WcFlags, WcOpcode, WcStatus};

use super::Qp;
use super::receive::success;
use super::requester::QUANTUM;
use super::send_queue::Failure;
use crate::DropReason;
use crate::engine::Outbox;
use crate::engine::shared::Shared;
use crate::wire::{Deth, Envelope, GRH_LEN, Headers, MULTICAST_QPN, Opcode, Packet};

/// Marks a datagram as a frame. It is a privileged Q_Key, which no UD request can name.
pub(crate) const FRAME_QKEY: u32 = 0x8045_5448;

/// In a request's Q_Key: use the QP's own.
const USE_OWN_QKEY: u32 = 1 << 31;

/// RoCE has no service level, so mlx5 reports a datagram's headers in its place. UCX relies on it.
const UDP_OVER_IPV4: u8 = 0b1010;
const UDP_OVER_IPV6: u8 = 0b1001;

const ETHERNET_HEADER_LEN: u32 = 14;

/// The group that frames travel in, for a device with this address.
pub(crate) fn frame_group(local: IpAddr) -> IpAddr {
    match local {
        IpAddr::V4(_) => Ipv4Addr::new(239, 69, 84, 72).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0x45, 0x5448).into(),
    }
}

impl Qp {
    #[inline(never)]
    pub(super) fn send_datagrams(&mut self, dev: &mut Shared, out: &mut Outbox) {
        let mut quantum = QUANTUM;
        while self.state == QpState::Rts && !self.sq.wqes.is_empty() {
            if quantum == 0 || out.is_full() {
                return self.schedule(dev);
            }
            quantum -= 1;
            match self.send_datagram(dev, out) {
                Ok(()) => self.complete_send(dev, WcStatus::SUCCESS, 0),
                Err(failure) => self.fail_send(dev, failure),
            }
        }
    }

    fn send_datagram(&mut self, dev: &Shared, out: &mut Outbox) -> Result<(), Failure> {
        let (wqe, id) = (&self.sq.wqes[0], &self.id);
        let (route, dest_qp, qkey) = match wqe.target {
            Target::Ud { ah, qp_num, qkey } if id.qp_type == softverbs_api::QpType::Ud => {
                let ah = dev.ahs.find(id.owner, ah.0).map(|index| &dev.ahs[index]);
                let Some(ah) = ah.ok().filter(|ah| ah.domain == id.domain) else {
                    let why =
                        "has an address handle that was destroyed, or is of another PD than the QP";
                    return Err(Failure(WcStatus::LOC_QP_OP_ERR, why.into()));
                };
                (
                    ah.route,
                    qp_num,
                    if qkey & USE_OWN_QKEY == 0 { qkey } else { self.attr.qkey.unwrap_or(0) },
                )
            }
            _ if wqe.len < ETHERNET_HEADER_LEN => {
                return Err(Failure(
                    WcStatus::LOC_LEN_ERR,
                    "is shorter than an Ethernet header".into(),
                ));
            }
            _ => {
                let local = dev.config.addresses[0];
                (Envelope::new(local, frame_group(local)), MULTICAST_QPN, FRAME_QKEY)
            }
        };
        if wqe.len > self.mtu {
            let why =
                format!("is over the port's MTU of {} B, and a datagram is one packet", self.mtu);
            return Err(Failure(WcStatus::LOC_LEN_ERR, why));
        }
        let psn = self.requester.next_psn();
        let mut headers = Headers::new(Opcode::UD_SEND_ONLY, dest_qp, psn);
        if let SendOp::SendWithImm(imm) = wqe.op {
            (headers.bth.opcode, headers.imm) = (Opcode::UD_SEND_ONLY_IMM, imm);
        }
        headers.bth.solicited = wqe.flags.contains(SendFlags::SOLICITED);
        headers.deth = Deth { qkey, src_qp: id.num };
        out.try_push(&route, &headers, wqe.len as usize, |payload| {
            wqe.gather(&dev.memory, id.domain, 0, payload)
        })?;
        self.requester.start_at(psn.next());
        Ok(())
    }

    pub(super) fn handle_datagram(
        &mut self,
        dev: &mut Shared,
        from: &Envelope,
        packet: &Packet<'_>,
        packet_len: usize,
    ) -> Result<(), DropReason> {
        let (headers, payload) = (&packet.headers, packet.payload);
        if Some(headers.deth.qkey) != self.attr.qkey {
            return Err(DropReason::BadQkey);
        }
        if payload.len() > self.mtu as usize {
            return Err(DropReason::TooLong);
        }
        let mut wc = success(WcOpcode::RECV, (GRH_LEN + payload.len()) as u32, headers);
        (wc.flags, wc.src_qp) = (wc.flags | WcFlags::GRH, headers.deth.src_qp);
        wc.sl = if from.dst.is_ipv4() { UDP_OVER_IPV4 } else { UDP_OVER_IPV6 };
        self.deliver(dev, &from.grh(packet_len), payload, wc, headers.bth.solicited)
    }

    /// Takes an Ethernet frame that a flow rule has steered here.
    pub fn handle_frame(&mut self, dev: &mut Shared, frame: &[u8]) -> Result<(), DropReason> {
        if !self.receives() {
            return Err(DropReason::QpNotReady);
        }
        let mut wc = Wc::default();
        (wc.opcode, wc.byte_len) = (WcOpcode::RECV, frame.len() as u32);
        self.deliver(dev, &[], frame, wc, false)
    }

    fn deliver(
        &mut self,
        dev: &mut Shared,
        grh: &[u8],
        payload: &[u8],
        wc: Wc,
        solicited: bool,
    ) -> Result<(), DropReason> {
        self.take_receive(dev, self.id.srq);
        let taken = self.responder.taken.as_ref().ok_or(DropReason::NoReceive)?;
        // The payload goes first, since that finds a short buffer before anything is written.
        match taken.fill(dev, grh.len() as u32, payload).and_then(|()| taken.fill(dev, 0, grh)) {
            Ok(()) => self.complete_receive(dev, wc, solicited),
            Err((status, why)) => {
                let with = if grh.is_empty() { "" } else { ", with the 40 B of its GRH," };
                self.fail_receive(
                    dev,
                    status,
                    &format!("an incoming datagram of {} B{with} {why}", payload.len()),
                );
            }
        }
        Ok(())
    }
}
