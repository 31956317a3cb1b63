#!/bin/bash
# rping under `softverbs run` on a wire, in both roles: against itself in another network namespace,
# and against the kernel's Soft-RoCE in a guest. Needs root.
#
# usage: ci-dropin-wire.sh SOFTVERBS
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
pings=(rping -V -v -C 10 -S 5000)

# serve ADDRESS PORT [PREFIX...]
serve() { timeout 200 "${@:3}" "${pings[@]}" -s -a "$1" -p "$2" | grep -c rdma-ping- | grep -qx 10; }

# call ADDRESS PORT [PREFIX...]: tries again only while the server is not there yet.
call() {
    local output
    until output=$(timeout 100 "${@:3}" "${pings[@]}" -c -a "$1" -p "$2" 2>&1); do
        if [[ $output != *'REJECTED, error 8'* && $output != *UNREACHABLE* ]] || ((SECONDS > 200)); then
            cut -c -160 <<<"$output" >&2
            return 1
        fi
        sleep 0.2
    done
    [[ $output == *rdma-ping-9:* ]]
}

if [[ $1 == --in-guest ]]; then
    serve 192.0.2.1 7002 &
    call 192.0.2.2 7001
    wait $!
    exit
fi

softverbs=$(realpath "$1")
cd "$(dirname "$0")/.."
left=softverbs-left-$$ right=softverbs-right-$$
cache=$(mktemp -d)
clean_up() {
    local space
    for space in "$left" "$right"; do
        ip netns pids "$space" | xargs -r kill 2>/dev/null || true
        ip netns delete "$space" || true
    done
    rm -rf "$cache"
}
trap clean_up EXIT

ip netns add "$left"
ip netns add "$right"
ip -n "$left" -batch - <<EOF
link add eth0 type veth peer name eth0 netns $right
tuntap add tap0 mode tap
address add 198.51.100.1/24 dev eth0
address add 192.0.2.2/24 dev tap0
link set lo up
link set eth0 up
link set tap0 up
EOF
ip -n "$right" -batch - <<EOF
address add 198.51.100.2/24 dev eth0
link set lo up
link set eth0 up
EOF
run=(env "XDG_CACHE_HOME=$cache" "$softverbs" run --quiet --addr)

serve 198.51.100.1 7000 ip netns exec "$left" "${run[@]}" 198.51.100.1 -- &
call 198.51.100.1 7000 ip netns exec "$right" "${run[@]}" 198.51.100.2 --
wait $!
echo "rping between two namespaces: ok"

scripts/rxe-vm -n "$left:tap0" -t 200 scripts/ci-dropin-wire.sh --in-guest &
guest=$!
serve 192.0.2.2 7001 ip netns exec "$left" "${run[@]}" 192.0.2.2 --
echo "rping as the server of Soft-RoCE: ok"
call 192.0.2.1 7002 ip netns exec "$left" "${run[@]}" 192.0.2.2 --
wait "$guest"
echo "rping as the client of Soft-RoCE: ok"
