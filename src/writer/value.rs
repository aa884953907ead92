//! Rust values as cells, and back.

use pgrx::datum::{AnyNumeric, Date, JsonB, Timestamp, TimestampWithTimeZone, Uuid};
use pgrx::pg_sys::{self, Oid};

use crate::cell::Cell;
use crate::lsn::Lsn;
use crate::pg::text;

/// A Rust value that a [`Row`](crate::Row) takes. A domain takes what its base type takes.
///
/// | Rust | column |
/// |---|---|
/// | `bool`, `i16`, `i32`, `i64`, `f32`, `f64` | `boolean`, `smallint`, `integer`, `bigint`, `real`, `double precision` |
/// | `&str`, `String` | `text`, `varchar`, `char`, `name` |
/// | `&[u8]`, `Vec<u8>` | `bytea` |
/// | pgrx's `Date`, `Timestamp`, `TimestampWithTimeZone`, `Uuid`, `AnyNumeric` | the types of those names |
/// | pgrx's `JsonB`, `serde_json::Value` | `jsonb`, `json` |
/// | [`Lsn`] | `pg_lsn` |
///
/// Implement it for your own types. That is safe, because the server checks the bytes.
pub trait ToColumn {
    /// Whether a column of this type takes such a value.
    fn fits(type_oid: Oid) -> bool;

    /// Calls `take` with the value's text or binary form.
    fn with_cell(&self, take: impl FnOnce(Cell));
}

/// A Rust value that a [`FoundRow`](crate::FoundRow) gives, for the same pairs of types as
/// [`ToColumn`].
pub trait FromColumn<'row>: Sized {
    /// Whether a column of this type holds such a value.
    fn fits(type_oid: Oid) -> bool;

    /// Reads a cell, whose text is UTF-8 here. `None` if it holds no such value.
    fn from_cell(cell: Cell<'row>) -> Option<Self>;
}

/// Declares which types a Rust type fits, and how it becomes a cell and comes back from one.
macro_rules! column_value {
    ($rust:ty, $($oid:ident)|+, |$value:ident| $form:ident($encode:expr), |$bytes:ident| $decode:expr) => {
        impl<'row> ToColumn for $rust {
            #[inline]
            fn fits(type_oid: Oid) -> bool {
                matches!(type_oid, $(pg_sys::$oid)|+)
            }

            #[inline]
            fn with_cell(&self, take: impl FnOnce(Cell)) {
                let $value = self;
                take(Cell::$form($encode.as_ref()))
            }
        }

        impl<'row> FromColumn<'row> for $rust {
            fn fits(type_oid: Oid) -> bool {
                <Self as ToColumn>::fits(type_oid)
            }

            fn from_cell(cell: Cell<'row>) -> Option<Self> {
                let Cell::$form($bytes) = cell else { return None };
                $decode
            }
        }
    };
}

/// For a type whose binary form is the big-endian bytes of `$number`.
macro_rules! numeric_value {
    ($($rust:ty, $oid:ident, $number:ty;)+) => {$(
        column_value!($rust, $oid, |value| Binary(<$number>::from(*value).to_be_bytes()), |bytes| {
            <$number>::from_be_bytes(bytes.try_into().ok()?).try_into().ok()
        });
    )+};
}

numeric_value! {
    i16, INT2OID, i16;
    i32, INT4OID, i32;
    i64, INT8OID, i64;
    f32, FLOAT4OID, f32;
    f64, FLOAT8OID, f64;
    Date, DATEOID, i32;
    Timestamp, TIMESTAMPOID, i64;
    TimestampWithTimeZone, TIMESTAMPTZOID, i64;
    Lsn, PG_LSNOID, u64;
}

column_value!(bool, BOOLOID, |value| Binary([u8::from(*value)]), |bytes| {
    Some(bytes != [0])
});
column_value!(&'row [u8], BYTEAOID, |value| Binary(value), |bytes| Some(
    bytes
));
column_value!(Vec<u8>, BYTEAOID, |value| Binary(value), |bytes| Some(
    bytes.to_vec()
));
column_value!(Uuid, UUIDOID, |value| Binary(value.as_bytes()), |bytes| {
    Uuid::from_slice(bytes).ok()
});
column_value!(
    &'row str,
    TEXTOID | VARCHAROID | BPCHAROID | NAMEOID,
    |value| Text(text::to_server(value)),
    |bytes| str::from_utf8(bytes).ok()
);
column_value!(
    String,
    TEXTOID | VARCHAROID | BPCHAROID | NAMEOID,
    |value| Text(text::to_server(value)),
    |bytes| String::from_utf8(bytes.to_vec()).ok()
);
column_value!(
    AnyNumeric,
    NUMERICOID,
    |value| Text(value.to_string()),
    |bytes| str::from_utf8(bytes).ok()?.parse().ok()
);
column_value!(
    serde_json::Value,
    JSONBOID | JSONOID,
    |value| Text(text::to_server(&value.to_string())),
    |bytes| serde_json::from_slice(bytes).ok()
);
column_value!(
    JsonB,
    JSONBOID | JSONOID,
    |value| Text(text::to_server(&value.0.to_string())),
    |bytes| serde_json::from_slice(bytes).ok().map(JsonB)
);

impl ToColumn for &String {
    fn fits(type_oid: Oid) -> bool {
        <String as ToColumn>::fits(type_oid)
    }

    fn with_cell(&self, take: impl FnOnce(Cell)) {
        self.as_str().with_cell(take)
    }
}

impl<T: ToColumn> ToColumn for Option<T> {
    fn fits(type_oid: Oid) -> bool {
        T::fits(type_oid)
    }

    fn with_cell(&self, take: impl FnOnce(Cell)) {
        match self {
            Some(value) => value.with_cell(take),
            None => take(Cell::Null),
        }
    }
}

impl<'row, T: FromColumn<'row>> FromColumn<'row> for Option<T> {
    fn fits(type_oid: Oid) -> bool {
        T::fits(type_oid)
    }

    fn from_cell(cell: Cell<'row>) -> Option<Self> {
        if cell == Cell::Null {
            Some(None)
        } else {
            T::from_cell(cell).map(Some)
        }
    }
}
