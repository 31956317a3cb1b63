#!/bin/bash
# The conformance suite on the kernel's Soft-RoCE, held against scripts/soft-roce.pinned.
#
# usage: scripts/ci-selftest.sh [--pin] [BINARY]
#   --pin    write the list from this run
#   BINARY   a softverbs command inside this tree (default: build target/debug/softverbs)
#
# No case may fail, each that is pinned as passing must pass, and each that is pinned as a
# deviation must still deviate.
set -euo pipefail
cd "$(dirname "$0")/.."
export LC_ALL=C

pinned=scripts/soft-roce.pinned least=120 pin=false
if [[ ${1:-} == --pin ]]; then
    pin=true
    shift
fi
(($#)) || cargo build -q --locked -p softverbs-cli
binary=$(realpath -e "${1:-target/debug/softverbs}")

log=$(mktemp) results=$(mktemp)
trap 'rm -f "$log" "$results"' EXIT

# The guest's interface is a dummy, so the IPv6 address that some cases need reaches nobody.
# shellcheck disable=SC2016  # $0 is the guest shell's
scripts/rxe-vm -t 840 sh -c 'ip address add 2001:db8::1/64 dev eth0 && exec "$0" selftest --backend hw' \
    "$binary" | tee "$log" | grep --line-buffered -v ' \.\.\. ok$'

sed -nE 's/^\[.{1,9}\] (\S+) \.\.\. ok$/passes \1/p
    s/^\[.{1,9}\] (\S+) \.\.\. skipped: Soft-RoCE deviates.*/deviates \1/p' "$log" | sort >"$results"
if $pin; then cp "$results" "$pinned"; fi

passed=$(grep -c '^passes ' "$results")
((passed >= least)) || { echo "only $passed cases passed; at least $least must" >&2; exit 1; }
lost=$(comm -23 "$pinned" "$results")
[[ -z $lost ]] || { printf '%s\n' "pinned in $pinned, but not so in this run:" "$lost" >&2; exit 1; }
echo "all $(wc -l <"$pinned") pinned results hold; $(comm -13 "$pinned" "$results" | wc -l) are not pinned"
