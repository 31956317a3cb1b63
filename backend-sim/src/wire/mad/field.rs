//! Fields at fixed bit positions, and the macro that declares a message by them.

/// A value that takes `width` bits at bit offset `at` of a big-endian message.
pub(super) trait Field: Sized {
    const ZERO: Self;
    fn get(bytes: &[u8], at: usize, width: usize) -> Self;
    /// Writes the value into bits that must be zero. Bits of it that do not fit are left out.
    fn put(&self, bytes: &mut [u8], at: usize, width: usize);
}

/// Returns the bytes that a field touches, and how far its last bit is from their end.
#[inline]
fn span(at: usize, width: usize) -> (std::ops::Range<usize>, usize) {
    let end = (at + width).div_ceil(8);
    (at / 8..end, end * 8 - at - width)
}

impl Field for u64 {
    const ZERO: Self = 0;

    #[inline]
    fn get(bytes: &[u8], at: usize, width: usize) -> Self {
        let (range, shift) = span(at, width);
        let word = bytes[range].iter().fold(0, |word, byte| word << 8 | Self::from(*byte));
        word >> shift & Self::MAX >> (64 - width)
    }

    #[inline]
    fn put(&self, bytes: &mut [u8], at: usize, width: usize) {
        let (range, shift) = span(at, width);
        let word = (self & Self::MAX >> (64 - width)) << shift;
        for (byte, bits) in bytes[range].iter_mut().rev().zip(word.to_le_bytes()) {
            *byte |= bits;
        }
    }
}

macro_rules! narrow_fields {
    ($($ty:ty = $zero:expr, $narrow:expr;)*) => {$(
        impl Field for $ty {
            const ZERO: Self = $zero;

            #[inline]
            fn get(bytes: &[u8], at: usize, width: usize) -> Self {
                $narrow(u64::get(bytes, at, width))
            }

            #[inline]
            fn put(&self, bytes: &mut [u8], at: usize, width: usize) {
                u64::from(*self).put(bytes, at, width);
            }
        }
    )*};
}

narrow_fields! {
    bool = false, |word| word != 0;
    u8 = 0, |word| word as u8;
    u16 = 0, |word| word as u16;
    u32 = 0, |word| word as u32;
}

impl<const N: usize> Field for [u8; N] {
    const ZERO: Self = [0; N];

    #[inline]
    fn get(bytes: &[u8], at: usize, _width: usize) -> Self {
        crate::wire::field(bytes, at / 8)
    }

    #[inline]
    fn put(&self, bytes: &mut [u8], at: usize, _width: usize) {
        bytes[at / 8..][..N].copy_from_slice(self);
    }
}

/// Declares structs whose fields read `name: type = (byte, bit, width in bits)`, as the
/// specification's tables do. Bit 0 is the top bit of its byte; what no field covers is reserved.
macro_rules! layouts {
    ($($(#[$meta:meta])* $name:ident {
        $($(#[$doc:meta])* $field:ident: $ty:ty = ($byte:expr, $bit:expr, $width:expr),)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $ty,)*
        }

        impl $name {
            /// The message with every field zero.
            pub const ZERO: Self = Self { $($field: <$ty as Field>::ZERO,)* };

            pub(super) fn read(bytes: &[u8]) -> Self {
                Self { $($field: Field::get(bytes, $byte * 8usize + $bit, $width),)* }
            }

            pub(super) fn write(&self, zeroed: &mut [u8]) {
                $(self.$field.put(zeroed, $byte * 8usize + $bit, $width);)*
            }
        }
    )*};
}
pub(super) use layouts;
