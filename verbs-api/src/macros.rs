//! Declarations that many types share.

/// A code that a device may extend: a number with named constants, so unknown values survive.
macro_rules! open_enum {
    ($(#[$meta:meta])* $name:ident($int:ty) { $($(#[$doc:meta])* $item:ident = $value:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $int);

        impl $name {
            $($(#[$doc])* pub const $item: Self = Self($value);)*

            /// The constant's name, or `None` for a value that this version does not know.
            pub const fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$item => Some(stringify!($item)),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self.name() {
                    Some(name) => f.pad(name),
                    None => write!(f, "{}({})", stringify!($name), self.0),
                }
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// Chainable setters, each named after its field. `some` marks fields that are `Option`s, and
/// `cloned` those that are `Option`s of a handle.
macro_rules! setters {
    (cloned $($field:ident: $ty:ty),* $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, value: &$ty) -> Self {
            self.$field = Some(value.clone());
            self
        }
    )*};
    (some $($field:ident: $ty:ty),* $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, value: $ty) -> Self {
            self.$field = Some(value);
            self
        }
    )*};
    ($($field:ident: $ty:ty),* $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, value: $ty) -> Self {
            self.$field = value;
            self
        }
    )*};
}

/// A set of flags whose bits are those of the C library.
macro_rules! flags {
    ($(#[$meta:meta])* $name:ident($int:ty) { $($(#[$($doc:tt)*])* $item:ident = $value:expr,)* }) => {
        bitflags::bitflags! {
            $(#[$meta])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            pub struct $name: $int {
                $($(#[$($doc)*])* const $item = $value;)*
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                if self.is_empty() { f.write_str("none") } else { bitflags::parser::to_writer(self, f) }
            }
        }
    };
}

/// `Debug`, and equality by identity, for a wrapper of an `Arc`. Shows the named inner fields.
macro_rules! object {
    ($name:ident: $($field:ident),*) => {
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))
                    $(.field(stringify!($field), &self.0.$field))*
                    .finish_non_exhaustive()
            }
        }

        /// Handles are equal if they are clones of one another.
        impl PartialEq for $name {
            #[inline]
            fn eq(&self, other: &Self) -> bool {
                std::sync::Arc::ptr_eq(&self.0, &other.0)
            }
        }

        impl Eq for $name {}
    };
}

/// An `EINVAL` of a verb, with a formatted explanation.
macro_rules! invalid {
    ($verb:expr, $($why:tt)*) => {
        $crate::Error::new($crate::ErrorKind::InvalidInput, format!($($why)*)).in_verb($verb)
    };
}
