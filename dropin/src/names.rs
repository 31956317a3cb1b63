//! The functions that need no device: names of codes, and link rates.

use std::ffi::{CStr, c_char, c_int};

export! {
    "IBVERBS_1.0": ibv_rate_to_mult, mult_to_ibv_rate;
    "IBVERBS_1.1": ibv_rate_to_mbps, mbps_to_ibv_rate;
    "IBVERBS_1.1": ibv_wc_status_str, ibv_event_type_str, ibv_port_state_str, ibv_node_type_str;
    "RDMACM_1.0": rdma_event_str;
}
export_private!(ibv_wr_opcode_str, ibv_wr_opcode_str);

/// Declares a function that names a code. Programs match on the text, so it is the C libraries'.
macro_rules! names {
    ($function:ident, $unknown:literal, $prefix:literal: $($name:literal)+) => {
        extern "C" fn $function(code: c_int) -> *const c_char {
            const NAMES: &[&str] = &[$(concat!($prefix, $name, "\0")),+];
            const UNKNOWN: &CStr = $unknown;
            let name = usize::try_from(code).ok().and_then(|code| NAMES.get(code));
            name.map_or(UNKNOWN.as_ptr(), |name| name.as_ptr().cast())
        }
    };
}

names! { ibv_wc_status_str, c"unknown", "":
    "success" "local length error" "local QP operation error" "local EE context operation error"
    "local protection error" "Work Request Flushed Error" "memory management operation error"
    "bad response error" "local access error" "remote invalid request error" "remote access error"
    "remote operation error" "transport retry counter exceeded" "RNR retry counter exceeded"
    "local RDD violation error" "remote invalid RD request" "aborted error"
    "invalid EE context number" "invalid EE context state" "fatal error" "response timeout error"
    "general error" "TM error" "TM software rendezvous"
}

names! { ibv_event_type_str, c"unknown", "":
    "CQ error" "local work queue catastrophic error" "invalid request local work queue error"
    "local access violation work queue error" "communication established" "send queue drained"
    "path migrated" "path migration request error" "local catastrophic error" "port active"
    "port error" "LID change" "P_Key change" "SM change" "SRQ catastrophic error"
    "SRQ limit reached" "last WQE reached" "client reregistration" "GID table change" "WQ fatal"
}

names! { ibv_port_state_str, c"unknown", "":
    "no state change (NOP)" "down" "init" "armed" "active" "active defer"
}

names! { ibv_node_type_str, c"unknown", "":
    "unknown" "InfiniBand channel adapter" "InfiniBand switch" "InfiniBand router" "iWARP NIC"
    "usNIC" "usNIC UDP" "unspecified"
}

names! { ibv_wr_opcode_str, c"unknown", "":
    "rdma-write" "rdma-write-with-imm" "send" "send-with-imm" "rdma-read" "atomic-cmp-and-swp"
    "atomic-fetch-and-add" "local-inv" "bind-mw" "send-with-inv" "tso" "driver1" "unknown"
    "unknown" "flush" "atomic-write"
}

names! { rdma_event_str, c"UNKNOWN EVENT", "RDMA_CM_EVENT_":
    "ADDR_RESOLVED" "ADDR_ERROR" "ROUTE_RESOLVED" "ROUTE_ERROR" "CONNECT_REQUEST"
    "CONNECT_RESPONSE" "CONNECT_ERROR" "UNREACHABLE" "REJECTED" "ESTABLISHED" "DISCONNECTED"
    "DEVICE_REMOVAL" "MULTICAST_JOIN" "MULTICAST_ERROR" "ADDR_CHANGE" "TIMEWAIT_EXIT"
    "ADDRINFO_RESOLVED" "ADDRINFO_ERROR" "USER"
}

/// Each `ibv_rate` as a multiple of 2.5 Gbit/s, or -1.
const MULTIPLES: [c_int; 25] = [
    -1, -1, 1, 4, 12, 2, 8, 16, 24, 32, 48, -1, -1, -1, -1, -1, -1, -1, -1, 11, 20, 160, 240, 320,
    480,
];

/// Each `ibv_rate` in Mbit/s, or -1.
const MBPS: [c_int; 25] = [
    -1, -1, 2500, 10_000, 30_000, 5000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_062, 56_250,
    112_500, 168_750, 25_781, 103_125, 206_250, 309_375, 28_125, 53_125, 425_000, 637_500, 850_000,
    1_275_000,
];

fn of_rate(table: &[c_int], rate: c_int) -> c_int {
    usize::try_from(rate).ok().and_then(|rate| table.get(rate).copied()).unwrap_or(-1)
}

/// The rate that has `value` in `table`, or else 0, which is `IBV_RATE_MAX`.
fn to_rate(table: &[c_int], value: c_int) -> c_int {
    table.iter().position(|&known| known == value).unwrap_or(0) as c_int
}

extern "C" fn ibv_rate_to_mult(rate: c_int) -> c_int {
    of_rate(&MULTIPLES, rate)
}

extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    to_rate(&MULTIPLES, multiple)
}

extern "C" fn ibv_rate_to_mbps(rate: c_int) -> c_int {
    of_rate(&MBPS, rate)
}

extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    to_rate(&MBPS, mbps)
}
