//! How this server's types read their binary form.

use pgrx::pg_sys::{self, FmgrInfo, Oid};

use crate::pg::{memory, transaction};

/// Whether the type reads a text that is sent in binary as it reads that text itself.
pub fn receives_text(data_type: Oid) -> bool {
    assert!(transaction::is_active());
    if is_enum(data_type) || [pg_sys::TEXTOID, pg_sys::VARCHAROID].contains(&data_type) {
        return true;
    }
    // SAFETY: there is a transaction. The functions are only looked up, and a type or a function
    // that does not exist raises an error.
    memory::scratch(|| unsafe {
        let address = |function: Oid| {
            let mut info = FmgrInfo::default();
            pg_sys::fmgr_info(function, &mut info);
            info.fn_addr.map(|address| address as usize)
        };
        let uses = |selector, built_in: u32| {
            let (mut length, mut by_value, mut align, mut delimiter) = Default::default();
            let (mut parameter, mut function) = Default::default();
            pg_sys::get_type_io_data(
                data_type,
                selector,
                &mut length,
                &mut by_value,
                &mut align,
                &mut delimiter,
                &mut parameter,
                &mut function,
            );
            function != pg_sys::InvalidOid && address(function) == address(built_in.into())
        };
        uses(pg_sys::IOFuncSelector::IOFunc_input, pg_sys::F_TEXTIN)
            && uses(pg_sys::IOFuncSelector::IOFunc_receive, pg_sys::F_TEXTRECV)
    })
}

/// An array's binary form names its elements' type, which the server overlooks unless that is built
/// in.
pub fn is_array_of_enum(data_type: Oid) -> bool {
    assert!(transaction::is_active());
    // SAFETY: there is a transaction, and a type that does not exist has no element.
    is_enum(unsafe { pg_sys::get_element_type(data_type) })
}

fn is_enum(data_type: Oid) -> bool {
    // SAFETY: the callers are in a transaction, and a type that does not exist is no enum.
    unsafe { pg_sys::type_is_enum(data_type) }
}
