//! Choosing a backend, by value or from the environment.

use std::env::{self, VarError};
use std::fmt;
use std::str::FromStr;

use softverbs_api::{Error, ErrorKind, Host, Result};

/// What carries out the verbs. It parses from, and prints as, `udp`, `memory` or `hw`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The emulator on UDP sockets, which reaches other processes.
    #[default]
    Udp,
    /// The emulator inside this process, with no sockets.
    Memory,
    /// Real devices. It needs the feature `hw`, and never falls back to the emulator.
    Hw,
}

const NAMES: [(Backend, &str); 3] =
    [(Backend::Udp, "udp"), (Backend::Memory, "memory"), (Backend::Hw, "hw")];

impl Backend {
    /// The backend that `SOFTVERBS_BACKEND` names; [`Udp`](Self::Udp) if it is unset or empty.
    pub fn from_env() -> Result<Self> {
        Ok(variable("SOFTVERBS_BACKEND", str::parse)?.unwrap_or_default())
    }

    /// This machine, as the backend presents it. An emulated one has the address 127.0.0.1.
    ///
    /// Whatever is opened on one backend can reach the rest: on `udp` across this user's
    /// processes, and on `memory` within the process.
    pub fn open(self) -> Result<Host> {
        self.open_at(&Placement::default())
    }

    #[cfg_attr(not(feature = "sim"), expect(unused_variables))]
    fn open_at(self, placement: &Placement) -> Result<Host> {
        match self {
            #[cfg(feature = "sim")]
            Self::Udp => emulated::udp(placement),
            #[cfg(feature = "sim")]
            Self::Memory => emulated::memory(placement),
            #[cfg(feature = "hw")]
            Self::Hw => softverbs_hw::provider().map(Host::new),
            #[cfg(not(all(feature = "sim", feature = "hw")))]
            _ => {
                let feature = if self == Self::Hw { "hw" } else { "sim" };
                let why =
                    format!("backend {self} needs softverbs built with the feature `{feature}`");
                Err(Error::new(ErrorKind::Unsupported, why))
            }
        }
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        NAMES.iter().find(|row| row.1 == name).map(|row| row.0).ok_or_else(|| {
            let names = NAMES.map(|row| row.1).join(", ");
            Error::new(
                ErrorKind::InvalidInput,
                format!("{name:?} is not a backend; use one of {names}"),
            )
        })
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|row| row.0 == *self).map_or("", |row| row.1))
    }
}

/// This machine, on the backend that the environment chooses.
///
/// | Variable | Meaning | Default |
/// |---|---|---|
/// | `SOFTVERBS_BACKEND` | a [`Backend`] | `udp` |
/// | `SOFTVERBS_ADDR` | the emulated device's IP addresses, separated by commas | 127.0.0.1 |
/// | `SOFTVERBS_NETWORK` | the id of a private `udp` network to join | the one on port 4791 |
///
/// ```
/// let host = softverbs::from_env()?;
/// assert!(!host.devices()?.is_empty());
/// # Ok::<(), softverbs::Error>(())
/// ```
pub fn from_env() -> Result<Host> {
    let addresses = |list: &str| {
        let bad =
            |item| Error::new(ErrorKind::InvalidInput, format!("{item:?} is not an IP address"));
        list.split(',').map(|item| item.trim().parse().map_err(|_| bad(item.to_owned()))).collect()
    };
    Backend::from_env()?.open_at(&Placement {
        addresses: variable("SOFTVERBS_ADDR", addresses)?.unwrap_or_default(),
        network: variable("SOFTVERBS_NETWORK", |id| Ok(id.to_owned()))?,
    })
}

/// Where an emulated host goes.
#[derive(Default)]
#[cfg_attr(not(feature = "sim"), expect(dead_code))]
struct Placement {
    addresses: Vec<std::net::IpAddr>,
    network: Option<String>,
}

/// The parsed value of an environment variable, unless it is unset or empty.
fn variable<T>(name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let parsed = match env::var(name) {
        Ok(value) if !value.is_empty() => parse(&value).map(Some),
        Ok(_) | Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(Error::new(ErrorKind::InvalidInput, "it is not UTF-8")),
    };
    parsed.map_err(|error| blame(name, &error))
}

fn blame(variable: &str, error: &Error) -> Error {
    Error::new(error.kind(), format!("{variable}: {}", error.explanation()))
}

#[cfg(feature = "sim")]
mod emulated {
    use std::net::{IpAddr, Ipv4Addr};
    use std::sync::{LazyLock, Mutex, PoisonError};

    use softverbs_api::{Host, Result};
    use softverbs_sim::{HostConfig, Network};

    use super::Placement;

    fn config(addresses: &[IpAddr]) -> HostConfig {
        addresses.iter().copied().fold(HostConfig::new(), HostConfig::address)
    }

    pub fn udp(placement: &Placement) -> Result<Host> {
        let network = match &placement.network {
            Some(id) => Network::builder()
                .join(id)
                .map_err(|error| super::blame("SOFTVERBS_NETWORK", &error))?,
            None => Network::builder().well_known()?,
        };
        network.host_with(config(&placement.addresses))
    }

    /// Hosts on `memory` cannot share an address, so each is made once, for the whole process.
    pub fn memory(placement: &Placement) -> Result<Host> {
        static NETWORK: LazyLock<Network> = LazyLock::new(Network::memory);
        static HOSTS: Mutex<Vec<(Vec<IpAddr>, Host)>> = Mutex::new(Vec::new());
        let addresses = match &placement.addresses[..] {
            [] => &[Ipv4Addr::LOCALHOST.into()],
            named => named,
        };
        let mut hosts = HOSTS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, host)) = hosts.iter().find(|(known, _)| known == addresses) {
            return Ok(host.clone());
        }
        let host = NETWORK.host_with(config(addresses))?;
        hosts.push((addresses.to_vec(), host.clone()));
        Ok(host)
    }
}
