//! `softverbs run`, with no program but the shell and the command itself.

#![cfg(dropin)]

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

const SOFTVERBS: &str = env!("CARGO_BIN_EXE_softverbs");

fn run(options: &str, command: &[&str]) -> Output {
    let mut run = Command::new(SOFTVERBS);
    run.arg("run").args(options.split_whitespace()).arg("--").args(command);
    run.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR")).env("SOFTVERBS", SOFTVERBS);
    run.env_remove("SOFTVERBS_ADDR").env_remove("SOFTVERBS_NETWORK").output().unwrap()
}

/// What a script that succeeds prints.
fn shell(options: &str, script: &str) -> String {
    let output = run(options, &["sh", "-ec", script]);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_status_signals_and_streams_are_the_programs() {
    let output = run("", &["sh", "-c", "echo out; echo err >&2; exit 42"]);
    assert_eq!(output.status.code(), Some(42));
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"out\n"[..], &b"err\n"[..]));
    for (name, number) in [("TERM", libc::SIGTERM), ("PIPE", libc::SIGPIPE)] {
        assert_eq!(
            run("", &["sh", "-c", &format!("kill -{name} $$")]).status.signal(),
            Some(number)
        );
    }
    assert_eq!(run("", &["/no/such/program"]).status.code(), Some(127));
}

#[test]
fn a_child_finds_the_devices_through_libibverbs() {
    let list = r#""$SOFTVERBS" devices --backend hw; true"#;
    let one = shell("", list);
    assert!(["sim0", "127.0.0.1", "4096"].iter().all(|fact| one.contains(fact)), "{one}");
    assert!(!one.contains("sim1"), "{one}");
    let two = shell("--addr 127.0.0.7,127.0.0.8 --addr 127.0.0.9 --mtu 512", list);
    assert!(
        ["sim1", "127.0.0.8", "127.0.0.9", "512"].iter().all(|fact| two.contains(fact)),
        "{two}"
    );
}

#[test]
fn sysfs_shows_the_devices() {
    let script = "ls /sys/class/infiniband /sys/class/infiniband/sim0/device/net/ | xargs
        cat /sys/class/infiniband/sim1/ports/1/gids/0
        test -c /dev/infiniband/uverbs1";
    let expected = "/sys/class/infiniband: sim0 sim1 /sys/class/infiniband/sim0/device/net/: lo\n\
                    0000:0000:0000:0000:0000:ffff:7f00:0002\n";
    assert_eq!(shell("--devices 2", script), expected);
}

#[test]
fn an_isolated_network_is_inherited_and_no_other_run_gets_it() {
    let script = r#"for option in --quiet --isolate; do
        "$SOFTVERBS" run $option -- printenv SOFTVERBS_NETWORK; done; echo $SOFTVERBS_NETWORK"#;
    let ids = shell("--isolate", script);
    let [inherited, new, own] = ids.lines().collect::<Vec<_>>()[..] else { panic!("{ids}") };
    assert!(inherited == own && new != own && !own.ends_with(":4791"), "{ids}");
}

#[test]
fn a_bad_value_is_named() {
    for (options, named) in [
        ("--loss 120%", "'120%' for '--loss"),
        ("--delay 50", "'50' for '--delay"),
        ("--addr 127.0.0.1,host", "\"host\""),
        ("--addr 203.0.113.77", "203.0.113.77"),
        ("--addr 127.0.0.5 --addr 127.0.0.5", "127.0.0.5"),
        ("--devices 0", "'0' for '--devices"),
        ("--mtu 1500", "'1500' for '--mtu"),
        ("--network lab", "\"lab\""),
        ("--pcap /no/such/dir/x.pcap", "/no/such/dir/x.pcap"),
    ] {
        let output = run(options, &["echo", "started"]);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && output.stdout.is_empty(), "{options}");
        assert!(said.contains(named), "{options}: {said}");
    }
}
