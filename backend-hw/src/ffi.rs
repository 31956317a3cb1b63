//! Helpers for the C objects: pointers to them, and the extended verbs that a driver fills in.

use softverbs_abi::c::{VERBS_ABI_IS_EXTENDED, ibv_context, verbs_context};

/// Returns the extended verb `$name` of the open context `$context`, if its driver has it.
macro_rules! extended {
    ($context:expr, $name:ident) => {{
        use softverbs_abi::c::verbs_context;
        let slot = std::mem::offset_of!(verbs_context, $name);
        $crate::ffi::extension($context, slot).and_then(|table| (*table).$name)
    }};
}

/// Returns the table in front of `context`, if there is one and it has the entry at offset `slot`.
///
/// The table grows at its front, so an older library's table lacks the first entries of ours.
///
/// # Safety
///
/// `context` is open.
pub(crate) unsafe fn extension(
    context: *mut ibv_context,
    slot: usize,
) -> Option<*mut verbs_context> {
    let table = context.wrapping_byte_sub(std::mem::offset_of!(verbs_context, context));
    let table = table.cast::<verbs_context>();
    // SAFETY: the marker says that the context ends a table, and `sz` is next to the context.
    let reaches = unsafe {
        (*context).abi_compat == VERBS_ABI_IS_EXTENDED
            && (*table).sz >= size_of::<verbs_context>() - slot
    };
    reaches.then_some(table)
}

/// A pointer to an object of libibverbs or librdmacm.
pub(crate) struct Ptr<T>(pub *mut T);

// SAFETY: both libraries let any thread use their objects.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: both libraries take their own locks.
unsafe impl<T> Sync for Ptr<T> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_in_front_of_a_short_table_is_absent() {
        unsafe extern "C" fn close(_: *mut softverbs_abi::c::ibv_xrcd) -> i32 {
            0
        }
        let mut table = verbs_context { close_xrcd: Some(close), ..Default::default() };
        let needed = size_of::<verbs_context>() - std::mem::offset_of!(verbs_context, close_xrcd);
        let mut has_it = |marker, sz| {
            (table.context.abi_compat, table.sz) = (marker, sz);
            let table = &raw mut table;
            // SAFETY: the context is the end of a whole table.
            unsafe { extended!(&raw mut (*table).context, close_xrcd) }.is_some()
        };
        assert!(has_it(VERBS_ABI_IS_EXTENDED, needed));
        assert!(!has_it(VERBS_ABI_IS_EXTENDED, needed - 1));
        assert!(!has_it(std::ptr::without_provenance_mut(u32::MAX as usize), needed));
    }
}
