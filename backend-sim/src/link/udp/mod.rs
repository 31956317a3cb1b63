//! The `udp` link: RoCEv2 on real sockets, without root.

mod claims;
mod interface;
mod multicast;
mod neighbours;
#[cfg_attr(linux_io, path = "linux/mod.rs")]
#[cfg_attr(not(linux_io), path = "portable.rs")]
mod os;
mod place;
mod plan;
mod receive;
mod route;
mod send;
mod slot;
mod socket;
#[cfg(test)]
mod tests;
mod tunnel;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::RawFd;
use std::sync::Arc;

use softverbs_api::{Error, ErrorKind, Mtu, Result};

pub(crate) use plan::{Plan, Scope};

use self::claims::CmPort;
use self::interface::Interface;
use self::place::Place;
use self::receive::Receiver;
use self::send::Sender;
use self::socket::Socket;
use super::{Attachment, Claim, Intake, Link, Sink};
use crate::engine::{Membership, Outbox, Silence};
use crate::node::{Core, Errands};
use crate::sys::failed;
use crate::time::Time;
use crate::wire::{MAX_PACKET, MAX_PAYLOAD};

/// One of a node's addresses.
#[derive(Clone, Copy, Debug)]
struct Local {
    ip: IpAddr,
    ifindex: u32,
}

impl Local {
    /// `to` as a socket on this address must spell it: IPv6 may need the interface.
    fn scoped(self, to: SocketAddr) -> SocketAddr {
        match to {
            SocketAddr::V6(to) => SocketAddrV6::new(*to.ip(), to.port(), 0, self.ifindex).into(),
            SocketAddr::V4(_) => to,
        }
    }
}

/// What a device takes from the interface behind its address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wire {
    pub ifindex: u32,
    pub mtu: Mtu,
}

pub(crate) struct UdpLink {
    plan: Arc<Plan>,
    locals: Vec<Local>,
    /// The base ports of fresh addresses, bound since they were chosen.
    reserved: Vec<Socket>,
    /// The groups that the engine has joined, by local address. A forked child joins them anew.
    memberships: BTreeSet<(IpAddr, IpAddr)>,
    attached: Option<(Place, Sender, Receiver)>,
}

impl UdpLink {
    pub fn new(plan: Arc<Plan>) -> Self {
        let (locals, reserved, memberships, attached) = Default::default();
        Self { plan, locals, reserved, memberships, attached }
    }

    /// Chooses an address for a device that names none. It is still to be added.
    pub fn choose_address(&mut self) -> Result<IpAddr> {
        let (mut address, socket) = self.plan.next_address()?;
        self.reserved.extend(socket);
        // Devices cannot share an address, so the second of a host on 127.0.0.1 has 127.0.0.2.
        while let IpAddr::V4(taken) = address
            && self.locals.iter().any(|local| local.ip == address)
        {
            address = taken.to_bits().wrapping_add(1).to_be_bytes().into();
        }
        Ok(address)
    }

    /// Gives the node an address of this machine.
    pub fn add_address(&mut self, ip: IpAddr) -> Result<Wire> {
        const IP_AND_UDP: usize = 48;
        let refuse = |why: String| Error::new(ErrorKind::AddrNotAvailable, why);
        let wire = if ip.is_loopback() {
            if !self.plan.covers(ip) {
                return Err(refuse(format!("{ip} is outside the subnet of network {}", self.plan)));
            }
            Wire { ifindex: interface::loopback_index(), mtu: Mtu::B4096 }
        } else {
            let interface = Interface::with_address(ip)
                .map_err(|error| failed(&error, "cannot list the network interfaces"))?
                .ok_or_else(|| refuse(format!("no network interface of this machine has {ip}")))?;
            let room = interface.mtu.saturating_sub(IP_AND_UDP + MAX_PACKET - MAX_PAYLOAD);
            let mtu = Mtu::ALL.into_iter().rfind(|mtu| mtu.bytes() as usize <= room);
            let too_small = || refuse(format!("the MTU at {ip}, {}, is too small", interface.mtu));
            Wire { ifindex: interface.index, mtu: mtu.ok_or_else(too_small)? }
        };
        self.locals.push(Local { ip, ifindex: wire.ifindex });
        Ok(wire)
    }

    fn take_place(&mut self) -> Result<Attachment> {
        let place = Place::take(&self.plan, &self.locals, std::mem::take(&mut self.reserved))?;
        let attachment =
            Attachment { slot: place.slot, budget: place.granted_buffer(), seals: true };
        let sender = Sender::new(&place);
        self.attached = Some((place, sender, Receiver::new()));
        for (local, group) in self.memberships.clone() {
            self.set_membership(Membership { local, group, joined: true })
                .inspect_err(|_| self.detach())?;
        }
        Ok(attachment)
    }

    fn local(&self, ip: IpAddr) -> Option<Local> {
        self.locals.iter().copied().find(|local| local.ip == ip)
    }

    fn place(&self) -> Option<&Place> {
        self.attached.as_ref().map(|(place, ..)| place)
    }
}

impl Link for UdpLink {
    fn attach(&mut self, _: &Arc<Core>) -> Result<Attachment> {
        self.take_place()
    }

    fn detach(&mut self) {
        self.attached = None;
        self.reserved.clear();
    }

    fn after_fork(&mut self) -> bool {
        self.detach();
        true
    }

    fn send(&mut self, _: Time, batch: &mut Outbox, sink: &mut dyn Sink, _: &mut Errands) {
        if let Some((place, sender, _)) = &mut self.attached {
            sender.send(place, batch, sink);
        }
    }

    fn receive(&mut self, _: Time, sink: &mut dyn Sink) -> Intake {
        let Some((place, _, receiver)) = &mut self.attached else { return Intake::Nothing };
        receiver.receive(place, sink)
    }

    fn serve(&mut self, now: Time, signalled: bool, sink: &mut dyn Sink, _: &mut Errands) {
        let Some((place, _, receiver)) = &mut self.attached else { return };
        if signalled {
            place.count_overflows();
            place.neighbours.look();
        }
        if place.neighbours.any_gone() {
            // What a node sent before it ended comes first: a DREQ, say, or the last ACK.
            receiver.drain(place, sink);
            place.neighbours.report_gone(|_| true, sink);
        }
        place.mind_doors(now);
    }

    fn next_deadline(&self) -> Option<Time> {
        self.place()?.next_deadline()
    }

    fn data_fds(&self, each: &mut dyn FnMut(RawFd)) {
        self.place().into_iter().flat_map(Place::sockets).map(Socket::fd).for_each(each);
    }

    fn control_fd(&self) -> Option<RawFd> {
        self.place()?.neighbours.fd()
    }

    fn set_membership(&mut self, Membership { local, group, joined }: Membership) -> Result<()> {
        match joined {
            true => self.memberships.insert((local, group)),
            false => self.memberships.remove(&(local, group)),
        };
        let (Some(local), Some((place, ..))) = (self.local(local), &mut self.attached) else {
            return Ok(());
        };
        if !joined {
            place.groups.leave(local.ip, group);
            return Ok(());
        }
        let outcome = place.groups.join(&self.plan, local, group);
        outcome.map_err(|error| failed(&error, format!("cannot join {group} on {}", local.ip)))
    }

    fn reaches(&self, src: IpAddr, dst: IpAddr) -> bool {
        // Connecting a UDP socket looks the route up, and sends nothing.
        let routed = |local: Local| {
            let socket = UdpSocket::bind(local.scoped((src, 0).into()))?;
            socket.connect(local.scoped(self.plan.port_of(dst, 0)))
        };
        self.plan.allows(src, dst)
            && (src.is_loopback() || self.local(src).is_some_and(|local| routed(local).is_ok()))
    }

    fn why_silent(&mut self, now: Time, peer: IpAddr, qpn: u32) -> Silence {
        let Some((place, ..)) = &mut self.attached else { return Silence::Unexplained };
        place.count_overflows();
        place.neighbours.why_silent(now, peer, slot::slot_of_qp(qpn))
    }

    fn claim_port(&mut self, address: IpAddr, space: u16, port: u16) -> Result<Claim> {
        let service = u32::from(space) << 16 | u32::from(port);
        let claimed = CmPort { base: self.plan.port_of(address, 0), service };
        match claimed.claim(self.place().map_or(0, |place| place.slot)) {
            Ok(names) => Ok(Claim { _names: Some(Box::new(names)) }),
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
                Err(failed(&error, format!("another process or host on {address} has port {port}")))
            }
            Err(error) => Err(failed(&error, format!("cannot claim port {port} of {address}"))),
        }
    }
}
