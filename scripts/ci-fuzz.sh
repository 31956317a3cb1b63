#!/bin/bash
# Checks that `softverbs fuzz` replays in another process, that Soft-RoCE agrees with the models on
# Linux 6.1 and 6.12, and that the coverage-guided targets compile.
#
# usage: scripts/ci-fuzz.sh [RUNS]    the number of seeds for each kernel (default 100)
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build -q --locked -p softverbs-cli
binary=$PWD/target/debug/softverbs

first=$(timeout 300 "$binary" fuzz --seed 5000 --runs 500)
echo "$first"
[[ $(tail -n 1 <<<"$first") =~ ^trace\ [0-9a-f]{16}$ ]] || { echo "there is no trace line" >&2; exit 1; }
[[ $(timeout 300 "$binary" fuzz --seed 5000 --runs 500) == "$first" ]] || { echo "the replay differs" >&2; exit 1; }

cargo test -q --locked --features proptest --doc fuzzing

# Soft-RoCE orders its work across QPs only on one CPU, and the QP machine's barrier relies on that.
runs=${1:-100}
for kernel in 6.1 6.12; do
    scripts/rxe-vm -k "$kernel" -c 1 -t $((300 + 5 * runs)) "$binary" fuzz --backend hw --runs "$runs"
done

cargo fmt --manifest-path fuzz/Cargo.toml --check
# Without its default feature, libfuzzer-sys does not compile libFuzzer.
cargo check -q --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features
