//! Rust's strings are UTF-8, and the server's are in the database's encoding.

use std::borrow::Cow;
use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int};

use pgrx::PgSqlErrorCode::{
    ERRCODE_CHARACTER_NOT_IN_REPERTOIRE, ERRCODE_PROGRAM_LIMIT_EXCEEDED, ERRCODE_UNDEFINED_FUNCTION,
};
use pgrx::pg_sys::{self, Datum, FmgrInfo, pg_enc};

use super::{plain, stand_ins, transaction};
use crate::error::{Error, Report, Result};

const UTF8: c_int = pg_enc::PG_UTF8 as c_int;

pub fn database_encoding() -> c_int {
    plain::GetDatabaseEncoding()
}

/// Whether text passes between Rust and this database unchanged.
fn passes_unchanged(bytes: &[u8]) -> bool {
    bytes.is_ascii() || needs_no_conversion(database_encoding())
}

fn needs_no_conversion(encoding: c_int) -> bool {
    [UTF8, pg_enc::PG_SQL_ASCII as c_int].contains(&encoding)
}

/// No character takes more than this many times its bytes in another encoding
/// (`MAX_CONVERSION_GROWTH`).
const MOST_GROWTH: usize = 4;

/// One direction between UTF-8 and the database's encoding.
#[derive(Clone, Copy)]
struct Conversion {
    from: c_int,
    to: c_int,
    function: *mut FmgrInfo,
}

#[derive(Clone, Copy, Default)]
struct Conversions {
    to_server: Option<Conversion>,
    from_server: Option<Conversion>,
}

thread_local! {
    static CONVERSIONS: Cell<Option<Conversions>> = const { Cell::new(None) };
}

/// Finding a conversion reads the catalog, but workers also convert text between transactions. So
/// this finds both while a transaction is open, and keeps them for the life of the process.
pub fn prepare_conversions() {
    if CONVERSIONS.get().is_none() && transaction::is_active() {
        let database = database_encoding();
        let found = if needs_no_conversion(database) {
            Conversions::default()
        } else {
            Conversions {
                to_server: Conversion::look_up(UTF8, database),
                from_server: Conversion::look_up(database, UTF8),
            }
        };
        CONVERSIONS.set(Some(found));
    }
}

fn conversions() -> Conversions {
    prepare_conversions();
    CONVERSIONS.get().unwrap_or_default()
}

impl Conversion {
    fn look_up(from: c_int, to: c_int) -> Option<Conversion> {
        assert!(transaction::is_active());
        // SAFETY: there is a transaction, and what is kept goes in a context that is never freed.
        unsafe {
            let oid = pg_sys::FindDefaultConversionProc(from, to);
            (oid != pg_sys::InvalidOid).then(|| {
                let lasting = pg_sys::TopMemoryContext;
                let function =
                    pg_sys::MemoryContextAllocZero(lasting, size_of::<FmgrInfo>()).cast();
                pg_sys::fmgr_info_cxt(oid, function, lasting);
                Conversion { from, to, function }
            })
        }
    }

    /// Converts up to the first character that it cannot, and returns how many bytes that was.
    fn run<'a>(
        self,
        bytes: &[u8],
        buffer: &'a mut [u8],
        at_bad_character: AtBadCharacter,
    ) -> (usize, &'a [u8]) {
        assert!(buffer.len() > bytes.len() * MOST_GROWTH);
        let Ok(length) = c_int::try_from(bytes.len()) else {
            Error::from(Report::new(
                ERRCODE_PROGRAM_LIMIT_EXCEEDED,
                "the string is too long",
            ))
            .raise()
        };
        // SAFETY: these are a conversion function's arguments. It only reads the source, and the
        // buffer has room for the longest result and its terminator.
        let used = unsafe {
            pg_sys::FunctionCall6Coll(
                self.function,
                pg_sys::InvalidOid,
                self.from.into(),
                self.to.into(),
                Datum::from(bytes.as_ptr()),
                Datum::from(buffer.as_mut_ptr()),
                length.into(),
                (at_bad_character == AtBadCharacter::Stop).into(),
            )
        };
        let converted = CStr::from_bytes_until_nul(buffer).expect("a conversion ends its result");
        (used.value() as c_int as usize, converted.to_bytes())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AtBadCharacter {
    Raise,
    Stop,
}

/// Raises an error for a character that the other encoding lacks.
fn convert(bytes: &[u8], conversion: Option<Conversion>) -> Vec<u8> {
    let Some(conversion) = conversion else {
        transaction::require("a process's first conversion of text")
            .unwrap_or_else(|error| error.raise());
        let message = "there is no conversion between UTF8 and the database's encoding";
        Error::from(
            Report::new(ERRCODE_UNDEFINED_FUNCTION, message)
                .hint("Use only ASCII, or another encoding."),
        )
        .raise()
    };
    let mut buffer = vec![0; bytes.len() * MOST_GROWTH + 1];
    conversion
        .run(bytes, &mut buffer, AtBadCharacter::Raise)
        .1
        .to_vec()
}

/// Whether these bytes are text in the database's encoding.
pub fn is_valid(bytes: &[u8]) -> bool {
    // SAFETY: the bytes are only read, and it is told not to raise an error.
    c_int::try_from(bytes.len())
        .is_ok_and(|length| unsafe { pg_sys::pg_verifymbstr(bytes.as_ptr().cast(), length, true) })
}

/// Raises an error for a character that the database's encoding lacks.
pub fn to_server(text: &str) -> Cow<'_, [u8]> {
    if text.is_ascii() || database_encoding() == UTF8 {
        return text.as_bytes().into();
    }
    if !stand_ins::are_in(text) {
        return to_server_plainly(text);
    }
    let bytes = stand_ins::restore(text, |part, to| to.extend(&*to_server_plainly(part)));
    // Stand-ins that we did not make may spell no character here. The server then refuses them.
    match is_valid(&bytes) {
        true => bytes.into(),
        false => to_server_plainly(text),
    }
}

fn to_server_plainly(text: &str) -> Cow<'_, [u8]> {
    let bytes = text.as_bytes();
    if passes_unchanged(bytes) {
        bytes.into()
    } else {
        convert(bytes, conversions().to_server).into()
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

/// Converts a name or a text value from the database's encoding. A byte with no Unicode equivalent
/// becomes one of the private-use characters from U+10FF80, which is that byte again when it is
/// written to this database.
pub fn from_server(bytes: &[u8]) -> Cow<'_, str> {
    if bytes.is_ascii() || database_encoding() == UTF8 {
        return String::from_utf8_lossy(bytes);
    }
    if passes_unchanged(bytes) {
        return match str::from_utf8(bytes) {
            Ok(text) if !stand_ins::are_in(text) => text.into(),
            _ => stand_ins::read(bytes).into(),
        };
    }
    let conversion = conversions().from_server;
    let converted = convert_around(bytes, conversion, |rest, to| {
        // SAFETY: in a database's encoding, it reads only the first byte.
        let length =
            unsafe { pg_sys::pg_encoding_mblen(database_encoding(), rest.as_ptr().cast()) };
        let character = &rest[..rest.len().min(length as usize)];
        match conversion.is_some() && !character.iter().any(u8::is_ascii) {
            true => to.extend(String::from_iter(stand_ins::standing_for(character)).bytes()),
            // This raises the error that says what is wrong.
            false => to.extend(convert(character, conversion)),
        }
        character.len()
    });
    String::from_utf8_lossy(&converted).into_owned().into()
}

/// Where it cannot convert, `replace` gets the rest, appends something, and says how many bytes that was for.
fn convert_around(
    mut rest: &[u8],
    conversion: Option<Conversion>,
    replace: impl Fn(&[u8], &mut Vec<u8>) -> usize,
) -> Vec<u8> {
    let (mut converted, mut buffer) = (Vec::new(), vec![0; rest.len() * MOST_GROWTH + 1]);
    while !rest.is_empty() {
        let (mut used, piece) = conversion.map_or((0, &[][..]), |conversion| {
            conversion.run(rest, &mut buffer, AtBadCharacter::Stop)
        });
        converted.extend_from_slice(piece);
        if used == 0 {
            used = replace(rest, &mut converted);
        }
        rest = &rest[used..];
    }
    converted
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
    /// Nobody reads more of a message than this.
    const MOST_BYTES: usize = 1 << 20;
    if passes_unchanged(bytes) {
        return bytes.to_vec();
    }
    let both = conversions();
    let conversion = if to_server {
        both.to_server
    } else {
        both.from_server
    };
    convert_around(
        &bytes[..bytes.len().min(MOST_BYTES)],
        conversion,
        |rest, to| {
            to.push(if rest[0].is_ascii() { rest[0] } else { b'?' });
            1
        },
    )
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
