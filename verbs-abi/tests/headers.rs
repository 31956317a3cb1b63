//! Has the C compiler confirm every layout and constant against the system's headers.
//!
//! Needs `cc`, libibverbs-dev and librdmacm-dev.

use std::path::Path;
use std::process::Command;

/// Compiles one static assertion per fact; the error holds the compiler's complaints.
fn confirm(name: &str, facts: &[(String, i128)]) -> Result<(), String> {
    let mut source = String::from("#include <rdma/rdma_cma.h>\n");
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
    if let Err(complaints) = confirm("declared.c", &facts) {
        panic!("{complaints}");
    }
    println!("{} facts confirmed", facts.len());
}

#[test]
fn a_wrong_offset_is_caught() {
    let wrong = [("offsetof(struct ibv_sge, lkey)".to_owned(), 8)];
    let complaints = confirm("wrong.c", &wrong).unwrap_err();
    assert!(complaints.contains("Rust says"), "{complaints}");
}
