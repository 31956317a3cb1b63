#!/bin/bash
# `softverbs fuzz` replays in another process, Soft-RoCE agrees with the models, and the
# coverage-guided targets compile.
#
# usage: scripts/ci-fuzz.sh [RUNS]    the runs on Soft-RoCE (default 100)
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build -q --locked -p softverbs-cli
binary=$PWD/target/debug/softverbs

first=$("$binary" fuzz --seed 5000 --runs 500)
echo "$first"
[[ $(tail -n 1 <<<"$first") =~ ^trace\ [0-9a-f]{16}$ ]] || { echo "there is no trace line" >&2; exit 1; }
[[ $("$binary" fuzz --seed 5000 --runs 500) == "$first" ]] || { echo "the replay differs" >&2; exit 1; }

cargo test -q --locked --features proptest --doc fuzzing

# With one CPU the guest's kernel does its work whenever the command sleeps.
scripts/rxe-vm -c 1 -t 3000 "$binary" fuzz --backend hw --runs "${1:-100}"

cargo fmt --manifest-path fuzz/Cargo.toml --check
# Without its default feature, libfuzzer-sys does not compile libFuzzer.
cargo check -q --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features
