//! `softverbs selftest`: the conformance suite, on a backend of the user's choice.

mod report;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use softverbs::Backend;
use softverbs_conformance::{Case, Outcome, Rig, cases};

use self::report::Report;
use crate::{Exit, Usage, blame_input};

const EXAMPLES: &str = "\
Examples:
  softverbs selftest                               check the emulator on UDP
  softverbs selftest --backend hw --device mlx5_0  check a NIC
  softverbs selftest --backend hw verbs::ud cm::   run only some cases
  softverbs selftest --backend hw --json nic.json  also write a report to send in

Exit status: 0 if no case failed; 1 if one did, or there is no device; 2 for bad usage.";

/// Check a backend or a NIC against the conformance suite
///
/// On hardware both ends of every connection are on one port of this machine, so no peer is needed.
/// A case is skipped only for a feature that the device lacks, or for a known deviation of
/// Soft-RoCE.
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
    /// Also write the device, its driver and firmware, the kernel and each case's result to a file
    #[arg(long, value_name = "FILE", conflicts_with = "list")]
    json: Option<PathBuf>,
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
    let (subject, report) = Rig::with(backend, device, false, |rig| {
        let host = rig.requester();
        (host.to_string(), args.json.as_deref().map(|path| Report::create(path, backend, host)))
    })?;
    let report = report.transpose().map_err(Usage)?;
    writeln!(out, "checking {subject} on backend {backend}")?;

    let mut results = Vec::new();
    for (number, case) in (1..).zip(&chosen) {
        // The name is printed first, so that the output shows the case in which a device hangs.
        write!(out, "[{number:3}/{}] {} ... ", chosen.len(), case.name())?;
        out.flush()?;
        let not_started = |error| Outcome::Failed(format!("it did not start: {error}"));
        let outcome = case.run_on(backend, device).unwrap_or_else(not_started);
        match &outcome {
            Outcome::Passed => writeln!(out, "ok")?,
            Outcome::Skipped(why) => writeln!(out, "skipped: {why}")?,
            Outcome::Failed(_) => writeln!(out, "FAILED")?,
        }
        results.push((case.name(), outcome));
    }
    for (name, outcome) in &results {
        if let Outcome::Failed(why) = outcome {
            writeln!(out, "\nFAILED {name}\n  {}", why.replace('\n', "\n  "))?;
        }
    }
    let Counts { passed, failed, skipped } = Counts::of(&results);
    writeln!(out, "\n{passed} passed, {failed} failed, {skipped} skipped")?;
    if let Some(report) = report {
        report.write(&results)?;
    }
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The number of cases that had each outcome.
#[derive(Default)]
struct Counts {
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Counts {
    fn of(results: &[(String, Outcome)]) -> Self {
        let mut counts = Self::default();
        for (_, outcome) in results {
            match outcome {
                Outcome::Passed => counts.passed += 1,
                Outcome::Failed(_) => counts.failed += 1,
                Outcome::Skipped(_) => counts.skipped += 1,
            }
        }
        counts
    }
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
