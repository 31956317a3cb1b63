//! Embeds the shared library of a dependency, because `cargo install` installs only binaries.
//!
//! Cargo builds a dependency's `cdylib` beside its `rlib`, under a name with a hash in it, before
//! it compiles a binary. Stable Cargo gives that name only to the compiler, in `--extern`, and a
//! procedural macro runs inside the compiler. So the library is compiled once, like any other.

use std::path::Path;
use std::{env, fs};

use proc_macro::TokenStream;

/// Expands to the bytes of the named dependency's shared library, as a `&'static [u8]`.
///
/// The slice is empty when the compiler generates no code, as under `cargo check`.
#[proc_macro]
pub fn include_cdylib(dependency: TokenStream) -> TokenStream {
    let prefix = format!("{dependency}=");
    let args: Vec<String> =
        env::args_os().flat_map(|arg| expand(arg.to_string_lossy().into_owned())).collect();
    let links = args.iter().any(|arg| arg.starts_with("--emit=") && arg.contains("link"));
    let code = match args.iter().find_map(|arg| arg.strip_prefix(&prefix)) {
        _ if !links => "&[]".to_owned(),
        Some(rlib) => {
            let library = Path::new(rlib).with_extension("so");
            format!("include_bytes!({:?})", std::path::absolute(&library).unwrap_or(library))
        }
        None => format!("compile_error!(\"{dependency} is not a dependency of this crate\")"),
    };
    code.parse().expect("each arm is an expression")
}

/// Replaces an `@FILE` argument with the arguments in that file.
fn expand(arg: String) -> Vec<String> {
    match arg.strip_prefix('@').map(fs::read_to_string) {
        Some(Ok(lines)) => lines.lines().map(str::to_owned).collect(),
        _ => vec![arg],
    }
}
