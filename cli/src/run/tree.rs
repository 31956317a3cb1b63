//! The files that the kernel would show for the devices in `/sys` and `/dev`.

use std::ffi::CStr;

use softverbs::{Host, Result};

use super::cache::Entry;

/// Returns the files for the devices of `host`. Each path lacks its leading slash.
pub fn files(host: &Host) -> Result<Vec<(String, Entry)>> {
    let (mut files, mut links) = (Vec::<(String, String)>::new(), Vec::new());
    let mut add = |dir: &str, rows: &[(&str, &dyn ToString)]| {
        files.extend(rows.iter().map(|(name, text)| (format!("{dir}/{name}"), text.to_string())));
    };
    add("sys/class", &[("infiniband_verbs/abi_version", &6), ("misc/rdma_cm/abi_version", &4)]);
    let mut nodes = vec!["rdma_cm".to_owned()];
    for (index, device) in host.devices()?.iter().enumerate() {
        let (name, verbs) = (&device.name, host.provider().open(&device.name)?);
        let (attr, dir) = (verbs.query_device()?, format!("sys/class/infiniband/{name}"));
        add(
            &dir,
            &[
                ("node_type", &"1: CA"),
                ("node_desc", &format!("softverbs {name}")),
                ("node_guid", &groups(&attr.node_guid.to_be_bytes())),
                ("sys_image_guid", &groups(&attr.sys_image_guid.to_be_bytes())),
                ("fw_ver", &attr.fw_ver),
                ("device/numa_node", &-1),
            ],
        );
        add(
            &format!("sys/class/infiniband_verbs/uverbs{index}"),
            &[("ibdev", name), ("abi_version", &1)],
        );
        nodes.push(format!("uverbs{index}"));
        for number in 1..=attr.phys_port_cnt {
            let (port, at) = (verbs.query_port(number)?, format!("{dir}/ports/{number}"));
            add(
                &at,
                &[
                    ("state", &format!("{}: {}", port.state.0, port.state)),
                    ("phys_state", &"5: LinkUp"),
                    ("link_layer", &"Ethernet"),
                    ("lid", &"0x0"),
                    ("sm_lid", &"0x0"),
                    ("lid_mask_count", &0),
                    ("cap_mask", &format!("{:#010x}", port.port_cap_flags)),
                    ("pkeys/0", &format!("{:#06x}", verbs.query_pkey(number, 0)?)),
                ],
            );
            for row in 0..port.gid_tbl_len {
                let entry = verbs.query_gid(number, row)?;
                add(&at, &[(&format!("gids/{row}"), &groups(&entry.unwrap_or_default().gid.0))]);
                let Some(entry) = entry else { continue };
                add(&at, &[(&format!("gid_attrs/types/{row}"), &"RoCE v2")]);
                if let Some(netdev) = interface(entry.ifindex) {
                    add(&at, &[(&format!("gid_attrs/ndevs/{row}"), &netdev)]);
                    links.push((
                        format!("{dir}/device/net/{netdev}"),
                        Entry::Link(format!("/sys/class/net/{netdev}")),
                    ));
                }
            }
        }
    }
    // Programs check that these are character devices which they may open.
    links.extend(
        nodes
            .iter()
            .map(|node| (format!("dev/infiniband/{node}"), Entry::Link("/dev/null".into()))),
    );
    let file =
        |(path, text): (String, String)| (path, Entry::File((text + "\n").into_bytes().into()));
    Ok(files.into_iter().map(file).chain(links).collect())
}

/// Formats bytes as sysfs prints GUIDs and GIDs: `0002:c903:…`.
fn groups(bytes: &[u8]) -> String {
    bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))
        .collect::<Vec<_>>()
        .join(":")
}

fn interface(index: u32) -> Option<String> {
    let mut name = [0u8; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the function asks for.
    let found = unsafe { !libc::if_indextoname(index, name.as_mut_ptr().cast()).is_null() };
    Some(CStr::from_bytes_until_nul(&name).ok().filter(|_| found)?.to_string_lossy().into())
}
