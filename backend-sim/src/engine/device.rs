//! One emulated device.
#![allow(unused_variables)]

use std::net::IpAddr;
use std::time::Duration;

use super::{DeviceConfig, EngineConfig, Membership, Outbox};
use crate::Counters;
use crate::time::Time;
use crate::wire::{Envelope, Packet};

#[derive(Debug)]
pub(crate) struct Device {
    config: DeviceConfig,
    counters: Counters,
}

impl Device {
    pub fn new(config: &EngineConfig, index: usize) -> Self {
        Self { config: config.devices[index].clone(), counters: Counters::default() }
    }
    pub fn config(&self) -> &DeviceConfig {
        &self.config
    }
    pub fn guid(&self) -> u64 {
        0
    }
    pub fn counters(&mut self) -> &mut Counters {
        &mut self.counters
    }
    pub fn listens_to(&self, address: IpAddr) -> bool {
        self.config.addresses.contains(&address)
    }
    /// Counts an arrival and checks the port's state and the P_Key. False if it is dropped.
    pub fn admit(&mut self, packet: &Packet<'_>, len: usize) -> bool {
        true
    }
    /// Whether the port carries packets.
    pub fn is_up(&self) -> bool {
        true
    }
    pub fn set_slot(&mut self, slot: u8) {}
    pub fn set_budget(&mut self, bytes: u32) {}
    pub fn after_fork(&mut self) {}
    /// Takes the port down or up, with its event.
    pub fn set_port(&mut self, up: bool) {}
    /// Fails the device for good: DEVICE_FATAL, QPs flush, and only destroying still works.
    pub fn fail(&mut self, now: Time) {}
    /// Holds each completion back this long, or until its CQ is armed.
    pub fn set_completion_delay(&mut self, delay: Duration) {}
    pub fn handle_packet(&mut self, now: Time, from: &Envelope, packet: &Packet<'_>, len: usize) {}
    pub fn handle_timeout(&mut self, now: Time) {}
    pub fn poll_transmit(&mut self, now: Time, out: &mut Outbox) {}
    pub fn poll_membership(&mut self) -> Option<Membership> {
        None
    }
    pub fn next_deadline(&self) -> Option<Time> {
        None
    }
}
