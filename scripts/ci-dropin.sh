#!/bin/bash
# Unmodified RDMA programs under `softverbs run`. Needs root.
set -euo pipefail
cd "$(dirname "$0")/.."

# With --workspace the features, and so the artefacts, are those of the test step.
cargo build -q --locked --workspace --bin softverbs
status=0
scripts/ci-dropin.py target/debug/softverbs || status=1
scripts/ci-dropin-wire.sh target/debug/softverbs || status=1
exit $status
