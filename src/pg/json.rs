//! Rows as `jsonb`, exactly as `to_jsonb` gives them, but without its lookups for every column of
//! every row.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null, null_mut};

use pgrx::pg_sys::JsonbIteratorToken::{WJB_BEGIN_ARRAY, WJB_ELEM, WJB_END_ARRAY};
use pgrx::pg_sys::{self, Datum, JsonbPair, JsonbValue, Oid, TupleDesc, TupleTableSlot, jbvType};

use super::sys::infallible;
use super::{compat, memory, text};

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
    pub(super) unsafe fn encode(&self, slot: *mut TupleTableSlot, into: &mut Jsonb) {
        // SAFETY: by the caller's promise. The pairs are sorted and unique, as JsonbValueToJsonb
        // expects.
        unsafe {
            let pairs =
                pg_sys::palloc0(size_of::<JsonbPair>() * self.fields.len()).cast::<JsonbPair>();
            for (place, field) in self.fields.iter().enumerate() {
                let pair = &mut *pairs.add(place);
                pair.key = string(&field.name);
                if !*(*slot).tts_isnull.add(field.index) {
                    pair.value = convert(*(*slot).tts_values.add(field.index), field.base_type);
                }
            }
            let mut object = JsonbValue {
                type_: jbvType::jbvObject,
                ..JsonbValue::default()
            };
            (object.val.object.nPairs, object.val.object.pairs) =
                (self.fields.len() as c_int, pairs);
            into.0.clear();
            into.0.shrink_to(256 << 10);
            into.0.extend_from_slice(memory::varlena_bytes(
                pg_sys::JsonbValueToJsonb(&mut object).into(),
            ));
        }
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

/// The longest string that `jsonb` holds. A longer one goes to `to_jsonb`, for its error.
const LONGEST_STRING: usize = 0x0FFF_FFFF;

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
                    bytes if bytes.len() <= LONGEST_STRING => string(bytes),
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
