//! `softverbs devices` lists the devices of each backend.

use std::io::{self, Write};
use std::process::ExitCode;

use softverbs::{Backend, ErrorKind, GidType, LinkLayer};

use crate::{Exit, blame_input};

/// List the emulator's devices and this machine's real ones
///
/// Shows each port with its state, link layer, MTU and GIDs. If a backend has no device, the output
/// gives the reason.
#[derive(clap::Args)]
pub struct Args {
    /// List only this backend, and fail if it has no device
    #[arg(short, long, value_parser = crate::backends())]
    backend: Option<Backend>,
}

pub fn run(args: &Args) -> Exit {
    // The `SOFTVERBS_*` variables apply only to the backend that `SOFTVERBS_BACKEND` names.
    let chosen = Backend::from_env().map_err(blame_input)?;
    let mut out = io::stdout().lock();
    for backend in args.backend.map_or(vec![Backend::Udp, Backend::Hw], |only| vec![only]) {
        let host = if backend == chosen { softverbs::from_env() } else { backend.open() };
        if let Err(error) = &host
            && error.kind() == ErrorKind::InvalidInput
        {
            return Err(blame_input(error.clone()));
        }
        match host.and_then(|host| describe(backend, &host)) {
            Ok(lines) => writeln!(out, "{}", lines.join("\n"))?,
            Err(error) if args.backend.is_some() => return Err(error.into()),
            Err(error) => writeln!(out, "no device on backend {backend}: {}", error.explanation())?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(backend: Backend, host: &softverbs::Host) -> softverbs::Result<Vec<String>> {
    let mut lines = Vec::new();
    for device in host.devices()? {
        lines.push(format!("{}  backend {backend}, GUID {:016x}", device.name, device.guid));
        match ports(host, &device.name) {
            Ok(ports) => lines.extend(ports),
            Err(error) => lines.push(format!("  cannot be queried: {error}")),
        }
    }
    Ok(lines)
}

fn ports(host: &softverbs::Host, device: &str) -> softverbs::Result<Vec<String>> {
    let verbs = host.provider().open(device)?;
    let mut lines = Vec::new();
    for number in 1..=verbs.query_device()?.phys_port_cnt {
        let port = verbs.query_port(number)?;
        let link = match port.link_layer {
            LinkLayer::ETHERNET => "Ethernet".to_owned(),
            _ => format!("InfiniBand, LID {}", port.lid),
        };
        lines.push(format!(
            "  port {number}  {}, {link}, MTU {}",
            port.state,
            port.active_mtu.bytes()
        ));
        for entry in verbs.query_gid_table(number)? {
            let protocol = match entry.gid_type {
                GidType::ROCE_V1 => "RoCEv1",
                GidType::ROCE_V2 => "RoCEv2",
                _ => "IB",
            };
            lines.push(format!("    GID {}  {}  {protocol}", entry.index, entry.gid));
        }
    }
    Ok(lines)
}
