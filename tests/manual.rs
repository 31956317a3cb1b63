//! Keeps the manual in step with the code.

use std::fs;
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn files(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(root().join(directory)).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(path) } else { vec![path] }).collect()
}

/// Returns the text between each `open` and the next `close`.
fn between<'a>(text: &'a str, open: &'a str, close: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(open).skip(1).filter_map(move |rest| Some(rest.split_once(close)?.0))
}

#[test]
fn each_page_with_rust_in_it_is_a_doctest() {
    let listed = read("src/manual.rs");
    for page in files("docs").into_iter().filter(|page| read(page).contains("```rust")) {
        let name = page.strip_prefix(root()).unwrap().display();
        assert!(listed.contains(&format!("\"{name}\"")), "add {name} to src/manual.rs");
    }
}

#[test]
fn the_readme_shows_the_first_example() {
    let (readme, example) = (read("README.md"), read("examples/hello.rs"));
    let shown = between(&readme, "```rust\n", "```").next().unwrap();
    assert!(shown.contains("fn main") && example.ends_with(shown));
}

#[test]
fn the_look_up_table_has_each_alias_and_names_only_what_exists() {
    let table = read("docs/lookup.md");
    let safe_layer =
        files("verbs-api/src").into_iter().filter(|it| !it.parent().unwrap().ends_with("raw"));
    let source: String = safe_layer.map(read).collect();
    for item in between(&source, "#[doc(alias", "{") {
        let item = item.split(';').next().unwrap();
        for alias in between(item, "= \"", "\"").filter(|_| item.contains(" fn ")) {
            let frees = ["destroy", "dealloc", "dereg", "free", "close"];
            let exempt = frees.iter().any(|word| alias.contains(word));
            assert!(exempt || table.contains(&format!("`{alias}`")), "the table lacks {alias}");
        }
    }
    for (owner, method) in table.split('`').filter_map(|code| code.split_once("::")) {
        let owns = |block: &str| {
            let declares = ["(", "<"].iter().any(|it| block.contains(&format!("fn {method}{it}")));
            declares && block.lines().next().unwrap().split([' ', '<']).any(|word| word == owner)
        };
        assert!(between(&source, "\nimpl", "\n}\n").any(owns), "there is no {owner}::{method}");
    }
}
