//! Connection management: the equivalent of librdmacm.
//!
//! There are two kinds of [`CmId`]. An id from [`EventChannel::create_id`] is event-driven: its
//! calls return immediately, and their outcomes arrive as [`Event`]s. An id from
//! [`Host::create_id`](crate::Host::create_id) is synchronous: its calls block until the outcome is
//! known.
//!
//! ```
//! # use softverbs_api::*;
//! # fn demo(host: &Host, server: std::net::SocketAddr) -> Result<()> {
//! let id = host.create_endpoint(&AddrInfo::new(PortSpace::Tcp).dst(server))?;
//! let pd = id.pd()?;
//! let cq = pd.context().create_cq(32)?;
//! let qp = id.create_qp(&pd, &QpInit::new(QpType::Rc, &cq, QpCap::new(16, 16)))?;
//! qp.post_recv(0, pd.alloc_buf(1024)?)?;
//! id.connect(&ConnParam::new())?;
//! # Ok(()) }
//! ```

mod channel;
mod event;
mod id;
mod registry;

pub use channel::EventChannel;
pub use event::Event;
pub use id::CmId;
pub(crate) use id::RESOLVE_TIMEOUT;
pub(crate) use registry::Registry;
