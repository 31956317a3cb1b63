//! The macro that declares flag sets. It is our own so that no other crate's traits become part of
//! the public API.

/// Declares a set of flags whose bit values are those of the C library.
macro_rules! flags {
    ($(#[$meta:meta])* $name:ident($int:ty) { $($(#[$($doc:tt)*])* $item:ident = $value:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name($int);

        impl $name {
            $($(#[$($doc)*])* pub const $item: Self = Self($value);)*

            /// Returns the empty set.
            #[inline]
            pub const fn empty() -> Self {
                Self(0)
            }

            /// Returns the set of all flags that this version knows.
            #[inline]
            pub const fn all() -> Self {
                Self(0 $(| Self::$item.0)*)
            }

            /// Returns the value that the set has in the C API.
            #[inline]
            pub const fn bits(self) -> $int {
                self.0
            }

            /// Converts from the C value. Returns `None` if `bits` has an unknown bit.
            pub const fn from_bits(bits: $int) -> Option<Self> {
                if Self::all().contains(Self(bits)) { Some(Self(bits)) } else { None }
            }

            /// Converts from the C value, and drops unknown bits.
            #[inline]
            pub const fn from_bits_truncate(bits: $int) -> Self {
                Self(bits & Self::all().0)
            }

            /// Converts from the C value, and keeps unknown bits.
            #[inline]
            pub const fn from_bits_retain(bits: $int) -> Self {
                Self(bits)
            }

            /// Returns whether no bit is set.
            #[inline]
            pub const fn is_empty(self) -> bool {
                self.0 == 0
            }

            /// Returns whether every flag of `other` is set.
            #[inline]
            pub const fn contains(self, other: Self) -> bool {
                self.0 & other.0 == other.0
            }

            /// Returns whether any flag of `other` is set.
            #[inline]
            pub const fn intersects(self, other: Self) -> bool {
                self.0 & other.0 != 0
            }

            /// Returns `self | other`. Unlike the operator, this works in constants.
            #[inline]
            #[must_use]
            pub const fn union(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }

            /// Sets the flags of `other` if `on` is true, and clears them otherwise.
            #[inline]
            pub fn set(&mut self, other: Self, on: bool) {
                *self = if on { *self | other } else { *self - other };
            }

            /// Iterates over the known flags that are set.
            pub fn iter(self) -> impl Iterator<Item = Self> {
                self.iter_names().map(|(_, flag)| flag)
            }

            /// Iterates over the known flags that are set, with their names.
            pub fn iter_names(self) -> impl Iterator<Item = (&'static str, Self)> {
                let named = [$((stringify!($item), Self::$item)),*];
                named.into_iter().filter(move |(_, flag)| self.contains(*flag))
            }
        }

        flags!(@operator $name, BitOr::bitor, BitOrAssign::bitor_assign, |a, b| a | b);
        flags!(@operator $name, BitAnd::bitand, BitAndAssign::bitand_assign, |a, b| a & b);
        flags!(@operator $name, BitXor::bitxor, BitXorAssign::bitxor_assign, |a, b| a ^ b);
        flags!(@operator $name, Sub::sub, SubAssign::sub_assign, |a, b| a & !b);

        impl FromIterator<$name> for $name {
            fn from_iter<I: IntoIterator<Item = Self>>(flags: I) -> Self {
                flags.into_iter().fold(Self::empty(), Self::union)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let unnamed = (*self - Self::all()).0;
                let mut parts: Vec<String> = self.iter_names().map(|it| it.0.into()).collect();
                parts.extend((unnamed != 0).then(|| format!("{unnamed:#x}")));
                if parts.is_empty() { f.pad("none") } else { f.pad(&parts.join(" | ")) }
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }
    };
    (@operator $name:ident, $op:ident::$make:ident, $assign:ident::$change:ident, |$a:ident, $b:ident| $bits:expr) => {
        impl std::ops::$op for $name {
            type Output = Self;

            #[inline]
            fn $make(self, other: Self) -> Self {
                let ($a, $b) = (self.0, other.0);
                Self($bits)
            }
        }

        impl std::ops::$assign for $name {
            #[inline]
            fn $change(&mut self, other: Self) {
                *self = std::ops::$op::$make(*self, other);
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use crate::Access as A;

    #[test]
    fn operators_work_on_the_bits() {
        let (left, right) = (A::LOCAL_WRITE | A::REMOTE_READ, A::REMOTE_READ | A::MW_BIND);
        let results = [left | right, left & right, left ^ right, left - right];
        assert_eq!(results.map(A::bits), [21, 4, 17, 1]);
        assert!(left.intersects(right) && !left.contains(right));
        assert_eq!(left.iter().collect::<A>(), left);
    }

    #[test]
    fn a_bit_with_no_name_is_kept_shown_dropped_or_refused() {
        let bits = 5 | 1 << 31;
        assert_eq!(A::from_bits_retain(bits).to_string(), "LOCAL_WRITE | REMOTE_READ | 0x80000000");
        assert_eq!(Some(A::from_bits_truncate(bits)), A::from_bits(5));
        assert_eq!(A::from_bits(bits), None);
        assert_eq!(format!("{:?}", A::empty()), "Access(none)");
    }
}
