//! The messages of the InfiniBand communication manager.
//!
//! "Local" is the sender and "remote" the receiver. A timeout of `n` is 4.096 µs × 2ⁿ.

use super::field::{Field, layouts};

layouts! {
    /// REQ: asks for a connection.
    Req {
        local_id: u32 = (0, 0, 32),
        ece_vendor: u32 = (5, 0, 24),
        service_id: u64 = (8, 0, 64),
        ca_guid: u64 = (16, 0, 64),
        qkey: u32 = (28, 0, 32),
        qp_num: u32 = (32, 0, 24),
        responder_resources: u8 = (35, 0, 8),
        initiator_depth: u8 = (39, 0, 8),
        /// How long the sender waits for an answer.
        remote_response_timeout: u8 = (43, 0, 5),
        /// The transport: 0 for RC, 1 for UC, and 3 for what `extended_transport` says.
        transport: u8 = (43, 5, 2),
        flow_control: bool = (43, 7, 1),
        /// The first PSN that the sender expects.
        starting_psn: u32 = (44, 0, 24),
        /// How long the sender takes to answer.
        local_response_timeout: u8 = (47, 0, 5),
        retry_count: u8 = (47, 5, 3),
        pkey: u16 = (48, 0, 16),
        mtu: u8 = (50, 0, 4),
        rnr_retry_count: u8 = (50, 5, 3),
        max_cm_retries: u8 = (51, 0, 4),
        srq: bool = (51, 4, 1),
        /// The extended transport, which is 1 for XRC.
        extended_transport: u8 = (51, 5, 3),
        local_lid: u16 = (52, 0, 16),
        remote_lid: u16 = (54, 0, 16),
        local_gid: [u8; 16] = (56, 0, 128),
        remote_gid: [u8; 16] = (72, 0, 128),
        flow_label: u32 = (88, 0, 20),
        packet_rate: u8 = (91, 2, 6),
        traffic_class: u8 = (92, 0, 8),
        hop_limit: u8 = (93, 0, 8),
        sl: u8 = (94, 0, 4),
        subnet_local: bool = (94, 4, 1),
        ack_timeout: u8 = (95, 0, 5),
        alternate_path: [u8; 44] = (96, 0, 352),
        private_data: [u8; 92] = (140, 0, 736),
    }

    /// MRA: says that a message has arrived, and that its answer will take a while.
    Mra {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        /// Which message this answers, as one of the `ABOUT_` constants.
        about: u8 = (8, 0, 2),
        service_timeout: u8 = (9, 0, 5),
        private_data: [u8; 222] = (10, 0, 1776),
    }

    /// REJ: refuses a connection, or gives up on one.
    Rej {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        /// Which message this answers, as one of the `ABOUT_` constants.
        about: u8 = (8, 0, 2),
        info_len: u8 = (9, 0, 7),
        reason: u16 = (10, 0, 16),
        info: [u8; 72] = (12, 0, 576),
        private_data: [u8; 148] = (84, 0, 1184),
    }

    /// REP: accepts a connection.
    Rep {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        qkey: u32 = (8, 0, 32),
        qp_num: u32 = (12, 0, 24),
        ece_vendor_high: u8 = (15, 0, 8),
        /// XRC uses this field instead of `qp_num`.
        ee_context: u32 = (16, 0, 24),
        ece_vendor_middle: u8 = (19, 0, 8),
        /// The first PSN that the sender expects.
        starting_psn: u32 = (20, 0, 24),
        ece_vendor_low: u8 = (23, 0, 8),
        responder_resources: u8 = (24, 0, 8),
        initiator_depth: u8 = (25, 0, 8),
        target_ack_delay: u8 = (26, 0, 5),
        failover: u8 = (26, 5, 2),
        flow_control: bool = (26, 7, 1),
        rnr_retry_count: u8 = (27, 0, 3),
        srq: bool = (27, 3, 1),
        ca_guid: u64 = (28, 0, 64),
        private_data: [u8; 196] = (36, 0, 1568),
    }

    /// RTU or DREP: completes a connect, or a disconnect.
    Confirm {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        private_data: [u8; 224] = (8, 0, 1792),
    }

    /// DREQ: ends a connection.
    Dreq {
        local_id: u32 = (0, 0, 32),
        remote_id: u32 = (4, 0, 32),
        remote_qp_num: u32 = (8, 0, 24),
        private_data: [u8; 220] = (12, 0, 1760),
    }

    /// SIDR_REQ: asks which UD QP offers a service.
    SidrReq {
        request_id: u32 = (0, 0, 32),
        pkey: u16 = (4, 0, 16),
        service_id: u64 = (8, 0, 64),
        private_data: [u8; 216] = (16, 0, 1728),
    }

    /// SIDR_REP: names the QP that offers a service, or says why there is none.
    SidrRep {
        request_id: u32 = (0, 0, 32),
        status: u8 = (4, 0, 8),
        info_len: u8 = (5, 0, 8),
        ece_vendor_high: u16 = (6, 0, 16),
        qp_num: u32 = (8, 0, 24),
        ece_vendor_low: u8 = (11, 0, 8),
        service_id: u64 = (12, 0, 64),
        qkey: u32 = (20, 0, 32),
        info: [u8; 72] = (24, 0, 576),
        private_data: [u8; 136] = (96, 0, 1088),
    }
}

/// An MRA or a REJ that answers a REQ.
pub const ABOUT_REQ: u8 = 0;
/// An MRA or a REJ that answers a REP.
pub const ABOUT_REP: u8 = 1;
/// A REJ that answers nothing.
pub const ABOUT_OTHER: u8 = 2;

impl Rep {
    /// Returns the ECE vendor, whose three bytes are in separate fields that used to be reserved.
    pub fn ece_vendor(&self) -> u32 {
        u32::from_be_bytes([0, self.ece_vendor_high, self.ece_vendor_middle, self.ece_vendor_low])
    }

    pub fn set_ece_vendor(&mut self, vendor: u32) {
        [_, self.ece_vendor_high, self.ece_vendor_middle, self.ece_vendor_low] =
            vendor.to_be_bytes();
    }
}

impl SidrRep {
    pub const SUCCESS: u8 = 0;
    /// The status when nobody offers the service.
    pub const UNSUPPORTED: u8 = 1;
    /// The status when the provider of the service has refused.
    pub const REJECTED: u8 = 2;

    pub fn ece_vendor(&self) -> u32 {
        u32::from(self.ece_vendor_high) << 8 | u32::from(self.ece_vendor_low)
    }

    pub fn set_ece_vendor(&mut self, vendor: u32) {
        (self.ece_vendor_high, self.ece_vendor_low) = ((vendor >> 8) as u16, vendor as u8);
    }
}
