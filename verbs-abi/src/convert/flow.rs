//! Converts flow steering rules.

use std::net::{Ipv4Addr, Ipv6Addr};

use softverbs_api::*;

use super::{invalid, unsupported};
use crate::c::*;

/// A header field, which C stores in network byte order as a `C`.
trait Header<C> {
    fn to_wire(self) -> C;
    fn from_wire(c: C) -> Self;
}

macro_rules! headers {
    ($($rust:ty as $c:ty: $to:expr, $from:expr;)*) => {$(
        impl Header<$c> for $rust {
            fn to_wire(self) -> $c {
                $to(self)
            }

            fn from_wire(c: $c) -> Self {
                $from(c)
            }
        }
    )*};
}

headers! {
    u8 as u8: u8::to_be, u8::from_be;
    u16 as u16: u16::to_be, u16::from_be;
    u32 as u32: u32::to_be, u32::from_be;
    [u8; 6] as [u8; 6]: std::convert::identity, std::convert::identity;
    Ipv4Addr as u32: |ip: Ipv4Addr| ip.to_bits().to_be(), |c: u32| c.to_ne_bytes().into();
    Ipv6Addr as [u8; 16]: |ip: Ipv6Addr| ip.octets(), Ipv6Addr::from;
}

fn masked<C, T: Header<C>>(value: C, mask: C) -> Masked<T> {
    Masked { value: T::from_wire(value), mask: T::from_wire(mask) }
}

/// A rule as C lays it out: an `ibv_flow_attr` with its specifications behind it.
#[derive(Debug)]
pub struct FlowRule(Vec<u32>);

impl FlowRule {
    /// Returns the rule, for `ibv_create_flow`.
    pub fn as_mut_ptr(&mut self) -> *mut ibv_flow_attr {
        self.0.as_mut_ptr().cast()
    }

    /// Appends a zeroed `C`. Filling it field by field keeps its padding zero, as the kernel wants.
    ///
    /// # Safety
    ///
    /// `C` is made of integers alone.
    unsafe fn append<C>(&mut self) -> &mut C {
        const { assert!(align_of::<C>() == align_of::<u32>()) };
        let start = self.0.len();
        self.0.resize(start + size_of::<C>() / size_of::<u32>(), 0);
        // SAFETY: the new words have the size and alignment of a `C`, and zero is a value of it.
        unsafe { &mut *self.0[start..].as_mut_ptr().cast() }
    }
}

/// Copies the specification at `at`, whose header says that it has `size` bytes.
///
/// # Safety
///
/// `size` bytes are readable at `at`, and `C` is made of integers alone.
unsafe fn read_sized<C>(at: *const u8, size: u16) -> Result<C> {
    if usize::from(size) < size_of::<C>() {
        return Err(invalid(format!("a specification has {size} of its {} bytes", size_of::<C>())));
    }
    // SAFETY: the caller guarantees `size` bytes, and the check above shows that they hold a `C`.
    Ok(unsafe { at.cast::<C>().read_unaligned() })
}

/// Declares both conversions of [`FlowSpec`] from one list.
macro_rules! specs {
    ($($variant:ident = $code:ident, $c:ty { $($field:ident: $member:ident),* })*) => {
        fn append_spec(rule: &mut FlowRule, spec: &FlowSpec) -> Result<()> {
            match *spec {
                $(FlowSpec::$variant { $($field),* } => {
                    // SAFETY: a specification is made of integers.
                    let c = unsafe { rule.append::<$c>() };
                    (c.type_, c.size) = ($code, size_of::<$c>() as u16);
                    $((c.val.$member, c.mask.$member) = ($field.value.to_wire(), $field.mask.to_wire());)*
                })*
                other => return Err(unsupported(format!("{other:?} has no C form"))),
            }
            Ok(())
        }

        /// Converts one specification from C.
        ///
        /// # Safety
        ///
        /// `header` belongs to a complete specification at `at`.
        unsafe fn read_spec(at: *const u8, header: ibv_flow_spec_hdr) -> Result<FlowSpec> {
            match header.type_ {
                $($code => {
                    // SAFETY: the caller guarantees that the pointer is valid.
                    let c: $c = unsafe { read_sized(at, header.size) }?;
                    Ok(FlowSpec::$variant { $($field: masked(c.val.$member, c.mask.$member)),* })
                })*
                IBV_FLOW_SPEC_IPV4 => {
                    // SAFETY: the caller guarantees that the pointer is valid.
                    let c: ibv_flow_spec_ipv4 = unsafe { read_sized(at, header.size) }?;
                    let src = masked(c.val.src_ip, c.mask.src_ip);
                    let dst = masked(c.val.dst_ip, c.mask.dst_ip);
                    let any = Masked::default();
                    Ok(FlowSpec::Ipv4 { src, dst, proto: any, tos: any, ttl: any, flags: any })
                }
                code => Err(unsupported(format!("flow specification {code:#x} is not supported"))),
            }
        }
    };
}

specs! {
    Eth = IBV_FLOW_SPEC_ETH, ibv_flow_spec_eth {
        dst: dst_mac, src: src_mac, ether_type: ether_type, vlan: vlan_tag
    }
    Ipv4 = IBV_FLOW_SPEC_IPV4_EXT, ibv_flow_spec_ipv4_ext {
        src: src_ip, dst: dst_ip, proto: proto, tos: tos, ttl: ttl, flags: flags
    }
    Ipv6 = IBV_FLOW_SPEC_IPV6, ibv_flow_spec_ipv6 {
        src: src_ip, dst: dst_ip, flow_label: flow_label, next_header: next_hdr,
        traffic_class: traffic_class, hop_limit: hop_limit
    }
    Tcp = IBV_FLOW_SPEC_TCP, ibv_flow_spec_tcp_udp { src_port: src_port, dst_port: dst_port }
    Udp = IBV_FLOW_SPEC_UDP, ibv_flow_spec_tcp_udp { src_port: src_port, dst_port: dst_port }
}

/// Returns the C form of a rule of at most 255 specifications.
pub fn flow_to_c(attr: &FlowAttr) -> Result<FlowRule> {
    let count = u8::try_from(attr.specs.len())
        .map_err(|_| invalid(format!("{} specifications are more than 255", attr.specs.len())))?;
    let mut rule = FlowRule(Vec::new());
    // SAFETY: the head is made of integers.
    let c = unsafe { rule.append::<ibv_flow_attr>() };
    (c.type_, c.num_of_specs) = (IBV_FLOW_ATTR_NORMAL, count);
    (c.port, c.priority) = (attr.port, attr.priority);
    c.flags = u32::from(attr.dont_trap) * IBV_FLOW_ATTR_FLAGS_DONT_TRAP;
    attr.specs.iter().try_for_each(|spec| append_spec(&mut rule, spec))?;
    let size = size_of_val(rule.0.as_slice()) as u16;
    // SAFETY: the rule starts with its head.
    unsafe { (*rule.as_mut_ptr()).size = size };
    Ok(rule)
}

/// Returns a copy of a C rule.
///
/// # Safety
///
/// `attr` points to a head with as many whole specifications behind it as it says.
pub unsafe fn flow_from_c(attr: *const ibv_flow_attr) -> Result<FlowAttr> {
    // SAFETY: the caller guarantees that the pointer is valid.
    let c = unsafe { attr.read_unaligned() };
    if c.type_ != IBV_FLOW_ATTR_NORMAL || c.flags & !IBV_FLOW_ATTR_FLAGS_DONT_TRAP != 0 {
        let why = format!("rules of type {} with flags {:#x} are not supported", c.type_, c.flags);
        return Err(unsupported(why));
    }
    let mut at = attr.wrapping_add(1).cast::<u8>();
    let mut specs = Vec::new();
    for _ in 0..c.num_of_specs {
        // SAFETY: the caller guarantees the specifications, and each starts with a header.
        unsafe {
            let header = at.cast::<ibv_flow_spec_hdr>().read_unaligned();
            specs.push(read_spec(at, header)?);
            at = at.add(header.size.into());
        }
    }
    Ok(FlowAttr::new(c.port, specs).priority(c.priority).dont_trap(c.flags != 0))
}
