//! Injecting faults into a network, and recording its packets.

use std::fs::File;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use softverbs_api::{Error, ErrorKind, Host, Result};

use super::{Fabric, HostConfig, Network};
use crate::engine::{Device, RnrEvents};
use crate::fault::Fault;
use crate::node::Node;
use crate::sync::lock;
use crate::time::Time;

/// A host that the network has made.
pub(super) struct Member {
    pub node: Weak<Node>,
    /// The configuration to restart the host with. It names every address.
    pub config: HostConfig,
    pub crashed: bool,
}

impl Network {
    /// Injects a fault, which applies from now on. This works on every link.
    ///
    /// ```
    /// use softverbs_sim::{Conditions, Direction, Fault, Network};
    ///
    /// let network = Network::memory();
    /// let (a, b) = (network.host()?, network.host()?);
    /// network.inject(Fault::Conditions(Direction::All, Conditions::new().loss(0.01)))?;
    /// network.inject(Fault::Partition(Direction::OneWay(a.ip()?, b.ip()?)))?;
    /// network.inject(Fault::Heal)?;
    /// # Ok::<(), softverbs_api::Error>(())
    /// ```
    ///
    /// Faults act on packets as they leave the hosts that this `Network` made. The packets of
    /// another process are subject to the faults that are injected there.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if a value is out of range. Fails with `NotFound` if the fault is
    /// for a host or a device, and no live host has its address.
    pub fn inject(&self, fault: Fault) -> Result<()> {
        self.apply(&fault).map_err(|error| error.in_verb("inject"))
    }

    /// Hands a packet to the host at its destination, as if it had arrived with a good ICRC.
    #[doc(hidden)]
    pub fn forge(&self, envelope: &crate::wire::Envelope, packet: &[u8]) -> Result<()> {
        self.nodes(Some(envelope.dst))?.iter().try_for_each(|node| {
            node.call("forge", |engine| {
                engine.handle_packet(envelope, packet);
                Ok(())
            })
        })
    }

    /// Gives the simulated host at `address` no CPU for this long, except in its program's calls.
    #[doc(hidden)]
    pub fn stall(&self, address: IpAddr, time: Duration) -> Result<()> {
        self.nodes(Some(address)).map(|nodes| nodes.iter().for_each(|node| node.stall(time)))
    }

    fn apply(&self, fault: &Fault) -> Result<()> {
        self.enter()?;
        tracing::debug!(?fault, "injecting");
        if let Fabric::Virtual(_, simulator) = &self.0.fabric {
            simulator.note_rnr_events(RnrEvents { paused: false, answer_may_change: true });
        }
        let injector = &self.0.controls.injector;
        self.0.controls.logs.journal.thaw();
        self.0.controls.logs.journal.fault(self.now(), fault);
        match *fault {
            Fault::Conditions(direction, conditions) => {
                injector.set_conditions(direction, conditions)
            }
            Fault::Partition(direction) => injector.partition(direction),
            Fault::Reconnect(direction) => {
                injector.reconnect(direction);
                Ok(())
            }
            Fault::Rule(rule) => injector.add_rule(rule),
            Fault::PortDown(at) => self.on_devices(Some(at), |device| device.set_port(false)),
            Fault::PortUp(at) => self.on_devices(Some(at), |device| device.set_port(true)),
            Fault::DeviceFatal(at) => self.on_devices(Some(at), Device::fail),
            Fault::LateCompletions(at, delay) => {
                self.on_devices(Some(at), |device| device.set_completion_delay(delay))
            }
            Fault::FailCall { host, .. } => {
                self.nodes(Some(host))?.iter().try_for_each(|node| node.call_faults().add(fault))
            }
            Fault::Crash(at) => {
                let nodes = self.nodes(Some(at))?;
                lock(&self.0.members)
                    .iter_mut()
                    .for_each(|it| it.crashed |= it.is_live() && it.config.has(at));
                nodes.iter().for_each(|node| node.crash());
                Ok(())
            }
            Fault::Heal => {
                injector.heal();
                self.nodes(None)?.iter().for_each(|node| node.call_faults().clear());
                self.on_devices(None, |device| {
                    device.set_port(true);
                    device.set_completion_delay(Duration::ZERO);
                })
            }
        }
    }

    /// Returns the live hosts that have `address`, and fails if there is none. `None` selects all.
    fn nodes(&self, address: Option<IpAddr>) -> Result<Vec<Arc<Node>>> {
        let wanted = |it: &&Member| !it.crashed && address.is_none_or(|at| it.config.has(at));
        let nodes: Vec<_> = lock(&self.0.members)
            .iter()
            .filter(wanted)
            .filter_map(|it| it.node.upgrade())
            .collect();
        match address {
            Some(address) if nodes.is_empty() => {
                Err(Error::new(ErrorKind::NotFound, format!("no live host has {address}")))
            }
            _ => Ok(nodes),
        }
    }

    fn on_devices(&self, address: Option<IpAddr>, change: impl Fn(&mut Device)) -> Result<()> {
        self.nodes(address)?.iter().try_for_each(|node| {
            node.call("inject", |engine| {
                let named =
                    |it: &&mut Device| address.is_none_or(|at| it.config().addresses.contains(&at));
                engine.devices.iter_mut().filter(named).for_each(&change);
                Ok(())
            })
        })
    }

    /// Returns the injected rules and failing calls that have not taken effect yet.
    ///
    /// A test that expects all its faults to happen can assert that this is empty. That also
    /// catches a misspelt verb.
    pub fn unfired_faults(&self) -> Vec<Fault> {
        let rules = self.0.controls.injector.unfired_rules().into_iter().map(Fault::Rule);
        let nodes = self.nodes(None).unwrap_or_default();
        rules.chain(nodes.iter().flat_map(|node| node.call_faults().unfired())).collect()
    }

    /// Replaces the host at `address` that has [crashed](Fault::Crash). The new host has the same
    /// devices and addresses, and none of the old one's objects.
    pub fn restart(&self, address: IpAddr) -> Result<Host> {
        let is_it = |it: &Member| it.crashed && it.config.has(address);
        let config = lock(&self.0.members).iter().find(|it| is_it(it)).map(|it| it.config.clone());
        let none = || Error::new(ErrorKind::NotFound, format!("no host at {address} has crashed"));
        let made = config.ok_or_else(none).and_then(|config| self.make_host(config));
        let host = made.map_err(|error| error.in_verb("restart"))?;
        let mut members = lock(&self.0.members);
        members.iter().position(is_it).map(|old| members.remove(old));
        Ok(host)
    }

    /// Writes each packet from now on to `file`, in pcap format that Wireshark decodes as RoCEv2.
    ///
    /// The capture shows the traffic after faults: lost packets are missing, and damaged ones have
    /// a wrong ICRC. A file that is not empty must have its pcap header, and be open for appending.
    pub fn capture(&self, file: File) -> Result<()> {
        let date = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let epoch = match self.0.fabric {
            Fabric::Virtual(..) => Duration::ZERO,
            _ => date.saturating_sub(self.0.clock.now() - Time::ZERO),
        };
        self.0.controls.capture.start(file, epoch).map_err(|error| error.in_verb("capture"))
    }

    /// Ends the capture, and fails if any packet could not be written.
    pub fn stop_capture(&self) -> Result<()> {
        self.0.controls.capture.stop().map_err(|error| error.in_verb("stop_capture"))
    }

    /// Starts recording for [`ladder`](Self::ladder). A simulation always records.
    pub fn record_ladder(&self) {
        self.0.controls.logs.journal.start();
    }

    /// Sets how many entries the [ladder](Self::ladder) keeps. The default is 64, and a length
    /// over 1,048,576 counts as that.
    pub fn set_ladder_length(&self, entries: usize) {
        self.0.controls.logs.journal.set_length(entries);
    }

    /// Draws the latest packets, state changes and faults as a diagram for people to read.
    pub fn ladder(&self) -> String {
        self.0.controls.logs.journal.ladder()
    }

    pub(super) fn add_member(&self, node: &Arc<Node>, config: HostConfig) {
        let mut members = lock(&self.0.members);
        if members.len() == members.capacity() {
            members.retain(|member| member.crashed || member.is_live());
        }
        members.push(Member { node: Arc::downgrade(node), config, crashed: false });
    }
}

impl Member {
    fn is_live(&self) -> bool {
        self.node.strong_count() > 0
    }
}
