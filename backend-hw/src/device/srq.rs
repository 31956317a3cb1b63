//! Shared receive queues.

use softverbs_abi::c::*;
use softverbs_api::raw::*;
use softverbs_api::*;

use super::Device;
use super::object::{Srq, as_context};
use super::qp::WQE_BYTES;
use crate::driver::Kind;
use crate::failure::{Verb, explain_memlock};
use crate::ffi::Ptr;

const CREATE: Verb = Verb("create_srq", "the size must be within max_srq_wr and max_srq_sge");

impl Device {
    pub(super) fn new_srq(&self, desc: &SrqDesc) -> Result<SrqInfo> {
        let pd = self.get(CREATE, desc.pd)?;
        let attr = ibv_srq_attr { srq_limit: 0, ..(&desc.attr).into() };
        let made = self.add(|handle| {
            let mut c = ibv_srq_init_attr { srq_context: as_context(handle), attr };
            let (srq, srq_num) = match desc.xrc {
                None => {
                    // SAFETY: the PD is held.
                    (
                        CREATE.create(|| unsafe { (self.lib.ibv_create_srq)(pd.raw.0, &mut c) })?,
                        None,
                    )
                }
                // SAFETY: the PD is held.
                Some(xrc) => unsafe { self.new_xrc_srq(pd.raw.0, xrc, &mut c) }?,
            };
            let srq = Srq { raw: Ptr(srq), max_wr: c.attr.max_wr };
            Ok((srq, SrqInfo::new(handle, (&c.attr).into(), srq_num)))
        });
        made.map_err(explain_memlock(u64::from(attr.max_wr) * WQE_BYTES))
    }

    /// Creates an XRC SRQ and returns it with its number. Stores its size in `basic`.
    ///
    /// # Safety
    ///
    /// The PD is held.
    unsafe fn new_xrc_srq(
        &self,
        pd: *mut ibv_pd,
        (xrcd, cq): (XrcdHandle, CqHandle),
        basic: &mut ibv_srq_init_attr,
    ) -> Result<(*mut ibv_srq, Option<u32>)> {
        let (xrcd, cq) = (self.get(CREATE, xrcd)?, self.get(CREATE, cq)?);
        let mut c = ibv_srq_init_attr_ex {
            srq_context: basic.srq_context,
            attr: basic.attr,
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE
                | IBV_SRQ_INIT_ATTR_PD
                | IBV_SRQ_INIT_ATTR_XRCD
                | IBV_SRQ_INIT_ATTR_CQ,
            srq_type: IBV_SRQT_XRC,
            pd,
            xrcd: xrcd.0,
            cq: cq.raw.0,
            tm_cap: ibv_tm_cap::default(),
        };
        let (context, mut number) = (self.context.0, 0);
        // SAFETY: the PD, the domain and the CQ are held.
        unsafe {
            let verbs = extended!(context, create_srq_ex).zip(extended!(context, get_srq_num));
            let (create, get_number) = CREATE.provided(verbs)?;
            let srq = CREATE.create(|| create(context, &mut c))?;
            CREATE
                .status(get_number(srq, &mut number))
                .inspect_err(|_| _ = (self.lib.ibv_destroy_srq)(srq))?;
            basic.attr = c.attr;
            Ok((srq, Some(number)))
        }
    }

    pub(super) fn change_srq(
        &self,
        srq: SrqHandle,
        max_wr: Option<u32>,
        limit: Option<u32>,
    ) -> Result<()> {
        const VERB: Verb = Verb(
            "modify_srq",
            "the limit must not pass the size, and resizing needs SRQ_RESIZE and a size within max_srq_wr",
        );
        let srq = self.get_mut(VERB, srq)?;
        let mask = max_wr.map_or(0, |_| IBV_SRQ_MAX_WR) | limit.map_or(0, |_| IBV_SRQ_LIMIT);
        let mut c =
            ibv_srq_attr { max_wr: max_wr.unwrap_or(0), max_sge: 0, srq_limit: limit.unwrap_or(0) };
        // SAFETY: the SRQ is held.
        VERB.status(unsafe { (self.lib.ibv_modify_srq)(srq.raw.0, &mut c, mask) })
    }

    pub(super) fn srq_attr(&self, srq: SrqHandle) -> Result<SrqAttr> {
        const VERB: Verb = Verb::plain("query_srq");
        let srq = self.get(VERB, srq)?;
        let mut c = ibv_srq_attr::default();
        // SAFETY: the SRQ is held.
        VERB.status(unsafe { (self.lib.ibv_query_srq)(srq.raw.0, &mut c) })?;
        // The kernel also counts the spare entries of `mlx5_alloc_srq_buf`, which take no request.
        if self.driver.kind == Kind::Mlx5 {
            c.max_wr = srq.max_wr;
        }
        Ok((&c).into())
    }
}
