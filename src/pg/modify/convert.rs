//! From a cell to a datum, by the column type's own functions.

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::PgSqlErrorCode::{ERRCODE_DATATYPE_MISMATCH, ERRCODE_INVALID_BINARY_REPRESENTATION};
use pgrx::pg_sys::{self, Datum, FmgrInfo, MemoryContext, Oid};

use super::cells::{Cells, Form};
use super::descriptor::Column;
use crate::error::{Error, Report};
use crate::pg::user::LocalSettings;
use crate::pg::{memory, text};

/// A datum, or `None` for NULL.
pub type Value = Option<Datum>;

/// The range of `timestamp`, in microseconds from 2000.
const TIMESTAMPS: std::ops::Range<i64> = -211_813_488_000_000_000..9_223_371_331_200_000_000;

/// A type's input or receive function, looked up when it is first needed.
#[derive(Clone, Copy)]
struct Function {
    info: *mut FmgrInfo,
    parameter: Oid,
}

#[derive(Clone, Copy, Default)]
pub struct Converter {
    input: Option<Function>,
    receive: Option<Function>,
}

impl Converter {
    /// Converts a cell that was sent. The value lives in the current context.
    ///
    /// # Safety
    /// This converter must always be given the same column, and the same `lasting` context, which
    /// must be alive.
    #[inline]
    pub unsafe fn convert(
        &mut self,
        column: &Column,
        cells: &Cells,
        position: usize,
        lasting: MemoryContext,
    ) -> Value {
        let (form, bytes, terminated) = cells.terminated(position);
        // SAFETY: by the caller's promise; `terminated` is the same bytes with a zero after them.
        unsafe {
            match form {
                // A domain may forbid NULL.
                Form::Null if column.type_oid != column.base_type_oid => {
                    self.input(column, null_mut(), lasting)
                }
                Form::Unsent | Form::Null => None,
                Form::Jsonb if column.type_oid == pg_sys::JSONBOID => Some(memory::varlena(bytes)),
                Form::Jsonb => {
                    let message = format!("column \"{}\" is not of type jsonb", column.name);
                    Error::from(Report::new(ERRCODE_DATATYPE_MISMATCH, message)).raise()
                }
                Form::Text | Form::Binary if is_unbounded_text(column) => {
                    check_encoding(bytes);
                    Some(memory::varlena(bytes))
                }
                Form::Text => {
                    check_encoding(bytes);
                    self.input(column, terminated, lasting)
                }
                Form::ExactText => {
                    let _exact = LocalSettings::exact_text();
                    self.input(column, terminated, lasting)
                }
                Form::Binary => {
                    fixed_width(column, bytes).or_else(|| self.receive(column, bytes, lasting))
                }
            }
        }
    }

    unsafe fn input(&mut self, column: &Column, text: *const u8, lasting: MemoryContext) -> Value {
        // SAFETY: `text` is null or a checked string, which input functions only read.
        unsafe {
            let Function { info, parameter } = *self
                .input
                .get_or_insert_with(|| look_up(column, lasting, pg_sys::getTypeInputInfo));
            let value =
                pg_sys::InputFunctionCall(info, text.cast_mut().cast(), parameter, column.typmod);
            (!text.is_null()).then_some(value)
        }
    }

    unsafe fn receive(&mut self, column: &Column, bytes: &[u8], lasting: MemoryContext) -> Value {
        // SAFETY: receive functions may write to their buffer and expect a terminator, so they get
        // such a copy.
        unsafe {
            let Function { info, parameter } = *self
                .receive
                .get_or_insert_with(|| look_up(column, lasting, pg_sys::getTypeBinaryInputInfo));
            let data = pg_sys::palloc(bytes.len() + 1).cast::<u8>();
            data.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            data.add(bytes.len()).write(0);
            let len = bytes.len() as c_int;
            let mut buffer = pg_sys::StringInfoData {
                data: data.cast(),
                len,
                maxlen: len + 1,
                cursor: 0,
            };
            let _unconverted =
                (column.type_oid != pg_sys::NUMERICOID).then(text::Unconverted::begin);
            let value = pg_sys::ReceiveFunctionCall(info, &mut buffer, parameter, column.typmod);
            if buffer.cursor != buffer.len {
                let message = format!("incorrect binary data format in column \"{}\"", column.name);
                let hint =
                    "The binary form fits only a column of the very same type; use the text form.";
                Error::from(Report::new(ERRCODE_INVALID_BINARY_REPRESENTATION, message).hint(hint))
                    .raise();
            }
            Some(value)
        }
    }
}

unsafe fn look_up(
    column: &Column,
    lasting: MemoryContext,
    find: unsafe fn(Oid, *mut Oid, *mut Oid),
) -> Function {
    let (mut oid, mut parameter) = Default::default();
    // SAFETY: the caller keeps `lasting` alive, and the function's cache goes there too.
    unsafe {
        find(column.type_oid, &mut oid, &mut parameter);
        let info = pg_sys::MemoryContextAllocZero(lasting, size_of::<FmgrInfo>()).cast();
        pg_sys::fmgr_info_cxt(oid, info, lasting);
        Function { info, parameter }
    }
}

fn is_unbounded_text(column: &Column) -> bool {
    column.type_oid == pg_sys::TEXTOID
        || (column.type_oid == pg_sys::VARCHAROID && column.typmod < 0)
}

/// Raises an error for bytes that are no text in the database's encoding, a zero among them.
#[inline]
fn check_encoding(bytes: &[u8]) {
    if !bytes
        .iter()
        .fold(true, |plain, &byte| plain & (byte as i8 > 0))
    {
        let length = c_int::try_from(bytes.len()).expect("a value is shorter than 2 GB");
        // SAFETY: the bytes are only read.
        unsafe { pg_sys::pg_verifymbstr(bytes.as_ptr().cast(), length, false) };
    }
}

/// The commonest types need no call: their binary form is the datum, in network order.
#[inline]
fn fixed_width(column: &Column, bytes: &[u8]) -> Value {
    let long = || {
        bytes
            .try_into()
            .ok()
            .map(i64::from_be_bytes)
            .filter(|_| size_of::<Datum>() == 8)
    };
    match column.type_oid {
        pg_sys::INT4OID => bytes
            .try_into()
            .ok()
            .map(i32::from_be_bytes)
            .map(Datum::from),
        pg_sys::INT8OID | pg_sys::FLOAT8OID | pg_sys::PG_LSNOID => long().map(Datum::from),
        pg_sys::TIMESTAMPOID | pg_sys::TIMESTAMPTZOID if column.typmod < 0 => long()
            .filter(|time| TIMESTAMPS.contains(time))
            .map(Datum::from),
        _ => None,
    }
}
