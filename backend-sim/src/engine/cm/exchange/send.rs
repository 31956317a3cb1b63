//! The state transitions that the program causes. If a state forbids one, that state is the error.

use softverbs_api::{ConnParam, Ece, Gid, QpType, RejectReason, UDP_QKEY};

use super::{Exchanges, Path};
use crate::engine::cm::{CmState, config};
use crate::time::Time;
use crate::wire::mad::{
    ABOUT_OTHER, ABOUT_REP, ABOUT_REQ, Confirm, Dreq, Mad, Message, Rej, Rep, Req, SidrRep, SidrReq,
};

/// RoCE has no LIDs, so paths carry the permissive one.
const PERMISSIVE_LID: u16 = 0xffff;
const DEFAULT_PKEY: u16 = 0xffff;
/// The time that this side may take to acknowledge, as most devices state it.
const ACK_DELAY: u8 = 15;
const MAX_RETRY_COUNT: u8 = 7;

/// What a program offers its peer, with the private data as it goes on the wire.
pub(in crate::engine::cm) struct Offer<'a, const N: usize> {
    pub param: &'a ConnParam,
    pub ece: Ece,
    pub private_data: [u8; N],
}

impl Exchanges {
    /// Starts a connection with a REQ.
    pub fn request(
        &mut self,
        now: Time,
        (path, guid, qp_type): (Path, u64, QpType),
        service_id: u64,
        Offer { param, ece, private_data }: Offer<'_, 92>,
    ) -> u32 {
        let (id, timeouts) = (self.open(path, guid, qp_type), self.timeouts);
        let connection = self.at(id);
        connection.local_qp = param.qp_num;
        connection.responder_resources = param.responder_resources;
        connection.initiator_depth = param.initiator_depth;
        connection.retry_count = param.retry_count.min(MAX_RETRY_COUNT);
        connection.response_timeout += 2 * config::duration(path.ack_timeout.saturating_sub(1));
        let mut req = Req {
            local_id: id,
            ece_vendor: ece.vendor_id,
            service_id,
            ca_guid: guid,
            qp_num: param.qp_num,
            initiator_depth: param.initiator_depth,
            remote_response_timeout: timeouts.response,
            local_response_timeout: timeouts.response,
            max_cm_retries: timeouts.retries,
            transport: (qp_type == QpType::Uc).into(),
            flow_control: param.flow_control,
            starting_psn: connection.rq_psn,
            pkey: DEFAULT_PKEY,
            mtu: path.mtu as u8,
            local_lid: PERMISSIVE_LID,
            remote_lid: PERMISSIVE_LID,
            local_gid: Gid::from(path.local).0,
            remote_gid: Gid::from(path.remote).0,
            flow_label: path.flow_label,
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            ack_timeout: path.ack_timeout,
            private_data,
            ..Req::ZERO
        };
        if qp_type == QpType::XrcSend {
            // This end only sends, so it says nothing of how it would receive.
            (req.transport, req.extended_transport) = (3, 1);
        } else {
            req.responder_resources = param.responder_resources;
            req.retry_count = connection.retry_count;
            req.rnr_retry_count = param.rnr_retry_count.min(MAX_RETRY_COUNT);
            req.srq = param.srq;
        }
        let mad = Mad::new(connection.transaction, Message::Req(req));
        self.send_with_retries(now, id, CmState::ReqSent, Mad { ece_options: ece.options, ..mad });
        id
    }

    /// Starts a look-up with a SIDR_REQ.
    pub fn look_up(&mut self, now: Time, path: Path, service_id: u64, data: [u8; 216]) -> u32 {
        let id = self.open(path, 0, QpType::Ud);
        let req = SidrReq { request_id: id, pkey: DEFAULT_PKEY, service_id, private_data: data };
        self.send_with_retries(
            now,
            id,
            CmState::SidrReqSent,
            Mad::new(id.into(), Message::SidrReq(req)),
        );
        id
    }

    /// Accepts a REQ with a REP.
    pub fn reply(&mut self, now: Time, id: u32, offer: Offer<'_, 196>) -> Result<(), CmState> {
        let Offer { param, ece, private_data } = offer;
        self.require(id, &[CmState::ReqReceived, CmState::MraReqSent])?;
        let connection = self.at(id);
        connection.local_qp = param.qp_num;
        connection.responder_resources = param.responder_resources;
        connection.initiator_depth = param.initiator_depth;
        let mut rep = Rep {
            local_id: id,
            remote_id: connection.remote_id,
            starting_psn: connection.rq_psn,
            responder_resources: param.responder_resources,
            target_ack_delay: ACK_DELAY,
            rnr_retry_count: param.rnr_retry_count.min(MAX_RETRY_COUNT),
            ca_guid: connection.local_guid,
            private_data,
            ..Rep::ZERO
        };
        rep.set_ece_vendor(ece.vendor_id);
        if connection.qp_type == QpType::XrcRecv {
            (rep.ee_context, rep.srq) = (param.qp_num, true);
        } else {
            (rep.qp_num, rep.srq) = (param.qp_num, param.srq);
            (rep.initiator_depth, rep.flow_control) = (param.initiator_depth, param.flow_control);
        }
        let mad = Mad::new(connection.transaction, Message::Rep(rep));
        self.send_with_retries(now, id, CmState::RepSent, Mad { ece_options: ece.options, ..mad });
        Ok(())
    }

    /// Answers a SIDR_REQ with a QP, or with the status that says why there is none.
    pub fn answer(
        &mut self,
        now: Time,
        id: u32,
        service_id: u64,
        found: Result<(u32, Ece), u8>,
        private_data: [u8; 136],
    ) -> Result<(), CmState> {
        self.require(id, &[CmState::SidrReqReceived])?;
        let connection = self.at(id);
        let request_id = connection.remote_id;
        let mut rep = SidrRep { request_id, service_id, private_data, ..SidrRep::ZERO };
        let mut ece_options = 0;
        match found {
            Ok((qp_num, ece)) => {
                (rep.qp_num, rep.qkey, ece_options) = (qp_num, UDP_QKEY, ece.options);
                rep.set_ece_vendor(ece.vendor_id);
            }
            Err(status) => rep.status = status,
        }
        let mad = Mad::new(connection.transaction, Message::SidrRep(rep));
        self.transmit(id, Mad { ece_options, ..mad });
        self.enter(now, id, CmState::Idle);
        Ok(())
    }

    /// Accepts a REP with an RTU.
    pub fn confirm(&mut self, now: Time, id: u32) -> Result<(), CmState> {
        self.require(id, &[CmState::RepReceived, CmState::MraRepSent])?;
        self.enter(now, id, CmState::Established);
        self.send_confirm(id, Message::Rtu);
        Ok(())
    }

    /// Establishes a connection whose first packet has arrived before its RTU.
    pub fn assume_confirmed(&mut self, now: Time, id: u32) -> Result<(), CmState> {
        self.require(id, &[CmState::RepSent, CmState::MraRepReceived])?;
        self.enter(now, id, CmState::Established);
        Ok(())
    }

    /// Ends a connection that is not established yet, with a REJ.
    pub fn reject(
        &mut self,
        now: Time,
        id: u32,
        reason: RejectReason,
        private_data: [u8; 148],
    ) -> Result<(), CmState> {
        let connection = self.at(id);
        let (about, next) = match connection.state {
            CmState::ReqReceived | CmState::MraReqSent => (ABOUT_REQ, CmState::Idle),
            CmState::RepReceived | CmState::MraRepSent => (ABOUT_REP, CmState::Idle),
            CmState::ReqSent | CmState::MraReqReceived => (ABOUT_OTHER, CmState::Idle),
            // The peer may have started to send.
            CmState::RepSent | CmState::MraRepReceived => (ABOUT_OTHER, CmState::TimeWait),
            state => return Err(state),
        };
        let remote_id = connection.remote_id;
        let mut rej =
            Rej { local_id: id, remote_id, about, reason: reason.0, private_data, ..Rej::ZERO };
        if reason == RejectReason::TIMEOUT {
            // We may not know the peer's id, so it finds the connection by ours and our GUID.
            rej.info_len = 8;
            rej.info[..8].copy_from_slice(&connection.local_guid.to_be_bytes());
        }
        self.send_once(id, Message::Rej(rej));
        self.enter(now, id, next);
        Ok(())
    }

    /// Refuses a request that no id has taken, and forgets it.
    pub fn refuse_request(&mut self, now: Time, id: u32, service_id: u64, reason: RejectReason) {
        let nobody = reason == RejectReason::INVALID_SERVICE_ID;
        let status = if nobody { SidrRep::UNSUPPORTED } else { SidrRep::REJECTED };
        // The request is a SIDR_REQ or a REQ, so exactly one of these succeeds.
        let _ = self.answer(now, id, service_id, Err(status), [0; _]);
        let _ = self.reject(now, id, reason, [0; _]);
        self.discard(id);
    }

    /// Sends a DREQ, or answers the peer's with a DREP. In other states it does nothing.
    pub fn disconnect(&mut self, now: Time, id: u32) {
        let connection = self.at(id);
        match connection.state {
            CmState::Established => {
                let (remote_id, remote_qp_num) = (connection.remote_id, connection.remote_qp);
                let dreq = Dreq { local_id: id, remote_id, remote_qp_num, ..Dreq::ZERO };
                self.send_with_retries(
                    now,
                    id,
                    CmState::DreqSent,
                    Mad::new(id.into(), Message::Dreq(dreq)),
                );
            }
            CmState::DreqReceived => {
                self.send_confirm(id, Message::Drep);
                self.enter(now, id, CmState::TimeWait);
            }
            _ => {}
        }
    }

    /// Forgets a connection, after one last message that tells the peer.
    pub fn close(&mut self, now: Time, id: u32, service_id: u64) {
        // Where the state allows no such message, the peer needs none.
        let _ = match self.at(id).state {
            CmState::ReqSent | CmState::MraReqReceived => {
                self.reject(now, id, RejectReason::TIMEOUT, [0; _])
            }
            CmState::SidrReqReceived => {
                self.answer(now, id, service_id, Err(SidrRep::REJECTED), [0; _])
            }
            _ => self.reject(now, id, RejectReason::CONSUMER_DEFINED, [0; _]),
        };
        // An XRC receive QP is shared, and outlives the id that connected it.
        let connection = self.at(id);
        if (connection.qp_type, connection.state) != (QpType::XrcRecv, CmState::Established) {
            self.disconnect(now, id);
        }
        self.discard(id);
    }

    pub(super) fn send_confirm(&mut self, id: u32, kind: fn(Confirm) -> Message) {
        let remote_id = self.at(id).remote_id;
        self.send_once(id, kind(Confirm { local_id: id, remote_id, ..Confirm::ZERO }));
    }

    fn require(&mut self, id: u32, allowed: &[CmState]) -> Result<(), CmState> {
        let state = self.at(id).state;
        if allowed.contains(&state) { Ok(()) } else { Err(state) }
    }
}
