//! The options of `softverbs run`, which reach each process through its environment.
//!
//! The `SOFTVERBS_RUN_*` variables are private to the command and this library, which it carries.

use std::fs::File;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use softverbs_api::raw::Provider;
use softverbs_api::{Host, Mtu, Result};
use softverbs_sim::{Conditions, DeviceConfig, Direction, Fault, HostConfig, Network};

use crate::boundary::invalid;
use crate::report;

/// What to report.
pub struct Settings {
    pub quiet: bool,
    pub warn_changed_buffers: bool,
    pub warn_leaks: bool,
}

pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| {
        let report = variable("SOFTVERBS_RUN_REPORT");
        let has = |word| report.split(' ').any(|other| other == word);
        Settings {
            quiet: has("quiet"),
            warn_changed_buffers: has("buffers"),
            warn_leaks: has("leaks"),
        }
    })
}

/// The process's emulator, which the first use makes.
pub fn provider() -> Result<&'static dyn Provider> {
    static HOST: OnceLock<Result<Host>> = OnceLock::new();
    let host = HOST.get_or_init(make_host).as_ref().map_err(Clone::clone)?;
    Ok(Arc::as_ref(host.provider()))
}

fn make_host() -> Result<Host> {
    let network = match variable("SOFTVERBS_NETWORK").as_str() {
        "" => Network::builder().well_known(),
        id => Network::builder().join(id),
    }?;
    if let [loss, duplication, reordering, corruption, delay, jitter, bandwidth] =
        variable("SOFTVERBS_RUN_FAULTS").split(' ').collect::<Vec<_>>()[..]
    {
        let conditions = Conditions::new()
            .loss(parse(loss)?)
            .duplication(parse(duplication)?)
            .reordering(parse(reordering)?)
            .corruption(parse(corruption)?)
            .delay(Duration::from_nanos(parse(delay)?))
            .jitter(Duration::from_nanos(parse(jitter)?))
            .bandwidth(parse(bandwidth)?);
        network.inject(Fault::Conditions(Direction::All, conditions))?;
    }
    if let Some(path) = std::env::var_os("SOFTVERBS_RUN_PCAP") {
        match File::options().append(true).open(&path) {
            Ok(file) => network.capture(file)?,
            Err(error) => {
                report::say(format_args!("cannot capture to {}: {error}", path.display()))
            }
        }
    }
    let mut config = HostConfig::new();
    for addresses in variable("SOFTVERBS_RUN_DEVICES").split_terminator(';') {
        let mut device = DeviceConfig::new();
        for address in addresses.split_terminator(',') {
            device = device.address(parse(address)?);
        }
        let mtu = variable("SOFTVERBS_RUN_MTU").parse().ok().and_then(Mtu::from_code);
        config = config.device(mtu.into_iter().fold(device, DeviceConfig::mtu));
    }
    network.host_with(config)
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn parse<T: FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| invalid(format!("{text:?} is no value that `softverbs run` sets")))
}
