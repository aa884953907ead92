//! Rust's strings are UTF-8, and the server's are in the database's encoding.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_int};

use pgrx::PgSqlErrorCode::{ERRCODE_CHARACTER_NOT_IN_REPERTOIRE, ERRCODE_PROGRAM_LIMIT_EXCEEDED};
use pgrx::pg_sys::{self, pg_enc};

use super::{plain, transaction};
use crate::error::{Error, Report, Result};

const UTF8: c_int = pg_enc::PG_UTF8 as c_int;

pub fn database_encoding() -> c_int {
    plain::GetDatabaseEncoding()
}

/// Whether text passes between Rust and this database unchanged.
fn passes_unchanged(bytes: &[u8]) -> bool {
    bytes.is_ascii() || [UTF8, pg_enc::PG_SQL_ASCII as c_int].contains(&database_encoding())
}

/// Raises an error for a character that the other encoding lacks.
fn convert(bytes: &[u8], from: c_int, to: c_int) -> Vec<u8> {
    let Ok(length) = c_int::try_from(bytes.len()) else {
        Error::from(Report::new(
            ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            "the string is too long",
        ))
        .raise()
    };
    let run = || {
        // SAFETY: the source is only read. The result is the source, or a new string with a
        // terminator.
        super::memory::scratch(|| unsafe {
            let converted =
                pg_sys::pg_do_encoding_conversion(bytes.as_ptr().cast_mut(), length, from, to);
            if converted.cast_const() == bytes.as_ptr() {
                bytes
            } else {
                CStr::from_ptr(converted.cast()).to_bytes()
            }
            .to_vec()
        })
    };
    // The conversion is looked up in the catalog.
    transaction::ensure(|| Ok(run())).unwrap_or_else(|error| error.raise())
}

pub fn to_server(text: &str) -> Cow<'_, [u8]> {
    let bytes = text.as_bytes();
    if passes_unchanged(bytes) {
        bytes.into()
    } else {
        convert(bytes, UTF8, database_encoding()).into()
    }
}

pub fn to_server_c(text: &str) -> Result<CString> {
    CString::new(to_server(text)).map_err(|_| {
        Report::new(
            ERRCODE_CHARACTER_NOT_IN_REPERTOIRE,
            "text cannot hold a zero byte",
        )
        .into()
    })
}

pub fn from_server(bytes: &[u8]) -> Cow<'_, str> {
    if passes_unchanged(bytes) {
        return String::from_utf8_lossy(bytes);
    }
    String::from_utf8_lossy(&convert(bytes, database_encoding(), UTF8))
        .into_owned()
        .into()
}

/// # Safety
/// `text` must be null or point to a string with a terminator.
pub unsafe fn from_server_c(text: *const c_char) -> Option<String> {
    // SAFETY: by the caller's promise.
    (!text.is_null()).then(|| from_server(unsafe { CStr::from_ptr(text) }.to_bytes()).into_owned())
}

/// For an error's text, where a second error would hide the first: converts what it can, and puts
/// `?` for the rest.
pub fn convert_lossily(bytes: &[u8], to_server: bool) -> Vec<u8> {
    let (from, to) = if to_server {
        (UTF8, database_encoding())
    } else {
        (database_encoding(), UTF8)
    };
    if passes_unchanged(bytes) {
        return bytes.to_vec();
    }
    // SAFETY: the lookup runs only in a transaction. The buffer has the room that is passed, and
    // the conversion is told to stop at a bad character, not to raise an error.
    unsafe {
        let function = match transaction::is_active() {
            true => pg_sys::FindDefaultConversionProc(from, to),
            false => pg_sys::InvalidOid,
        };
        let (mut converted, mut rest) = (Vec::new(), &bytes[..bytes.len().min(1 << 20)]);
        let mut buffer = vec![0; rest.len() * 4 + 1];
        while let Some(&first) = rest.first() {
            let (source, length, room) = (
                rest.as_ptr().cast_mut(),
                rest.len() as c_int,
                buffer.len() as c_int,
            );
            let used = match function {
                pg_sys::InvalidOid => 0,
                _ => pg_sys::pg_do_encoding_conversion_buf(
                    function,
                    from,
                    to,
                    source,
                    length,
                    buffer.as_mut_ptr(),
                    room,
                    true,
                ),
            };
            if used > 0 {
                converted.extend(buffer.iter().take_while(|&&byte| byte != 0));
            } else {
                converted.push(if first.is_ascii() { first } else { b'?' });
            }
            rest = &rest[used.max(1) as usize..];
        }
        converted
    }
}

/// Makes the client's encoding the database's until it is dropped. Receive and send functions
/// convert between the two.
pub struct Unconverted(Option<c_int>);

impl Unconverted {
    pub fn begin() -> Self {
        let (client, database) = (plain::pg_get_client_encoding(), database_encoding());
        Unconverted(
            (client != database && plain::SetClientEncoding(database) == 0).then_some(client),
        )
    }
}

impl Drop for Unconverted {
    fn drop(&mut self) {
        if let Some(client) = self.0 {
            // That encoding was in use, so its conversion is still prepared, and this cannot fail.
            plain::SetClientEncoding(client);
        }
    }
}
