//! Versioned symbols.
//!
//! A `#[no_mangle]` function cannot be given a version, and `dlvsym` would not find it. So each
//! export is a jump that the assembler labels with its name and version.

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {target}"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {target}"
    };
}

/// Exports `target` as `name`, under one default version and any number of others.
macro_rules! symbol {
    ($name:ident, $target:path, $default:literal $(, $other:literal)*) => {
        std::arch::global_asm!(
            symbol!(@entry $name, "@@", $default),
            $(symbol!(@entry $name, "@", $other),)*
            target = sym $target,
        );
    };
    (@entry $name:ident, $at:literal, $node:literal) => {
        concat!(
            ".pushsection .text\n.p2align 2\n",
            ".globl ", stringify!($name), ".", $node, "\n",
            ".type ", stringify!($name), ".", $node, ", %function\n",
            stringify!($name), ".", $node, ": ", jump!(), "\n",
            ".symver ", stringify!($name), ".", $node, ", ", stringify!($name), $at, $node,
            ", remove\n.popsection",
        )
    };
}

/// Exports functions under their own names, in the version node written before them.
macro_rules! export {
    ($($node:literal: $($name:ident),+;)+) => {
        $($(symbol!($name, $name, $node);)+)+
    };
}

/// Exports a function in the node that drivers bind to, which each release may rename.
macro_rules! export_private {
    ($name:ident, $target:path) => {
        symbol!(
            $name,
            $target,
            "IBVERBS_PRIVATE_34",
            "IBVERBS_PRIVATE_57",
            "IBVERBS_PRIVATE_59",
            "IBVERBS_PRIVATE_64",
            "IBVERBS_PRIVATE_65"
        );
    };
}

/// Fills slots of a C table of function pointers.
macro_rules! slots {
    ($table:expr; $($slot:ident = $function:expr),+ $(,)?) => {$(
        // SAFETY: the function has the slot's C signature, except that it declares pointers as
        // `Ptr`, `Out` or an optional reference, which have the same ABI.
        #[allow(clippy::missing_transmute_annotations)]
        let function = unsafe { std::mem::transmute($function as *const ()) };
        $table.$slot = function;
    )+};
}
