//! Macros for declarations that many types share.

/// Declares a numeric code with named constants. Unlike an `enum`, it can hold a value that a
/// device reports and this version does not know.
macro_rules! open_enum {
    ($(#[$meta:meta])* $name:ident($int:ty) { $($(#[$doc:meta])* $item:ident = $value:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $int);

        impl $name {
            $($(#[$doc])* pub const $item: Self = Self($value);)*

            /// Returns the constant's name, or `None` if this version does not know the value.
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

/// Declares chainable setters, each named after its field. The prefix `some` is for `Option`
/// fields, `cloned` for `Option` fields that hold a handle, and `bytes` for a `Vec<u8>`.
macro_rules! setters {
    (bytes $field:ident) => {
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, bytes: impl AsRef<[u8]>) -> Self {
            self.$field = bytes.as_ref().to_vec();
            self
        }
    };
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

/// Implements `Debug` and equality by identity for a wrapper around an `Arc`. `Debug` prints the
/// listed fields of the inner value.
macro_rules! object {
    ($name:ident: $($field:ident),*) => {
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))
                    $(.field(stringify!($field), &self.0.$field))*
                    .finish_non_exhaustive()
            }
        }

        /// Two handles are equal if one is a clone of the other.
        impl PartialEq for $name {
            #[inline]
            fn eq(&self, other: &Self) -> bool {
                std::sync::Arc::ptr_eq(&self.0, &other.0)
            }
        }

        impl Eq for $name {}
    };
}

/// Builds an `EINVAL` error for the given verb, with a formatted explanation.
macro_rules! invalid {
    ($verb:expr, $($why:tt)*) => {
        $crate::Error::new($crate::ErrorKind::InvalidInput, format!($($why)*)).in_verb($verb)
    };
}
