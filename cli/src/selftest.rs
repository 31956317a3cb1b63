//! `softverbs selftest`: the conformance suite, on a backend of the user's choice.

use std::io::{self, Write};
use std::process::ExitCode;

use softverbs::Backend;
use softverbs_conformance::{Case, Outcome, Rig, cases};

use crate::{Exit, Usage, blame_input};

const EXAMPLES: &str = "\
Examples:
  softverbs selftest                               check the emulator on UDP
  softverbs selftest --backend hw --device mlx5_0  check a NIC
  softverbs selftest --backend hw verbs::ud cm::   run only some cases

Exit status: 0 if no case failed; 1 if one did, or there is no device; 2 for bad usage.";

/// Check a backend or a NIC against the conformance suite
///
/// On hardware both ends of every connection are on one port of this machine, so no peer is needed.
/// A case is skipped only for a capability that the device does not report, or for a known
/// deviation of Soft-RoCE.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What to check [default: $SOFTVERBS_BACKEND, or else udp]
    #[arg(short, long, value_parser = crate::backends())]
    backend: Option<Backend>,
    /// The device to check [default: the first with an active port]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// Include the cases that wait over a minute for a timeout; virtual always does
    #[arg(long)]
    slow: bool,
    /// Print the names of the cases, and run none
    #[arg(long)]
    list: bool,
    /// Run only the cases whose names contain one of these
    filter: Vec<String>,
}

pub fn run(args: &Args) -> Exit {
    let backend = args.backend.map_or_else(Backend::from_env, Ok).map_err(blame_input)?;
    if backend == Backend::Virtual {
        crate::seed_from_env()?;
    }
    let chosen = choose(&args.filter, args.slow || backend == Backend::Virtual).map_err(Usage)?;
    let mut out = io::stdout().lock();
    if args.list {
        chosen.iter().try_for_each(|case| writeln!(out, "{}", case.name()))?;
        return Ok(ExitCode::SUCCESS);
    }
    let device = args.device.as_deref();
    let subject = Rig::with(backend, device, false, |rig| rig.requester().to_string())?;
    writeln!(out, "checking {subject} on backend {backend}")?;

    let (mut passed, mut skipped, mut failures) = (0, 0, Vec::new());
    for (number, case) in (1..).zip(&chosen) {
        // The name goes out first, so that a device which hangs shows where.
        write!(out, "[{number:3}/{}] {} ... ", chosen.len(), case.name())?;
        out.flush()?;
        let not_started = |error| Outcome::Failed(format!("it did not start: {error}"));
        match case.run_on(backend, device).unwrap_or_else(not_started) {
            Outcome::Passed => {
                passed += 1;
                writeln!(out, "ok")?;
            }
            Outcome::Skipped(why) => {
                skipped += 1;
                writeln!(out, "skipped: {why}")?;
            }
            Outcome::Failed(why) => {
                failures.push((case.name(), why));
                writeln!(out, "FAILED")?;
            }
        }
    }
    for (name, why) in &failures {
        writeln!(out, "\nFAILED {name}\n  {}", why.replace('\n', "\n  "))?;
    }
    writeln!(out, "\n{passed} passed, {} failed, {skipped} skipped", failures.len())?;
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn choose(filters: &[String], slow: bool) -> Result<Vec<&'static Case>, String> {
    let offered = || cases().filter(|case| slow || !case.is_slow());
    let matches = |case: &Case, filter: &str| case.name().contains(filter);
    if let Some(idle) = filters.iter().find(|f| !offered().any(|case| matches(case, f))) {
        return Err(match cases().any(|case| matches(case, idle)) {
            true => format!("{idle:?} matches only slow cases; add --slow"),
            false => format!("{idle:?} matches no case; --list shows their names"),
        });
    }
    let wanted = |case: &&Case| filters.iter().any(|filter| matches(case, filter));
    Ok(offered().filter(|case| filters.is_empty() || wanted(case)).collect())
}
