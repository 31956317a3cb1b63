//! The file that `selftest --json` writes. `docs/fidelity.md` describes its format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use softverbs::Backend;
use softverbs_conformance::{Host, Outcome};

use super::Counts;

/// The version of the format. It changes when a field is removed or changes its meaning.
const FORMAT: u32 = 1;

/// An open report file, and the description of the device that goes into it.
pub struct Report {
    path: PathBuf,
    file: File,
    header: Value,
}

impl Report {
    /// Creates the file, so that a path which cannot be written is reported before any case runs.
    pub fn create(path: &Path, backend: Backend, host: &Host) -> Result<Self, String> {
        let file = File::create(path).map_err(|error| cannot_write(path, &error))?;
        Ok(Self { path: path.to_owned(), file, header: header(backend, host) })
    }

    pub fn write(mut self, results: &[(String, Outcome)]) -> Result<(), String> {
        let text = format!("{:#}\n", with_results(self.header, results));
        self.file.write_all(text.as_bytes()).map_err(|error| cannot_write(&self.path, &error))
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> String {
    format!("cannot write the --json file {path:?}: {error}")
}

/// Describes the device and the software under it. The description has no GUID and no address, so
/// that a user can publish it.
fn header(backend: Backend, host: &Host) -> Value {
    let (attr, port, gid) = (host.device_attr(), host.port_attr(), host.gid());
    let hardware = backend == Backend::Hw;
    let sysfs = Path::new("/sys/class/infiniband").join(host.device());
    let maps = hardware.then(|| fs::read_to_string("/proc/self/maps").ok()).flatten();
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").ok();
    json!({
        "format": FORMAT,
        "version": env!("CARGO_PKG_VERSION"),
        "backend": backend.to_string(),
        "kernel": kernel.as_deref().map(str::trim),
        "libibverbs": maps.as_deref().and_then(libibverbs_version),
        "device": {
            "name": host.device(),
            "driver": hardware.then(|| driver(&sysfs, attr.vendor_id)).flatten(),
            "firmware": attr.fw_ver,
            "vendor_id": attr.vendor_id,
            "vendor_part_id": attr.vendor_part_id,
            "hardware_version": attr.hw_ver,
            "port": gid.port,
            "link_layer": port.link_layer.to_string(),
            "mtu": port.active_mtu.bytes(),
            "gid_index": gid.index,
            "gid_type": gid.gid_type.to_string(),
        },
    })
}

fn with_results(mut report: Value, results: &[(String, Outcome)]) -> Value {
    let Counts { passed, failed, skipped } = Counts::of(results);
    let cases = results.iter().map(|(name, outcome)| match outcome {
        Outcome::Passed => json!({ "name": name, "status": "passed" }),
        Outcome::Failed(why) => json!({ "name": name, "status": "failed", "reason": why }),
        Outcome::Skipped(why) => json!({ "name": name, "status": "skipped", "reason": why }),
    });
    report["summary"] = json!({ "passed": passed, "failed": failed, "skipped": skipped });
    report["cases"] = cases.collect();
    report
}

/// Returns the kernel driver that is bound to the bus device of the RDMA device at `sysfs`.
fn driver(sysfs: &Path, vendor_id: u32) -> Option<String> {
    /// Soft-RoCE has no bus device, and is known by this vendor number.
    const SOFT_ROCE: u32 = 0xff_ffff;
    if vendor_id == SOFT_ROCE {
        return Some("rdma_rxe".into());
    }
    let link = fs::read_link(sysfs.join("device/driver")).ok()?;
    Some(link.file_name()?.to_string_lossy().into_owned())
}

/// Finds the version of libibverbs in the text of `/proc/self/maps`. The third number of the
/// version is the release of rdma-core.
fn libibverbs_version(maps: &str) -> Option<&str> {
    maps.lines().find_map(|line| line.split_once("/libibverbs.so.")?.1.split(' ').next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_outcome_is_listed_with_its_reason_and_counted() {
        let reason = "got \"B\"\n\twanted \\A";
        let results = [
            ("a".to_owned(), Outcome::Passed),
            ("b".to_owned(), Outcome::Failed(reason.into())),
            ("c".to_owned(), Outcome::Skipped("no XRC".into())),
            ("d".to_owned(), Outcome::Passed),
        ];
        let text = with_results(json!({ "format": 1 }), &results).to_string();
        let wanted = json!({
            "format": 1,
            "summary": { "passed": 2, "failed": 1, "skipped": 1 },
            "cases": [
                { "name": "a", "status": "passed" },
                { "name": "b", "status": "failed", "reason": reason },
                { "name": "c", "status": "skipped", "reason": "no XRC" },
                { "name": "d", "status": "passed" },
            ],
        });
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), wanted);
    }

    #[test]
    fn the_driver_is_the_target_of_the_link_in_sysfs() {
        let sysfs = std::env::temp_dir().join(format!("softverbs-sysfs-{}", std::process::id()));
        fs::create_dir_all(sysfs.join("device")).unwrap();
        let unbound = [driver(&sysfs, 0x2c9), driver(&sysfs, 0xff_ffff)];
        let link = sysfs.join("device/driver");
        std::os::unix::fs::symlink("../../../bus/pci/drivers/mlx5_core", link).unwrap();
        let bound = driver(&sysfs, 0x2c9);
        fs::remove_dir_all(&sysfs).unwrap();
        assert_eq!(unbound, [None, Some("rdma_rxe".into())]);
        assert_eq!(bound.as_deref(), Some("mlx5_core"));
    }

    #[test]
    fn the_library_version_comes_from_the_mapped_file() {
        let libc = "7f00-7f10 r-xp 0 fe:00 1 /usr/lib/libc.so.6\n";
        let maps = format!("{libc}7f10-7f20 r-xp 0 fe:00 2 /usr/lib/libibverbs.so.1.14.44.0\n");
        assert_eq!(libibverbs_version(&maps), Some("1.14.44.0"));
        assert_eq!(libibverbs_version(libc), None);
    }
}
