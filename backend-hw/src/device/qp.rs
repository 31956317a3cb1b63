//! Queue pairs, and what steers traffic to and from them: addresses, groups and flow rules.

use std::ffi::c_int;
use std::ptr::null_mut;

use softverbs_abi::c::*;
use softverbs_abi::convert::{flow_to_c, qp_attr_from_c, qp_attr_to_c};
use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use super::object::{Qp, as_context};
use crate::driver::Ptr;
use crate::failure::{Verb, blame_memlock};

/// The usual size of a queue entry, to tell whether a queue is what passed the memlock limit.
pub(super) const WQE_BYTES: u64 = 256;

const CREATE: Verb = Verb(
    "create_qp",
    "a queue depth, entry count or inline size passes the device's limit, or the transport cannot \
     have those parts",
);

/// The first object that a QP of its type needs and `desc` lacks. Drivers do not check for null.
fn missing_part(desc: &QpDesc) -> Option<&'static str> {
    match desc.qp_type {
        QpType::XrcRecv => desc.xrcd.is_none().then_some("an XRC domain"),
        _ if desc.pd.is_none() => Some("a PD"),
        _ if desc.send_cq.is_none() => Some("a send CQ"),
        QpType::XrcSend => None,
        _ => desc.recv_cq.is_none().then_some("a receive CQ"),
    }
}

impl Device {
    pub(super) fn new_qp(&self, desc: &QpDesc) -> Result<QpInfo> {
        let QpDesc { qp_type, send_ops, .. } = *desc;
        if let Some(part) = missing_part(desc) {
            return Err(CREATE.invalid(format!("a QP of type {qp_type} needs {part}")));
        }
        let (pd, xrcd) = (self.get_some(CREATE, desc.pd)?, self.get_some(CREATE, desc.xrcd)?);
        let send_cq = self.get_some(CREATE, desc.send_cq)?;
        let (recv_cq, srq) =
            (self.get_some(CREATE, desc.recv_cq)?, self.get_some(CREATE, desc.srq)?);
        let mut c = ibv_qp_init_attr_ex {
            send_cq: send_cq.as_ref().map_or(null_mut(), |cq| cq.raw.0),
            recv_cq: recv_cq.as_ref().map_or(null_mut(), |cq| cq.raw.0),
            srq: srq.as_ref().map_or(null_mut(), |srq| srq.0),
            cap: (&desc.cap).into(),
            qp_type: qp_type as u32,
            sq_sig_all: desc.sq_sig_all.into(),
            comp_mask: match qp_type {
                QpType::XrcRecv => IBV_QP_INIT_ATTR_XRCD,
                _ => IBV_QP_INIT_ATTR_PD,
            } | send_ops.map_or(0, |_| IBV_QP_INIT_ATTR_SEND_OPS_FLAGS),
            pd: pd.as_ref().map_or(null_mut(), |pd| pd.raw.0),
            xrcd: xrcd.as_ref().map_or(null_mut(), |xrcd| xrcd.0),
            send_ops_flags: send_ops.unwrap_or_default().bits(),
            ..Default::default()
        };
        let context = self.context.0;
        let entries = u64::from(desc.cap.max_send_wr) + u64::from(desc.cap.max_recv_wr);
        // SAFETY: every object named is held, and the plain attributes are a prefix of the extended
        // ones. The QP is used only if it was made.
        self.add(|handle| unsafe {
            c.qp_context = as_context(handle);
            let raw = if c.comp_mask == IBV_QP_INIT_ATTR_PD {
                (self.lib.ibv_create_qp)(c.pd, (&raw mut c).cast())
            } else {
                CREATE.provided(extended!(context, create_qp_ex))?(context, &mut c)
            };
            let raw = CREATE.made(raw).map_err(blame_memlock(entries * WQE_BYTES))?;
            let extended = send_ops.map(|ops| (Ptr((self.lib.ibv_qp_to_qp_ex)(raw)), ops));
            if extended.as_ref().is_some_and(|(builder, _)| builder.0.is_null()) {
                (self.lib.ibv_destroy_qp)(raw);
                return Err(CREATE.error(libc::EOPNOTSUPP));
            }
            let xrc = matches!(qp_type, QpType::XrcSend | QpType::XrcRecv);
            let qp = Qp { raw: Ptr(raw), qp_type, has_recv_queue: srq.is_none() && !xrc, extended };
            Ok((qp, QpInfo::new(handle, (*raw).qp_num, (&c.cap).into())))
        })
    }

    pub(super) fn share_qp(&self, xrcd: XrcdHandle, qp_num: u32) -> Result<QpInfo> {
        const VERB: Verb = Verb("open_qp", "the domain has no XRC receive QP of that number");
        let xrcd = self.get(VERB, xrcd)?;
        let (context, qp_type) = (self.context.0, QpType::XrcRecv);
        self.add(|handle| {
            let mut c = ibv_qp_open_attr {
                comp_mask: IBV_QP_OPEN_ATTR_NUM
                    | IBV_QP_OPEN_ATTR_XRCD
                    | IBV_QP_OPEN_ATTR_CONTEXT
                    | IBV_QP_OPEN_ATTR_TYPE,
                qp_num,
                xrcd: xrcd.0,
                qp_context: as_context(handle),
                qp_type: qp_type as u32,
            };
            // SAFETY: the domain is held.
            let raw = unsafe { VERB.provided(extended!(context, open_qp))?(context, &mut c) };
            let qp =
                Qp { raw: Ptr(VERB.made(raw)?), qp_type, has_recv_queue: false, extended: None };
            Ok((qp, QpInfo::new(handle, qp_num, (&ibv_qp_cap::default()).into())))
        })
    }

    pub(super) fn change_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        const VERB: Verb = Verb(
            "modify_qp",
            "the device refused the transition or a value; on RoCE the address needs a global route \
             from a filled GID index",
        );
        // A move to RESET empties the queues, which drivers do without their posting locks.
        let qp = self.get_mut(VERB, qp)?;
        let (mut c, mask) = qp_attr_to_c(attr);
        // SAFETY: the QP is held.
        VERB.status(unsafe { (self.lib.ibv_modify_qp)(qp.raw.0, &mut c, mask) })
    }

    pub(super) fn qp_attr(&self, qp: QpHandle) -> Result<QpAttr> {
        const VERB: Verb = Verb::plain("query_qp");
        // The library stores the state in the QP.
        let qp = self.get_mut(VERB, qp)?;
        let (mut c, mut init) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        // The library refuses to be asked for the rate limit.
        let mut mask = QpAttrMask::all() - QpAttrMask::RATE_LIMIT;
        // SAFETY: the QP is held.
        VERB.status(unsafe { (self.lib.ibv_query_qp)(qp.raw.0, &mut c, mask.bits(), &mut init) })?;
        mask.set(QpAttrMask::PATH_MTU, Mtu::from_code(c.path_mtu).is_some());
        c.cap = init.cap;
        qp_attr_from_c(&c, mask.bits()).map_err(VERB.blame())
    }

    /// Queries a QP's ECE options, or offers it some and gives those that it takes.
    pub(super) fn ece(&self, qp: QpHandle, offer: Option<Ece>) -> Result<Ece> {
        let (verb, call) = match offer {
            None => (Verb::plain("query_ece"), self.lib.ibv_query_ece),
            Some(_) => (Verb("set_ece", "the options are another vendor's"), self.lib.ibv_set_ece),
        };
        let qp = self.get_mut(verb, qp)?;
        let mut c = ibv_ece::from(&offer.unwrap_or_default());
        // SAFETY: the QP is held.
        verb.status(unsafe { call(qp.raw.0, &mut c) })?;
        Ok((&c).into())
    }

    /// Attaches a QP to a multicast group, or detaches it.
    pub(super) fn set_membership(
        &self,
        qp: QpHandle,
        gid: Gid,
        lid: u16,
        member: bool,
    ) -> Result<()> {
        let (verb, call): (_, unsafe extern "C" fn(_, _, _) -> c_int) = if member {
            (
                Verb("attach_mcast", "it needs a UD QP and a multicast GID"),
                self.lib.ibv_attach_mcast,
            )
        } else {
            (
                Verb("detach_mcast", "the QP is not attached to that group"),
                self.lib.ibv_detach_mcast,
            )
        };
        let (qp, gid) = (self.get(verb, qp)?, ibv_gid::from(&gid));
        // SAFETY: the QP is held.
        verb.status(unsafe { call(qp.raw.0, &raw const gid, lid) })
    }

    pub(super) fn new_ah(&self, pd: PdHandle, attr: &AhAttr) -> Result<AhHandle> {
        const VERB: Verb = Verb(
            "create_ah",
            "the port must exist, and on RoCE the address needs a global route from a filled GID index",
        );
        let pd = self.get(VERB, pd)?;
        // Some drivers index an array of their own with the port.
        if !(1..=self.ports).contains(&attr.port) {
            return Err(VERB.invalid(format!("the device has no port {}", attr.port)));
        }
        self.add(|handle| {
            // SAFETY: the PD is held.
            let ah = unsafe { (self.lib.ibv_create_ah)(pd.raw.0, &mut attr.into()) };
            Ok((Ptr(VERB.made(ah)?), handle))
        })
    }

    pub(super) fn new_flow(&self, qp: QpHandle, attr: &FlowAttr) -> Result<FlowHandle> {
        const VERB: Verb = Verb("create_flow", "the device cannot steer by that rule to that QP");
        let qp = self.get(VERB, qp)?;
        let mut rule = flow_to_c(attr).map_err(VERB.blame())?;
        // SAFETY: the QP is held, and the rule is whole.
        self.add(|handle| unsafe {
            let create = VERB.provided(extended!(self.context.0, ibv_create_flow))?;
            Ok((Ptr(VERB.made(create(qp.raw.0, rule.as_mut_ptr()))?), handle))
        })
    }
}
