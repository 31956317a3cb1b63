//! The options that `softverbs run` leaves in the environment, for each emulator under it.
//!
//! A Rust program may have another version of this crate than the command has. So a variable
//! whose form changes needs a new name.

use std::env;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use softverbs_api::{Mtu, Result};

use super::{DeviceConfig, HostConfig, config};
use crate::fault::{Conditions, Direction, Fault};

/// What `softverbs run` asks of this process: nothing, if that did not start it.
#[derive(Debug, Default)]
pub struct Launch {
    /// What strikes the packets that it sends.
    pub fault: Option<Fault>,
    /// The file to append its packets to.
    pub pcap: Option<PathBuf>,
    /// The addresses of each device. Where there is none, the network chooses.
    pub devices: Vec<Vec<IpAddr>>,
    /// The active MTU of each device.
    pub mtu: Option<Mtu>,
}

impl Launch {
    /// Reads the `SOFTVERBS_RUN_*` variables.
    pub fn from_env() -> Result<Self> {
        let variable = |name| env::var(name).unwrap_or_default();
        let addresses = |list: &str| list.split_terminator(',').map(parse).collect();
        let devices = variable("SOFTVERBS_RUN_DEVICES");
        Ok(Self {
            fault: fault(&variable("SOFTVERBS_RUN_FAULTS"))?,
            pcap: env::var_os("SOFTVERBS_RUN_PCAP").map(PathBuf::from),
            devices: devices.split_terminator(';').map(addresses).collect::<Result<_>>()?,
            mtu: variable("SOFTVERBS_RUN_MTU").parse().ok().and_then(Mtu::from_code),
        })
    }

    /// A host with these devices, and the MTU that was asked for.
    pub fn host(&self, devices: &[Vec<IpAddr>]) -> HostConfig {
        let device = |addresses: &Vec<IpAddr>| {
            let device = addresses.iter().copied().fold(DeviceConfig::new(), DeviceConfig::address);
            self.mtu.into_iter().fold(device, DeviceConfig::mtu)
        };
        devices.iter().map(device).fold(HostConfig::new(), HostConfig::device)
    }
}

fn fault(text: &str) -> Result<Option<Fault>> {
    let conditions = match text.split_terminator(' ').collect::<Vec<_>>()[..] {
        [] => return Ok(None),
        [loss, duplication, reordering, corruption, delay, jitter, bandwidth] => Conditions::new()
            .loss(parse(loss)?)
            .duplication(parse(duplication)?)
            .reordering(parse(reordering)?)
            .corruption(parse(corruption)?)
            .delay(Duration::from_nanos(parse(delay)?))
            .jitter(Duration::from_nanos(parse(jitter)?))
            .bandwidth(parse(bandwidth)?),
        _ => return foreign(text),
    };
    Ok(Some(Fault::Conditions(Direction::All, conditions)))
}

fn parse<T: FromStr>(text: &str) -> Result<T> {
    text.parse().or_else(|_| foreign(text))
}

fn foreign<T>(text: &str) -> Result<T> {
    config::invalid(format!("{text:?} is no value that `softverbs run` sets"))
}
