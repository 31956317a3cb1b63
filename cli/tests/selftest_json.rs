//! `selftest --json`, as a user runs it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

/// Runs `softverbs selftest --json FILE WORDS`, and returns its exit status, output and errors.
fn selftest(file: &Path, words: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_softverbs"));
    command.args(["selftest", "--backend", "memory", "--json"]).arg(file);
    let output = command.args(words.split_whitespace()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

#[test]
fn the_report_describes_the_device_and_each_case() {
    let file = scratch("a \"report\".json");
    fs::write(&file, "an older and longer file ".repeat(1000)).unwrap();
    let (status, out, _) = selftest(&file, "verbs::send::psns ah::roce");
    assert!(status == 0 && out.ends_with("2 passed, 0 failed, 0 skipped\n"), "{out}");

    let report: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    let uname = Command::new("uname").arg("-r").output().unwrap().stdout;
    let device = &report["device"];
    let wanted = json!({
        "format": 1,
        "version": env!("CARGO_PKG_VERSION"),
        "backend": "memory",
        "kernel": String::from_utf8(uname).unwrap().trim(),
        "libibverbs": null,
        "device": {
            "name": "sim0",
            "driver": null,
            "firmware": device["firmware"].as_str().unwrap(),
            "vendor_id": device["vendor_id"].as_u64().unwrap(),
            "vendor_part_id": device["vendor_part_id"].as_u64().unwrap(),
            "hardware_version": device["hardware_version"].as_u64().unwrap(),
            "port": 1,
            "link_layer": "ETHERNET",
            "mtu": 4096,
            "gid_index": device["gid_index"].as_u64().unwrap(),
            "gid_type": "ROCE_V2",
        },
        "summary": { "passed": 2, "failed": 0, "skipped": 0 },
        "cases": [
            { "name": "verbs::ah::roce_needs_a_grh", "status": "passed" },
            { "name": "verbs::send::psns_wrap", "status": "passed" },
        ],
    });
    assert_eq!(report, wanted);
}

#[test]
fn a_path_that_cannot_be_written_is_refused_before_any_case_runs() {
    let missing = (scratch("no-such-directory/report.json"), "No such file");
    for (path, cause) in [missing, (scratch(""), "Is a directory")] {
        let (status, out, error) = selftest(&path, "");
        assert_eq!((status, out.as_str()), (2, ""));
        assert!(error.contains(&format!("--json file {path:?}: {cause}")), "{error}");
    }
}

#[test]
fn a_write_that_fails_fails_the_command() {
    let (status, out, error) = selftest(Path::new("/dev/full"), "pds_are_distinct");
    assert!(status == 1 && out.contains("1 passed") && error.contains("No space left"), "{error}");
}

#[test]
fn a_run_that_cannot_start_leaves_an_older_report_alone() {
    let file = scratch("older-report.json");
    fs::write(&file, "older").unwrap();
    for (words, status) in [("--list", 2), ("no_such_case", 2), ("--device no_such_0", 1)] {
        assert_eq!(selftest(&file, words).0, status, "{words}");
        assert_eq!(fs::read_to_string(&file).unwrap(), "older", "{words}");
    }
}
