//! A node's place on a UDP network: its slot, and the sockets that it holds.
//!
//! The base port of an address is its *door*, the only port that outside peers know. Slot 0 has it
//! to begin with. The other nodes watch its holder, and one of them takes it over.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use softverbs_api::{Error, ErrorKind, Result};

use super::Local;
use super::multicast::Groups;
use super::neighbours::Neighbours;
use super::os::{self, Lifelines};
use super::plan::Plan;
use super::slot::SLOTS;
use super::socket::Socket;
use crate::sys::failed;
use crate::time::Time;

/// The pause before trying again for a door that is neither free nor held by a node. It doubles.
const FIRST_RETRY: Duration = Duration::from_millis(2);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub(super) struct Place {
    pub plan: Arc<Plan>,
    pub slot: u8,
    pub locals: Vec<Local>,
    /// The slot's socket on each of `locals`, in order, and then the doors taken over.
    pub unicast: Vec<Socket>,
    pub groups: Groups,
    /// After the sockets, so that those are free by the time that watchers hear of our end.
    pub neighbours: Neighbours,
    /// When to try for the doors, and the pause after that.
    retry: Option<(Time, Duration)>,
}

impl Place {
    /// Takes the lowest slot that is free on all of `locals`. `reserved` has some doors already.
    pub fn take(plan: &Arc<Plan>, locals: &[Local], mut reserved: Vec<Socket>) -> Result<Self> {
        for slot in 0..SLOTS as u8 {
            let mut lifelines = Lifelines::new()
                .map_err(|error| failed(&error, "cannot make an epoll descriptor"))?;
            let mut unicast = Vec::new();
            for &local in locals {
                let held = reserved.iter().position(|socket| socket.ip() == local.ip);
                match occupy(plan, local, slot, held.map(|at| reserved.remove(at)), &mut lifelines)
                {
                    Ok(socket) => unicast.push(socket),
                    Err(error) if error.kind() == io::ErrorKind::AddrInUse => break,
                    Err(error) => {
                        let port = plan.port_of(local.ip, slot);
                        return Err(failed(&error, format!("cannot bind UDP port {port}")));
                    }
                }
            }
            if unicast.len() == locals.len() {
                let addresses = locals.iter().map(|local| local.ip).collect();
                return Ok(Self {
                    plan: plan.clone(),
                    slot,
                    locals: locals.to_vec(),
                    unicast,
                    groups: Groups::default(),
                    neighbours: Neighbours::new(plan.clone(), addresses, slot, lifelines),
                    retry: (slot != 0).then_some((Time::ZERO, FIRST_RETRY)),
                });
            }
            reserved.clear();
        }
        let addresses: Vec<_> = locals.iter().map(|local| local.ip).collect();
        let why = format!(
            "all {SLOTS} slots from UDP port {} of {addresses:?} are taken",
            plan.base_port
        );
        Err(Error::new(ErrorKind::AddrInUse, why))
    }

    /// Every socket that packets arrive on.
    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.unicast.iter().chain(self.groups.0.iter().map(|subscription| &subscription.socket))
    }

    /// Brings up to date the count of datagrams that its sockets had no room for.
    pub fn count_overflows(&mut self) {
        let counts = self.unicast.iter().map(|socket| socket.overflows);
        self.neighbours.overflows = counts.fold(0, u32::wrapping_add);
    }

    /// The receive buffer that the system granted. A peer on this machine is likely to have the same.
    pub fn granted_buffer(&self) -> u32 {
        let sizes = self.unicast.iter().filter_map(|socket| socket.inner.recv_buffer_size().ok());
        sizes.min().and_then(|size| size.try_into().ok()).unwrap_or(64 << 10)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        if self.neighbours.door_freed || self.neighbours.any_gone() {
            return Some(Time::ZERO);
        }
        self.retry.map(|(at, _)| at)
    }

    /// Sees to it that each door is either ours or watched.
    pub fn mind_doors(&mut self, now: Time) {
        if std::mem::take(&mut self.neighbours.door_freed) {
            self.retry = Some((now, FIRST_RETRY));
        }
        let Some((_, pause)) = self.retry.take_if(|(at, _)| *at <= now) else { return };
        for &local in &self.locals {
            let door = self.plan.port_of(local.ip, 0);
            let is_door =
                |socket: &Socket| (socket.ip(), socket.local.port()) == (local.ip, door.port());
            let lifelines = &mut self.neighbours.lifelines;
            if self.unicast.iter().any(is_door) || lifelines.watch(door).is_ok() {
                continue;
            }
            match occupy(&self.plan, local, 0, None, lifelines) {
                Ok(socket) => self.unicast.push(socket),
                // Its holder is halfway in or out, or is some other program.
                Err(_) => {
                    let longest =
                        if os::NAMES_SPAN_PROCESSES { LONGEST_RETRY } else { LONGEST_RETRY / 60 };
                    self.retry = Some((now + pause, (pause * 2).min(longest)));
                }
            }
        }
    }
}

/// Binds the port of `slot`, unless `held` is that already, and offers its lifeline.
fn occupy(
    plan: &Plan,
    local: Local,
    slot: u8,
    held: Option<Socket>,
    lifelines: &mut Lifelines,
) -> io::Result<Socket> {
    let port = plan.port_of(local.ip, slot);
    let socket = held.map_or_else(|| Socket::bind(local.scoped(port), plan.socket_buffer), Ok)?;
    match local.ip {
        ip if ip.is_loopback() => {}
        IpAddr::V4(ip) => socket.inner.set_multicast_if_v4(&ip)?,
        IpAddr::V6(_) => socket.inner.set_multicast_if_v6(local.ifindex)?,
    }
    lifelines.offer(port)?;
    Ok(socket)
}
