//! The two hosts that a case runs on.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use softverbs::Backend;
use softverbs::sim::{Network, Simulation};
use softverbs_api::raw::{Provider, Verbs};
use softverbs_api::{
    AhAttr, DeviceAttr, Error, ErrorKind, GidEntry, GidType, GlobalRoute, LinkLayer, PortAttr,
    PortSpace, PortState, QpType, Result,
};

use crate::case::skip;

/// The longest wait for something that must happen. It suits an emulated CPU on a loaded machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// How long a case watches for something that must not happen.
pub(crate) const QUIET: Duration = Duration::from_millis(40);

/// Two hosts that reach each other: two of one simulated network, or on hardware one host twice.
#[derive(Clone, Debug)]
pub struct Rig {
    pub(crate) a: Host,
    pub(crate) b: Host,
}

impl Rig {
    /// A rig whose cases make requests from `a` and answer them at `b`.
    pub fn new(a: Host, b: Host) -> Self {
        Self { a, b }
    }

    /// Gives `body` two hosts of a new network on one of the emulator's links, or this machine twice.
    ///
    /// A simulation takes its seed from `SOFTVERBS_SEED`.
    ///
    /// # Errors
    ///
    /// Those of making the network, of opening the backend, and of [`Host::new`].
    pub fn with<T>(
        backend: Backend,
        device: Option<&str>,
        ipv6: bool,
        body: impl FnOnce(&Self) -> T,
    ) -> Result<T> {
        let host = |host: softverbs::Host| Host::new(host.provider().clone(), device);
        let on = |network: &Network| Ok(Self::new(host(network.host()?)?, host(network.host()?)?));
        let builder = Network::builder().ipv6(ipv6);
        let simulation;
        let rig: Result<Self> = match backend {
            Backend::Udp => on(&builder.udp()?),
            Backend::Memory => on(&builder.memory()),
            Backend::Virtual => {
                let seed = Simulation::from_env()?.seed();
                simulation = builder.simulation(seed);
                on(&simulation)
            }
            _ => host(backend.open()?).map(|host| Self::new(host.clone(), host)),
        };
        Ok(body(&rig?))
    }

    /// The host that cases make their requests from.
    pub fn requester(&self) -> &Host {
        &self.a
    }
}

/// One port of one device, and the address that cases use on it.
#[derive(Clone, Debug)]
pub struct Host {
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) device: String,
    pub(crate) attr: DeviceAttr,
    pub(crate) port: u8,
    pub(crate) port_attr: PortAttr,
    pub(crate) gid: GidEntry,
    /// How long [`until`](Self::until) waits.
    pub(crate) patience: Duration,
}

impl Host {
    /// Picks the first active port of `device`, or of any device, and its best GID.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such device, or no port is active and has a GID.
    pub fn new(provider: Arc<dyn Provider>, device: Option<&str>) -> Result<Self> {
        let names = match device {
            Some(name) => vec![name.to_owned()],
            None => provider.devices()?.into_iter().map(|info| info.name).collect(),
        };
        for device in &names {
            let verbs = provider.open(device)?;
            let attr = verbs.query_device()?;
            for port in 1..=attr.phys_port_cnt {
                let port_attr = verbs.query_port(port)?;
                let best = verbs.query_gid_table(port)?.into_iter().min_by_key(rank);
                if let (PortState::ACTIVE, Some(gid)) = (port_attr.state, best) {
                    let device = device.clone();
                    return Ok(Self {
                        provider,
                        device,
                        attr,
                        port,
                        port_attr,
                        gid,
                        patience: PATIENCE,
                    });
                }
            }
        }
        let why = match names.is_empty() {
            true => "there is no RDMA device".to_owned(),
            false => format!("no port of {} is active and has a GID", names.join(", ")),
        };
        Err(Error::new(ErrorKind::NotFound, why))
    }

    /// A new context on its device.
    #[track_caller]
    pub(crate) fn open(&self) -> Arc<dyn Verbs> {
        self.provider.open(&self.device).expect("open_device")
    }

    pub(crate) fn is_roce(&self) -> bool {
        self.port_attr.link_layer == LinkLayer::ETHERNET
    }

    /// The address of `peer`, seen from here. It has a GRH on InfiniBand too.
    pub(crate) fn path_to(&self, peer: &Self) -> AhAttr {
        let route = GlobalRoute::new(peer.gid.gid, self.gid.index as u8);
        AhAttr::new(self.port).grh(route).dlid(peer.port_attr.lid)
    }

    /// Its IP address: its GID's on RoCE, an IPoIB interface's on InfiniBand. With none, skips.
    pub(crate) fn ip(&self) -> IpAddr {
        let own = Some(self.gid.gid.to_ip()).filter(|ip| self.is_roce() && !is_link_local(*ip));
        own.or_else(|| self.interface_ip()).unwrap_or_else(|| skip("the port has no IP address"))
    }

    fn interface_ip(&self) -> Option<IpAddr> {
        let cm = self.provider.cm().ok()?;
        let channel = cm.create_channel().ok()?;
        let is_ours = |ip: &IpAddr| {
            let Ok(id) = cm.create_id(channel, PortSpace::Tcp, QpType::Rc) else { return false };
            let info = cm.bind_addr(id, SocketAddr::new(*ip, 0)).and_then(|()| cm.query_id(id));
            cm.destroy_id(id).expect("destroy_id");
            info.is_ok_and(|at| at.device.as_ref() == Some(&self.device) && at.port == self.port)
        };
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let found = interfaces.iter().map(if_addrs::Interface::ip).find(is_ours);
        cm.destroy_channel(channel).expect("destroy_event_channel");
        found
    }

    /// The same port under a routable IPv6 GID. With none, skips.
    pub(crate) fn ipv6(&self) -> Self {
        let table = self.open().query_gid_table(self.port).expect("query_gid_table");
        let fits = |entry: &GidEntry| {
            let ip = entry.gid.to_ip();
            entry.gid_type == GidType::ROCE_V2 && ip.is_ipv6() && !is_link_local(ip)
        };
        let gid = table.into_iter().find(fits);
        Self {
            gid: gid.unwrap_or_else(|| skip("the port has no routable IPv6 GID")),
            ..self.clone()
        }
    }

    pub(crate) fn sleep(&self, time: Duration) {
        self.provider.wait(&[], Some(time)).expect("wait");
    }

    /// Asks `probe` again and again, sleeping in between, until it answers or `limit` has passed.
    pub(crate) fn within<T>(
        &self,
        limit: Duration,
        mut probe: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let deadline = self.provider.now() + limit;
        let mut pause = Duration::from_micros(20);
        loop {
            // The clock is read first, so that a thread which was held up still looks once more.
            let late = self.provider.now() >= deadline;
            match probe() {
                None if !late => self.sleep(pause),
                answer => return answer,
            }
            pause = (pause * 2).min(Duration::from_millis(4));
        }
    }

    /// Waits for `probe` to answer, and fails the case if it never does.
    #[track_caller]
    pub(crate) fn until<T>(&self, what: &str, probe: impl FnMut() -> Option<T>) -> T {
        match self.within(self.patience, probe) {
            Some(answer) => answer,
            None => panic!("{what} never came"),
        }
    }
}

impl std::fmt::Display for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} port {}, GID {} ({})", self.device, self.port, self.gid.index, self.gid.gid)
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(v6) if Ipv6Addr::is_unicast_link_local(&v6))
}

/// Lower is better: RoCEv2 before v1, and IPv4 before routable IPv6 before link-local.
fn rank(entry: &GidEntry) -> impl Ord + use<> {
    let ip = entry.gid.to_ip();
    (entry.gid_type == GidType::ROCE_V1, ip.is_ipv6(), is_link_local(ip), entry.index)
}
