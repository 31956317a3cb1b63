#!/bin/bash
# Checks the build that links through rdma-sys. Its layouts must agree with ours, and it must pass the
# selftest on Soft-RoCE as the usual build does. It runs on Linux 6.12, which has more verbs.
set -euo pipefail
cd "$(dirname "$0")/.."

build=(--locked -p softverbs-cli -p softverbs-hw --features softverbs-cli/rdma-sys)
timeout 600 cargo build -q "${build[@]}" --bin softverbs
# The next build without the feature replaces target/debug/softverbs.
linked=target/debug/softverbs-rdma-sys
cp target/debug/softverbs "$linked"
timeout 300 cargo test -q "${build[@]}" --test rdma_sys

needed=$(readelf --dynamic "$linked")
[[ $needed == *libibverbs.so.1* && $needed == *librdmacm.so.1* ]] ||
    { echo "$linked does not link both libraries" >&2; exit 1; }
exec scripts/ci-selftest.sh -k 6.12 "$linked"
