//! Device contexts.

use std::net::IpAddr;
use std::sync::Arc;

use super::event::EventQueue;
use super::psn::PsnSource;
use super::shared_wr_table::WrTableRegistry;
use crate::raw::{Provider, Verbs, Waitable};
use crate::{DeviceAttr, Error, ErrorKind, GidEntry, GidType, Host, PortAttr, PortState, Result};

/// An open device. Objects can be used together only if they belong to the same context.
#[doc(alias = "ibv_context")]
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    host: Host,
    name: String,
    /// This is dropped before the device, whose descriptor it watches.
    event_queue: EventQueue,
    verbs: Arc<dyn Verbs>,
    events: Arc<dyn Waitable>,
    psns: PsnSource,
    wr_tables: WrTableRegistry,
}

object!(Context: name);

impl Host {
    /// Opens the named device. Each call creates a separate context.
    #[doc(alias = "ibv_open_device")]
    pub fn open(&self, name: &str) -> Result<Context> {
        let verbs = self.provider().open(name)?;
        let (host, name, events) = (self.clone(), name.to_owned(), verbs.async_waitable()?);
        Ok(Context(Arc::new(Inner {
            host,
            name,
            verbs,
            events,
            event_queue: EventQueue::default(),
            psns: PsnSource::default(),
            wr_tables: WrTableRegistry::default(),
        })))
    }

    /// Opens the first device that has an active port. Fails with `NotFound` if there is none.
    pub fn open_default(&self) -> Result<Context> {
        let mut last = Error::new(ErrorKind::NotFound, "the host has no RDMA device");
        for device in self.devices()? {
            match self.open(&device.name).and_then(|it| it.default_gid().map(|_| it)) {
                Ok(context) => return Ok(context),
                Err(error) => last = error,
            }
        }
        Err(last.in_verb("open_device"))
    }

    /// Returns the IP address at which peers reach the [default device](Self::open_default). On
    /// RoCE it is the [default GID](Context::default_gid). On InfiniBand and iWARP it is the
    /// address of the port's network interface.
    pub fn ip(&self) -> Result<IpAddr> {
        let context = self.open_default()?;
        self.provider().ip(context.name(), &context.default_gid()?)
    }
}

impl Context {
    /// Returns the host that the device belongs to.
    #[inline]
    pub fn host(&self) -> &Host {
        &self.0.host
    }

    /// Returns the device's name.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Returns the device's limits and capabilities.
    #[doc(alias = "ibv_query_device", alias = "ibv_query_device_ex")]
    pub fn query_device(&self) -> Result<DeviceAttr> {
        self.raw().query_device()
    }

    /// Returns the attributes of a port. Ports are numbered from 1.
    #[doc(alias = "ibv_query_port")]
    pub fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.raw().query_port(port)
    }

    /// Returns the valid entries of a port's GID table.
    #[doc(alias = "ibv_query_gid", alias = "ibv_query_gid_table")]
    pub fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.raw().query_gid_table(port)
    }

    /// Returns an entry of a port's P_Key table.
    #[doc(alias = "ibv_query_pkey")]
    pub fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.raw().query_pkey(port, index)
    }

    /// Reads the device clock that completion timestamps come from.
    #[doc(alias = "ibv_query_rt_values_ex")]
    pub fn query_clock(&self) -> Result<u64> {
        self.raw().query_clock()
    }

    /// Returns a suitable default GID from the first active port.
    ///
    /// RoCEv2 entries are preferred to other types. Within a type, IPv4 is preferred, and then
    /// addresses that are not link-local. Fails with `NotFound` if no active port has a GID.
    pub fn default_gid(&self) -> Result<GidEntry> {
        let rank = |entry: &GidEntry| {
            let scope = match entry.gid.to_ip() {
                IpAddr::V4(_) => 0,
                IpAddr::V6(ip) => 1 + u8::from(ip.is_unicast_link_local()),
            };
            (entry.gid_type != GidType::ROCE_V2, scope)
        };
        for port in 1..=self.query_device()?.phys_port_cnt {
            if self.query_port(port)?.state == PortState::ACTIVE
                && let Some(entry) = self.query_gids(port)?.into_iter().min_by_key(rank)
            {
                return Ok(entry);
            }
        }
        let why = format!("{} has no active port with a GID", self.name());
        Err(Error::new(ErrorKind::NotFound, why))
    }

    /// Returns the backend's context, for operations that the safe API does not offer.
    ///
    /// # Safety
    ///
    /// You must not destroy, re-register, reset, post to or poll any object that the safe API
    /// created. Requests that you post must complete on CQs that you created yourself.
    pub unsafe fn verbs(&self) -> &Arc<dyn Verbs> {
        &self.0.verbs
    }

    #[inline]
    pub(crate) fn raw(&self) -> &dyn Verbs {
        &*self.0.verbs
    }

    pub(crate) fn shared_raw(&self) -> Arc<dyn Verbs> {
        self.0.verbs.clone()
    }

    pub(crate) fn provider(&self) -> &dyn Provider {
        &**self.0.host.provider()
    }

    pub(super) fn events(&self) -> &dyn Waitable {
        &*self.0.events
    }

    pub(super) fn event_queue(&self) -> &EventQueue {
        &self.0.event_queue
    }

    pub(super) fn psns(&self) -> &PsnSource {
        &self.0.psns
    }

    #[inline]
    pub(super) fn wr_tables(&self) -> &WrTableRegistry {
        &self.0.wr_tables
    }

    /// Fails if `other` is a different context. The handles and keys of its objects could refer to
    /// something else in this one.
    #[inline]
    pub(crate) fn check_same(&self, other: &Self, what: &str, verb: &'static str) -> Result<()> {
        if self == other { Ok(()) } else { Err(self.wrong_context(other, what, verb)) }
    }

    #[cold]
    fn wrong_context(&self, other: &Self, what: &str, verb: &'static str) -> Error {
        let (theirs, ours) = (other.name(), self.name());
        invalid!(
            verb,
            "the {what} belongs to another context, opened on {theirs}, than this one on {ours}; \
             each `open` makes a new context, and CM ids and connections have that of their `pd()`"
        )
    }
}
