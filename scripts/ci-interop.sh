#!/bin/bash
# The emulator against the kernel's Soft-RoCE, on a wire. Needs root.
#
#   emulator (namespace) --veth-- router (namespace) --tap-- Soft-RoCE (guest)
#
# Both ends run tests/interop/peer.rs. They take turns to listen, over IPv4 and IPv6, and then again
# while the router drops 1% of the packets in each direction.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin

peer=target/debug/examples/interop-peer
declare -A address=([emulator4]=198.51.100.1 [emulator6]=2001:db8:1::1 [kernel4]=192.0.2.1 [kernel6]=2001:db8:2::1)

# Each turn is: who listens, the IP version, and the loss in percent.
turns=("emulator 4 0" "kernel 4 0" "emulator 6 0" "kernel 6 0" "emulator 4 1" "kernel 4 1")

# play SIDE DIR HOOK: one side's part in every turn. HOOK is told each turn's loss, before and after.
play() {
    local side=$1 dir=$2 hook=$3 turn listener version loss role
    for turn in "${turns[@]}"; do
        read -r listener version loss <<<"$turn"
        role=connect
        [[ $listener != "$side" ]] || role=listen
        "$hook" before "$loss"
        echo "$side: $role over IPv$version with $loss% loss"
        SOFTVERBS_ADDR=${address[$side$version]} "${enter[@]}" timeout --foreground 300 \
            "$peer" "$role" "${address[$listener$version]}" "$dir/${turn// /-}"
        "$hook" after "$loss"
    done
}

if [[ ${1:-} == --in-guest ]]; then
    ip address add "${address[kernel6]}/64" dev eth0
    ip route add default via 192.0.2.254
    ip -6 route add default via 2001:db8:2::fe
    enter=(env SOFTVERBS_BACKEND=hw)
    play kernel "$2" true
    exit
fi

# With --workspace the features, and so the artefacts, are those of the test step.
timeout 600 cargo build -q --locked --workspace --features softverbs/hw --example interop-peer

end=softverbs-end-$$ router=softverbs-router-$$ guest=''
dir=$(mktemp -d "$PWD/target/interop.XXXXXX")
clean_up() {
    trap '' INT TERM
    [[ -z $guest ]] || { kill "$guest" && wait "$guest"; } 2>/dev/null || true
    ip netns delete "$end" || true
    ip netns delete "$router" || true
    rm -rf "$dir"
}
trap clean_up EXIT

ip netns add "$end"
ip netns add "$router"
ip netns exec "$router" bash -c 'echo 1 | tee /proc/sys/net/ipv{4/ip_forward,6/conf/all/forwarding} >/dev/null
    echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad'
ip -n "$router" -batch - <<EOF
link add wire type veth peer name eth0 netns $end
tuntap add tap0 mode tap
address add 198.51.100.254/24 dev wire
address add 2001:db8:1::fe/64 dev wire nodad
address add 192.0.2.254/24 dev tap0
address add 2001:db8:2::fe/64 dev tap0 nodad
link set wire up
link set tap0 up
EOF
# With one segment per batch the router sees, and drops, single packets.
ip -n "$end" -batch - <<EOF
link set lo up
link set eth0 gso_max_segs 1 up
address add ${address[emulator4]}/24 dev eth0
address add ${address[emulator6]}/64 dev eth0 nodad
route add default via 198.51.100.254
route add default via 2001:db8:1::fe
EOF

nft() { ip netns exec "$router" nft "$@"; }

# Starts the loss before a lossy turn; after it, proves that packets were lost both ways, and ends it.
lose_packets() {
    local when=$1 percent=$2 from dropped
    ((percent)) || return 0
    if [[ $when == before ]]; then
        nft add table inet loss
        nft add chain inet loss forward '{ type filter hook forward priority 0; }'
        for from in wire tap0; do
            nft add counter inet loss "$from"
            nft add rule inet loss forward iifname "$from" udp dport 4791 \
                numgen random mod 100 '<' "$percent" counter name "$from" drop
        done
        return
    fi
    for from in wire tap0; do
        dropped=$(nft list counter inet loss "$from" | awk '$1 == "packets" { print $2 }')
        echo "router: dropped $dropped packets from $from"
        ((dropped > 0))
    done
    nft delete table inet loss
}

scripts/rxe-vm -n "$router:tap0" -i "${address[kernel4]}/24" -t 600 scripts/ci-interop.sh --in-guest "$dir" &
guest=$!
enter=(ip netns exec "$end" env -u SOFTVERBS_NETWORK SOFTVERBS_BACKEND=udp)
play emulator "$dir" lose_packets
wait "$guest"
guest=''
echo "the emulator and Soft-RoCE agreed in all ${#turns[@]} turns"
