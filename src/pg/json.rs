//! Rows as `jsonb`, exactly as `to_jsonb` gives them, but without its lookups for every column of
//! every row.
//!
//! Rows are encoded to report on them, which must never stop the work. So a value that `to_jsonb`
//! rejects, such as `json` with `\u0000` or one whose cast fails, becomes a string of its text. If
//! the row is too large for `jsonb`, its largest values give way to a note that says so.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null, null_mut};

use pgrx::pg_sys::JsonbIteratorToken::{WJB_BEGIN_ARRAY, WJB_ELEM, WJB_END_ARRAY};
use pgrx::pg_sys::{self, Datum, JsonbPair, JsonbValue, Oid, TupleDesc, jbvType};

use super::modify::text_form;
use super::sys::infallible;
use super::{compat, memory, text, transaction};

/// The most bytes that a `jsonb` string or object holds (`JENTRY_OFFLENMASK`).
const MOST_BYTES: usize = 0x0FFF_FFFF;
/// A row of this size cannot exceed that, or nest too deeply for the stack. Beside the work on a
/// larger one, a savepoint costs little.
const SURELY_FITS: usize = 16 << 10;
/// A buffer that one large row has grown is not kept for the small ones that follow.
const KEPT_BYTES: usize = 256 << 10;
const TOO_LARGE: &[u8] = b"(too large for jsonb)";
const UNREADABLE: &[u8] = b"(no text form)";

/// Runs `work` under a savepoint, and returns `None` if it raises an error. A cancel or a deadlock
/// is not the value's fault, and is raised again.
pub(super) fn attempt<T>(work: impl FnOnce() -> T) -> Option<T> {
    match transaction::subtransaction(|| Ok(work())) {
        Err(error) if ["57", "40"].contains(&error.sqlstate().class()) => error.raise(),
        outcome => outcome.ok(),
    }
}

/// A `jsonb` value as the server stores it, without its length header.
#[derive(Default)]
pub struct Jsonb(Vec<u8>);

impl Jsonb {
    #[cfg(feature = "extension")]
    pub fn bytes(&self) -> &[u8] {
        assert!(!self.0.is_empty(), "nothing was encoded");
        &self.0
    }

    pub fn to_text(&self) -> String {
        assert!(!self.0.is_empty(), "nothing was encoded");
        // SAFETY: only `RowEncoder` fills the bytes, with a whole value, and the copy is aligned.
        memory::scratch(|| unsafe {
            let root = &raw mut (*memory::varlena(&self.0).cast_mut_ptr::<pg_sys::Jsonb>()).root;
            text::from_server_c(pg_sys::JsonbToCString(
                null_mut(),
                root,
                self.0.len() as c_int,
            ))
            .unwrap_or_default()
        })
    }
}

struct Field {
    name: Vec<u8>,
    index: usize,
    base_type: Oid,
    is_varlena: bool,
}

impl Field {
    /// Only `json` is parsed, and only a user's type can have a cast, or hold `json` inside.
    fn may_be_rejected(&self) -> bool {
        [pg_sys::JSONOID, pg_sys::JSONARRAYOID].contains(&self.base_type)
            || self.base_type.to_u32() >= pg_sys::FirstNormalObjectId
    }

    /// The best form of `datum` that `jsonb` takes, and its size with this field's name.
    unsafe fn convert_carefully(&self, datum: Option<Datum>) -> (JsonbValue, usize) {
        // SAFETY: the caller passes a value of this field's type, in a transaction.
        unsafe {
            let measured = |value| (value, object([(self, value)].into_iter()).len());
            let Some(datum) = datum else {
                return measured(JsonbValue::default());
            };
            attempt(|| measured(convert(datum, self.base_type))).unwrap_or_else(|| {
                let text = attempt(|| CStr::from_ptr(text_form(self.base_type, datum)).to_bytes());
                let text = text.unwrap_or(UNREADABLE);
                attempt(|| measured(string(text))).unwrap_or_else(|| measured(string(TOO_LARGE)))
            })
        }
    }
}

/// Encodes some attributes of rows of one type.
pub struct RowEncoder {
    /// In the order in which `jsonb` keeps keys: by length, then by bytes.
    fields: Vec<Field>,
}

impl RowEncoder {
    /// # Safety
    /// `attributes` must be live attributes of `row_type`, and there must be a transaction.
    pub(super) unsafe fn new(row_type: TupleDesc, attributes: impl Iterator<Item = usize>) -> Self {
        // SAFETY: by the caller's promise.
        let field = |index| unsafe {
            let attribute = compat::attribute(row_type, index);
            let name = CStr::from_ptr(attribute.attname.data.as_ptr())
                .to_bytes()
                .to_vec();
            Field {
                name,
                index,
                base_type: pg_sys::getBaseType(attribute.atttypid),
                is_varlena: attribute.attlen == -1,
            }
        };
        let mut fields: Vec<Field> = attributes.map(field).collect();
        fields.sort_by(|left, right| {
            (left.name.len(), &left.name).cmp(&(right.name.len(), &right.name))
        });
        RowEncoder { fields }
    }

    /// Allocates in the current context.
    ///
    /// # Safety
    /// `slot` must hold a row of the encoder's type, with all its attributes extracted.
    #[cfg(feature = "extension")]
    pub(super) unsafe fn encode(&self, slot: *mut pg_sys::TupleTableSlot, into: &mut Jsonb) {
        // SAFETY: by the caller's promise.
        unsafe { self.encode_values(|index| super::modify::value_of(slot, index), into) }
    }

    /// From now on this attribute's values are of type `text`.
    pub(super) fn take_as_text(&mut self, index: usize) {
        for field in self.fields.iter_mut().filter(|field| field.index == index) {
            field.base_type = pg_sys::TEXTOID;
            field.is_varlena = true;
        }
    }

    /// # Safety
    /// `value_of` must give each attribute a value of its type, and there must be a transaction.
    pub(super) unsafe fn encode_values(
        &self,
        value_of: impl Fn(usize) -> Option<Datum>,
        into: &mut Jsonb,
    ) {
        // SAFETY: by the caller's promise. A savepoint leaves the current context as it is, so what
        // is allocated under one outlasts it.
        let bytes = unsafe {
            let plainly = || {
                object(self.fields.iter().map(|field| {
                    let value = value_of(field.index).map(|datum| convert(datum, field.base_type));
                    (field, value.unwrap_or_default())
                }))
            };
            let (mut size, mut may_fail) = (0, false);
            for field in &self.fields {
                let Some(datum) = value_of(field.index) else {
                    continue;
                };
                may_fail |= field.may_be_rejected();
                if field.is_varlena {
                    size += infallible::toast_raw_datum_size(datum);
                }
            }
            if may_fail || size > SURELY_FITS {
                attempt(plainly).unwrap_or_else(|| self.encode_carefully(&value_of))
            } else {
                plainly()
            }
        };
        into.0.clear();
        into.0.shrink_to(KEPT_BYTES);
        into.0.extend_from_slice(bytes);
    }

    #[cold]
    unsafe fn encode_carefully<'a>(&self, value_of: impl Fn(usize) -> Option<Datum>) -> &'a [u8] {
        // SAFETY: the caller makes the promises of `encode_values`.
        unsafe {
            let convert = |field: &Field| field.convert_carefully(value_of(field.index));
            let mut values: Vec<(JsonbValue, usize)> = self.fields.iter().map(convert).collect();
            // `SURELY_FITS` for each field leaves room for its name, its padding and the note.
            let room = MOST_BYTES - SURELY_FITS * values.len();
            while values.iter().map(|(_, size)| size).sum::<usize>() > room {
                let largest = values.iter_mut().max_by_key(|(_, size)| *size);
                *largest.expect("an empty row fits") = (string(TOO_LARGE), 0);
            }
            object(
                self.fields
                    .iter()
                    .zip(values.into_iter().map(|(value, _)| value)),
            )
        }
    }
}

/// The bytes of an object, in the current context. The fields must be in `jsonb`'s order.
unsafe fn object<'a, 'f>(
    values: impl ExactSizeIterator<Item = (&'f Field, JsonbValue)>,
) -> &'a [u8] {
    let count = values.len();
    // SAFETY: there is room for each pair. They are sorted and unique, as JsonbValueToJsonb
    // expects.
    unsafe {
        let pairs = pg_sys::palloc0(size_of::<JsonbPair>() * count).cast::<JsonbPair>();
        for (at, (field, value)) in values.enumerate() {
            (*pairs.add(at)).key = string(&field.name);
            (*pairs.add(at)).value = value;
        }
        let mut object = JsonbValue {
            type_: jbvType::jbvObject,
            ..JsonbValue::default()
        };
        object.val.object.nPairs = count as c_int;
        object.val.object.pairs = pairs;
        memory::varlena_bytes(pg_sys::JsonbValueToJsonb(&mut object).into())
    }
}

fn string(bytes: &[u8]) -> JsonbValue {
    let mut value = JsonbValue {
        type_: jbvType::jbvString,
        ..JsonbValue::default()
    };
    (value.val.string.len, value.val.string.val) = (
        bytes.len() as c_int,
        bytes.as_ptr().cast::<c_char>().cast_mut(),
    );
    value
}

unsafe fn convert(datum: Datum, base_type: Oid) -> JsonbValue {
    let mut value = JsonbValue::default();
    let mut number = |numeric: pg_sys::Numeric| {
        (value.type_, value.val.numeric) = (jbvType::jbvNumeric, numeric);
        value
    };
    // SAFETY: the caller passes a value of this type.
    unsafe {
        match base_type {
            pg_sys::INT2OID => number(pg_sys::int64_to_numeric((datum.value() as i16).into())),
            pg_sys::INT4OID => number(pg_sys::int64_to_numeric((datum.value() as i32).into())),
            pg_sys::INT8OID if size_of::<Datum>() == 8 => {
                number(pg_sys::int64_to_numeric(datum.value() as i64))
            }
            pg_sys::NUMERICOID => {
                let numeric = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast();
                if infallible::numeric_is_nan(numeric) || infallible::numeric_is_inf(numeric) {
                    return by_to_jsonb(datum, base_type);
                }
                number(numeric)
            }
            pg_sys::BOOLOID => {
                (value.type_, value.val.boolean) = (jbvType::jbvBool, datum.value() as u8 != 0);
                value
            }
            pg_sys::TEXTOID | pg_sys::VARCHAROID | pg_sys::BPCHAROID => {
                match memory::varlena_bytes(datum) {
                    bytes if bytes.len() <= MOST_BYTES => string(bytes),
                    _ => by_to_jsonb(datum, base_type),
                }
            }
            pg_sys::DATEOID | pg_sys::TIMESTAMPOID | pg_sys::TIMESTAMPTZOID => string(
                CStr::from_ptr(pg_sys::JsonEncodeDateTime(
                    null_mut(),
                    datum,
                    base_type,
                    null(),
                ))
                .to_bytes(),
            ),
            _ => by_to_jsonb(datum, base_type),
        }
    }
}

unsafe fn by_to_jsonb(datum: Datum, data_type: Oid) -> JsonbValue {
    // SAFETY: the caller passes a value of this type. `to_jsonb` learns that type from the call's
    // expression.
    unsafe {
        let (function, none) = (Oid::from(pg_sys::F_TO_JSONB), pg_sys::InvalidOid);
        let argument = memory::pointer_list([pg_sys::makeNullConst(data_type, -1, none)]);
        let mut call = pg_sys::FmgrInfo::default();
        pg_sys::fmgr_info(function, &mut call);
        let form = pg_sys::CoercionForm::COERCE_EXPLICIT_CALL;
        call.fn_expr =
            pg_sys::makeFuncExpr(function, pg_sys::JSONBOID, argument, none, none, form).cast();
        let json = pg_sys::FunctionCall1Coll(&mut call, none, datum);
        let root =
            &raw mut (*pg_sys::pg_detoast_datum(json.cast_mut_ptr()).cast::<pg_sys::Jsonb>()).root;
        let mut value = JsonbValue::default();
        if pg_sys::JsonbExtractScalar(root, &mut value) {
            return value;
        }
        // A container has to be taken apart before it can go into another, which pushing it into an
        // array does.
        (value.type_, value.val.binary.data) = (jbvType::jbvBinary, root);
        let mut state = null_mut();
        pg_sys::pushJsonbValue(&mut state, WJB_BEGIN_ARRAY, null_mut());
        pg_sys::pushJsonbValue(&mut state, WJB_ELEM, &mut value);
        *(*pg_sys::pushJsonbValue(&mut state, WJB_END_ARRAY, null_mut()))
            .val
            .array
            .elems
    }
}
