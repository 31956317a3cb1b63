#!/bin/bash
# The tests of the safe layer's memory rules, under valgrind. Some of them leak on purpose.
set -euo pipefail
cd "$(dirname "$0")/.."

runner="target.'cfg(all())'.runner=['valgrind', '-q', '--error-exitcode=1', '--fair-sched=yes']"
check() { cargo test --locked --workspace --config "$runner" "$@"; }

check --test memory
check --test misuse -- adopted_memory a_submit_that_panics a_raw_list
check --test tokio -- a_wait_that_is_cancelled_dropped a_reset_ends a_half_filled a_qp_that_is_dropped
check --test conformance memory::safe::
