//! Reading a connection string, as libpq does.

use super::connection::libpq;
use crate::error::{Error, Result, failure};
use crate::pg::text;
use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

/// libpq's `PQconninfoOption`.
#[repr(C)]
struct ConnectionOption {
    keyword: *const c_char,
    _environment_and_default: [*const c_char; 2],
    value: *const c_char,
    _label_and_style: [*const c_char; 2],
    _size: c_int,
}

/// Checks a connection string's syntax, and that it holds a password if it must.
pub fn check_connection_string(conninfo: &str, needs_password: bool) -> Result<()> {
    let options = parse_connection_string(conninfo)?;
    let is_password =
        |(keyword, value): &(String, String)| keyword == "password" && !value.is_empty();
    if needs_password && !options.iter().any(is_password) {
        return Err(password_required());
    }
    Ok(())
}

/// The keywords that a connection string sets, with their values.
pub fn parse_connection_string(conninfo: &str) -> Result<Vec<(String, String)>> {
    type Parse = unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> *mut ConnectionOption;
    let conninfo = text::to_server_c(conninfo)?;
    let mut found = Vec::new();
    // SAFETY: the types are libpq's. The options end at a null keyword, and are freed after they
    // are read.
    unsafe {
        let options = libpq::<Parse>(c"PQconninfoParse")(conninfo.as_ptr(), null_mut());
        if options.is_null() {
            // libpq's own message quotes the string, password and all.
            let hint =
                "Use keyword=value pairs, as in host=db1 dbname=shop, or a postgresql:// URI.";
            return Err(failure!(
                ERRCODE_SYNTAX_ERROR,
                hint,
                "invalid connection string syntax"
            ));
        }
        for option in (0..)
            .map(|at| &*options.add(at))
            .take_while(|option| !option.keyword.is_null())
        {
            found
                .extend(text::from_server_c(option.keyword).zip(text::from_server_c(option.value)));
        }
        libpq::<unsafe extern "C" fn(*mut ConnectionOption)>(c"PQconninfoFree")(options);
    }
    Ok(found)
}

pub(super) fn password_required() -> Error {
    let hint = "A role that is no superuser must put a password in the connection string, and the provider must ask for it.";
    failure!(
        ERRCODE_S_R_E_PROHIBITED_SQL_STATEMENT_ATTEMPTED,
        hint,
        "password is required"
    )
}
