#!/bin/bash
# The tests of the safe layer's memory rules, under valgrind. Some of them leak on purpose.
set -euo pipefail
cd "$(dirname "$0")/.."

runner="target.'cfg(all())'.runner=['valgrind', '-q', '--error-exitcode=1', '--fair-sched=yes']"
check() { cargo test --locked --workspace --config "$runner" "$@"; }

check --test memory
check --test conformance memory::safe::
