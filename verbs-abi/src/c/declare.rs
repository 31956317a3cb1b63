//! Macros that declare each C item together with its check against the system's headers.

/// Expands to the type of a field that holds a C function or null.
macro_rules! op {
    (($($arg:ty),*) $(-> $ret:ty)?) => { Option<unsafe extern "C" fn($($arg),*) $(-> $ret)?> };
}

/// Declares `struct`, `union` and `const TYPE` blocks.
///
/// `struct NAME in OUTER.MEMBER` names a type that C leaves anonymous, and `field as "c.path"`
/// gives a member's C spelling. Every field type must be valid when all zero.
macro_rules! abi {
    ($($(#[$meta:meta])* $kind:ident $name:ident $(in $outer:ident $(.$member:ident)+)? { $($body:tt)* })*) => {
        $(declare!($(#[$meta])* $kind $name { $($body)* });)*

        #[cfg(feature = "header-check")]
        pub(super) fn module_facts() -> Vec<(String, i128)> {
            [$(facts!($kind $name [$($outer $($member)+)?] { $($body)* })),*].concat()
        }
    };
}

macro_rules! declare {
    (const $ty:ident { $($name:ident = $value:expr,)* }) => {
        $(pub const $name: $ty = $value;)*
    };
    ($(#[$meta:meta])* $kind:ident $name:ident { $($field:ident $(as $c:literal)?: $ty:ty,)* }) => {
        #[repr(C)]
        #[derive(Clone, Copy)]
        $(#[$meta])*
        pub $kind $name {
            $(pub $field: $ty,)*
        }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the fields are integers, raw pointers, optional functions and C
                // aggregates of those, and zero is a value of each.
                unsafe { std::mem::zeroed() }
            }
        }
    };
}

#[cfg(feature = "header-check")]
macro_rules! facts {
    (const $ty:ident [] { $($name:ident = $value:expr,)* }) => {
        vec![$((stringify!($name).to_owned(), $name as i128)),*]
    };
    ($kind:ident $name:ident [] $body:tt) => {
        facts!(@layout $name, concat!(stringify!($kind), " ", stringify!($name)), $body)
    };
    ($kind:ident $name:ident [$outer:ident $($member:ident)+] $body:tt) => {
        facts!(
            @layout $name,
            concat!("__typeof__((*(struct ", stringify!($outer), " *)0)", $(".", stringify!($member),)+ ")"),
            $body
        )
    };
    (@layout $name:ident, $c_type:expr, { $($field:ident $(as $c:literal)?: $ty:ty,)* }) => {
        super::declare::layout_facts(
            $c_type,
            std::alloc::Layout::new::<$name>(),
            &[$(([$($c,)? stringify!($field)][0], std::mem::offset_of!($name, $field), size_of::<$ty>())),*],
        )
    };
}

/// Returns the facts about one type, given the C name, offset and size of each member.
#[cfg(feature = "header-check")]
pub(super) fn layout_facts(
    c_type: &str,
    layout: std::alloc::Layout,
    members: &[(&str, usize, usize)],
) -> Vec<(String, i128)> {
    let mut facts = vec![
        (format!("sizeof({c_type})"), layout.size() as i128),
        (format!("_Alignof({c_type})"), layout.align() as i128),
    ];
    for &(member, offset, size) in members {
        facts.push((format!("offsetof({c_type}, {member})"), offset as i128));
        facts.push((format!("sizeof((({c_type} *)0)->{member})"), size as i128));
    }
    facts
}
