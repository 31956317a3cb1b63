//! The conformance suite on each of the emulator's links: one test for each case and link.

use std::net::{Ipv6Addr, UdpSocket};
use std::process::ExitCode;

use libtest_mimic::{Arguments, Failed, Trial};
use softverbs::Backend;
use softverbs_conformance::{Case, Outcome, cases};

fn run(case: &Case, link: Backend) -> Result<(), Failed> {
    match case.run_on(link, None)? {
        Outcome::Passed => Ok(()),
        Outcome::Failed(why) => Err(why.into()),
        Outcome::Skipped(why) => Err(format!("the emulator may skip nothing, but {why}").into()),
    }
}

fn main() -> ExitCode {
    let loopback_has_ipv6 = UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
    let mut trials = Vec::new();
    for link in [Backend::Memory, Backend::Udp, Backend::Virtual] {
        for case in cases().filter(|case| link == Backend::Virtual || !case.is_slow()) {
            let trial = Trial::test(format!("{link}::{}", case.name()), move || run(case, link));
            let impossible = link == Backend::Udp && case.needs_ipv6() && !loopback_has_ipv6;
            trials.push(trial.with_ignored_flag(impossible));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
