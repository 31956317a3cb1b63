//! Checks every layout and constant against the system's headers, with the C compiler.
//!
//! It needs `cc`, libibverbs-dev and librdmacm-dev.

use std::path::Path;
use std::process::Command;

/// Compiles one static assertion for each fact. The error holds the compiler's messages.
fn confirm(name: &str, facts: &[(String, i128)]) -> Result<(), String> {
    let mut source = String::from("#include <infiniband/mlx5dv.h>\n#include <rdma/rdma_cma.h>\n");
    for (expression, value) in facts {
        let claim = format!("({expression}) == {value}");
        source += &format!("_Static_assert({claim}, \"Rust says {claim}\");\n");
    }
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&file, source).expect("write the C source");
    let output = Command::new("cc").arg("-fsyntax-only").arg(&file).output().expect("run cc");
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into_owned())
    }
}

#[test]
fn every_declaration_matches_the_headers() {
    let facts = softverbs_abi::c::facts();
    assert!(facts.len() > 1500, "only {} facts were collected", facts.len());
    if let Err(messages) = confirm("declared.c", &facts) {
        panic!("{messages}");
    }
    println!("{} facts confirmed", facts.len());
}

#[test]
fn a_wrong_offset_is_caught() {
    let wrong = [("offsetof(struct ibv_sge, lkey)".to_owned(), 8)];
    let messages = confirm("wrong.c", &wrong).unwrap_err();
    assert!(messages.contains("Rust says"), "{messages}");
}

/// Returns the named values of an open enumeration, under their C prefix.
macro_rules! codes {
    ($prefix:literal, $ty:ident, $range:expr) => {
        $range.filter_map(|n| Some((format!("{}{}", $prefix, $ty(n).name()?), n.into())))
    };
}

/// Returns the named bits of a set of flags, under their C prefix.
macro_rules! bits {
    ($prefix:literal, $ty:ident) => {
        $ty::all().iter_names().map(|(name, bit)| (format!("{}{name}", $prefix), bit.bits().into()))
    };
}

#[test]
fn the_apis_codes_and_flags_cross_to_c_unconverted() {
    use softverbs_api::*;
    let mut facts: Vec<(String, i128)> = Vec::new();
    facts.extend(codes!("IBV_WC_", WcStatus, 0..256));
    facts.extend(codes!("IBV_WC_", WcOpcode, 0..256));
    facts.extend(codes!("IBV_EVENT_", AsyncEventKind, 0..256));
    facts.extend(codes!("IBV_PORT_", PortState, 0..256));
    facts.extend(codes!("IBV_LINK_LAYER_", LinkLayer, 0..=255));
    facts.extend(codes!("IBV_GID_TYPE_", GidType, 0..256));
    facts.extend(codes!("IBV_ATOMIC_", AtomicCap, 0..256));
    facts.extend(codes!("IBV_MIG_", MigState, 0..256));
    // The kinds after this one are newer than rdma-core 44.
    facts.extend(codes!("RDMA_CM_EVENT_", CmEventKind, 0..=CmEventKind::TIMEWAIT_EXIT.0));
    facts.extend(bits!("IBV_ACCESS_", Access));
    facts.extend(bits!("IBV_SEND_", SendFlags));
    facts.extend(bits!("IBV_WC_", WcFlags));
    facts.extend(bits!("IBV_QP_", QpAttrMask));
    facts.extend(bits!("IBV_DEVICE_", DeviceCaps));
    facts.extend(bits!("IBV_ODP_SUPPORT_", OdpOps));
    facts.extend(bits!("IBV_QP_EX_WITH_", SendOps).map(|(name, bit): (String, _)| {
        let name = name.replace("WITH_WRITE", "WITH_RDMA_WRITE").replace("READ", "RDMA_READ");
        let name = name.replace("COMPARE_SWAP", "ATOMIC_CMP_AND_SWP");
        (name.replace("FETCH_ADD", "ATOMIC_FETCH_AND_ADD"), bit)
    }));
    assert!(facts.len() > 140, "only {} facts were collected", facts.len());
    if let Err(messages) = confirm("api.c", &facts) {
        panic!("{messages}");
    }
}
