//! Converts single fields, and has the macro that pairs the fields of two structures.

use std::ffi::{c_char, c_int};

use softverbs_api::*;

use crate::c::ibv_gid;

/// A value that C stores as a `C`.
pub(super) trait Field<C> {
    fn to_c(&self) -> C;
    fn from_c(c: &C) -> Self;
}

/// Implements [`Field`] from a function for each direction.
macro_rules! fields {
    ($($rust:ty as $c:ty: $to:expr, $from:expr;)*) => {$(
        impl Field<$c> for $rust {
            #[inline]
            fn to_c(&self) -> $c {
                let to: fn($rust) -> $c = $to;
                to(*self)
            }

            #[inline]
            fn from_c(c: &$c) -> Self {
                let from: fn($c) -> $rust = $from;
                from(*c)
            }
        }
    )*};
}

/// Implements `From` both ways, and [`Field`], from one list of `rust_field: c_field` pairs.
///
/// The two closures convert the fields that are not plain pairs.
macro_rules! paired {
    ($rust:ty = $blank:expr, $c:ty { $($field:ident: $($member:ident).+,)* } $($to:expr, $from:expr,)?) => {
        impl From<&$rust> for $c {
            #[inline]
            fn from(rust: &$rust) -> Self {
                let mut c = Self::default();
                $(c.$($member).+ = rust.$field.to_c();)*
                $(let rest: fn(&$rust, &mut $c) = $to; rest(rust, &mut c);)?
                c
            }
        }

        impl From<&$c> for $rust {
            #[inline]
            fn from(c: &$c) -> Self {
                let mut rust: Self = $blank;
                $(rust.$field = Field::from_c(&c.$($member).+);)*
                $(let rest: fn(&$c, &mut $rust) = $from; rest(c, &mut rust);)?
                rust
            }
        }

        impl Field<$c> for $rust {
            fn to_c(&self) -> $c {
                self.into()
            }

            fn from_c(c: &$c) -> Self {
                c.into()
            }
        }
    };
}

fields! {
    u8 as u8: |r| r, |c| c;
    u16 as u16: |r| r, |c| c;
    u32 as u32: |r| r, |c| c;
    u64 as u64: |r| r, |c| c;
    u8 as u32: u32::from, |c| c.try_into().unwrap_or(u8::MAX);
    u32 as c_int: |r| r.try_into().unwrap_or(c_int::MAX), |c| c.try_into().unwrap_or(0);
    bool as u8: u8::from, |c| c != 0;
    Gid as ibv_gid: |r| (&r).into(), |c| (&c).into();
    Mtu as u32: |r| r as u32, |c| Mtu::from_code(c).unwrap_or_default();
    AtomicCap as u32: |r| r.0, AtomicCap;
    GidType as u32: |r| r.0, GidType;
    LinkLayer as u8: |r| r.0, LinkLayer;
    MigState as u32: |r| r.0, MigState;
    PortState as u32: |r| r.0, PortState;
    WcOpcode as u32: |r| r.0, WcOpcode;
    WcStatus as u32: |r| r.0, WcStatus;
    Access as u32: |r| r.bits(), Access::from_bits_retain;
    OdpOps as u32: |r| r.bits(), OdpOps::from_bits_retain;
    WcFlags as u32: |r| r.bits(), WcFlags::from_bits_retain;
}

impl From<&Gid> for ibv_gid {
    fn from(gid: &Gid) -> Self {
        Self { raw: gid.0 }
    }
}

impl From<&ibv_gid> for Gid {
    fn from(gid: &ibv_gid) -> Self {
        Self(gid.raw)
    }
}

/// Returns the text in a C character array, up to its NUL or its end.
pub fn read_text(chars: &[c_char]) -> String {
    let bytes = chars.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}

/// Returns `text` as a C character array, cut to leave room for a NUL.
pub fn write_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut chars = [0; N];
    for (c, byte) in chars.iter_mut().take(N.saturating_sub(1)).zip(text.bytes()) {
        *c = c_char::from_ne_bytes([byte]);
    }
    chars
}
