#!/bin/bash
# Run the 200 tests of tests/parallel_networks.rs again and again, all at once, with every core busy.
#
# usage: scripts/parallel-networks.sh [ROUNDS]    20 by default; needs cargo-nextest
#
# Each round runs them as 200 threads of one process (cargo test), then as 200 processes (nextest).
set -euo pipefail
cd "$(dirname "$0")/.."

rounds=${1:-20}
[[ $rounds =~ ^[1-9][0-9]*$ ]] || { echo "ROUNDS must be a positive number, not '$rounds'" >&2; exit 2; }
cargo nextest --version >/dev/null 2>&1 || { echo "cargo-nextest is not installed" >&2; exit 2; }
target=(--locked -p softverbs --test parallel_networks)
cargo test -q "${target[@]}" --no-run

# 200 networks in one process have about 5,000 descriptors open.
ulimit -Sn "$(ulimit -Hn)"
log=$(mktemp)
spinners=()
trap 'kill "${spinners[@]}"; rm -f "$log"' EXIT
for _ in $(seq "$(nproc)"); do
    while :; do :; done &
    spinners+=($!)
done

# run NAME COMMAND [ARG...]
run() {
    local name=$1 start=$SECONDS
    shift
    if ! timeout 600 "$@" >"$log" 2>&1 || ! grep -q '200 passed' "$log"; then
        cat "$log"
        echo "round $round failed under $name" >&2
        exit 1
    fi
    echo "round $round: 200 passed under $name in $((SECONDS - start)) s"
}

for round in $(seq "$rounds"); do
    run 'cargo test' cargo test "${target[@]}" -- --test-threads 200
    run nextest cargo nextest run "${target[@]}" --test-threads 200 --color never
done
