//! A change's rows as JSON and as hashes.

use std::ffi::{CStr, c_int};

use pgrx::pg_sys::{self, Datum, Oid, TupleDesc, TupleTableSlot};

use super::row_change::RowChange;
use super::server::stable_hash;
use crate::pg::json::{Jsonb, RowEncoder};
use crate::pg::modify::{self, value_of};
use crate::pg::{compat, sys, text};

/// One side of a change, encoded.
#[derive(Default)]
pub struct Side {
    pub data: Jsonb,
    /// Equal for rows with equal keys.
    pub hash: u64,
    /// Equal for rows with equal values to order by, in any table. A NULL equals nothing.
    pub order_hash: Option<u64>,
}

#[derive(Default)]
pub struct EncodedChange {
    pub old: Side,
    pub new: Side,
    /// Of the new row, or for a delete of the old one.
    pub key: Jsonb,
}

/// Names that the table lacks are passed over.
pub struct Columns<'a> {
    /// Limits what is logged, the key aside.
    pub logged: Option<&'a [String]>,
    pub key: Option<&'a [String]>,
    pub order_by: Option<&'a [String]>,
    /// The table that the events name, of which this one may be a partition.
    pub named_table: Oid,
}

/// Turns one table's changes into JSON.
pub struct ChangeEncoder {
    types: Vec<Oid>,
    has_virtual: bool,
    data: RowEncoder,
    key: Option<RowEncoder>,
    /// The key, or without one every logged column.
    identity: Vec<KeyPart>,
    order_by: Option<Vec<KeyPart>>,
    /// With a list of columns: those whose change makes an update worth an event.
    watched: Option<Vec<usize>>,
}

impl ChangeEncoder {
    pub fn new(change: &RowChange, columns: Columns) -> Self {
        // SAFETY: a change's table is open, in a transaction, and only live attributes are used.
        unsafe {
            let (table, row_type) = (change.table, (*change.table).rd_att);
            let live: Vec<(usize, String)> = (0..(*row_type).natts as usize)
                .map(|index| (index, compat::attribute(row_type, index)))
                .filter(|(_, attribute)| !attribute.attisdropped)
                .filter_map(|(index, attribute)| {
                    Some((index, text::from_server_c(attribute.attname.data.as_ptr())?))
                })
                .collect();
            let positions = |names: &[String]| -> Vec<usize> {
                let find = |wanted| live.iter().find(|(_, name)| name == wanted);
                names.iter().filter_map(find).map(|found| found.0).collect()
            };
            let (key, order_by) = (columns.key.map(positions), columns.order_by.map(positions));
            let is_logged = |(index, name): &&(usize, String)| {
                columns.logged.is_none_or(|logged| logged.contains(name))
                    || key.as_ref().is_some_and(|key| key.contains(index))
            };
            let logged: Vec<usize> = live.iter().filter(is_logged).map(|found| found.0).collect();
            let parts = |indexes: &Vec<usize>| -> Vec<KeyPart> {
                let part = |&index| KeyPart::new(row_type, index, columns.named_table);
                indexes.iter().map(part).collect()
            };
            ChangeEncoder {
                types: change.attribute_types().collect(),
                has_virtual: logged
                    .iter()
                    .chain(order_by.iter().flatten())
                    .any(|&index| !compat::virtual_column(table, index).is_null()),
                data: RowEncoder::new(row_type, logged.iter().copied()),
                identity: parts(key.as_ref().unwrap_or(&logged)),
                order_by: order_by.as_ref().map(parts),
                key: key.map(|key| RowEncoder::new(row_type, key.into_iter())),
                watched: columns.logged.map(|_| logged),
            }
        }
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Two encoders of one table, or of its partitions, with equal schemes give a row equal hashes.
    pub fn scheme(&self) -> i64 {
        let describe = |parts: &[KeyPart]| -> Vec<u32> {
            let numbers = |part: &KeyPart| {
                let (data_type, collation) = (part.data_type.to_u32(), part.collation.to_u32());
                [
                    part.named_index as u32,
                    data_type,
                    part.modifier as u32,
                    collation,
                ]
            };
            parts.iter().flat_map(numbers).collect()
        };
        let order_by = describe(self.order_by.as_deref().unwrap_or_default());
        let numbers = [
            describe(&self.identity),
            vec![self.has_key().into()],
            order_by,
        ]
        .concat();
        let bytes: Vec<u8> = numbers.into_iter().flat_map(u32::to_be_bytes).collect();
        stable_hash(&bytes, 0) as i64
    }

    /// Fills the sides that the operation has. Returns false for an update that changed no watched
    /// column.
    pub fn encode(&self, change: &RowChange, into: &mut EncodedChange) -> bool {
        assert!(change.attribute_types().eq(self.types.iter().copied()));
        let [old, new] = change.extracted(self.has_virtual);
        // SAFETY: these are extracted rows of the encoder's type. Whoever makes a change frees the
        // current context after it.
        unsafe {
            if let (Some(watched), Some(old), Some(new)) = (&self.watched, old, new)
                && watched.iter().all(|&index| is_unchanged(old, new, index))
            {
                return false;
            }
            for (row, side) in [(old, &mut into.old), (new, &mut into.new)] {
                side.order_hash = None;
                let Some(row) = row else { continue };
                self.data.encode(row, &mut side.data);
                // Without a key the place is left out, since partitions need not share the order of
                // their columns.
                let seed = |place| if self.key.is_some() { place } else { 1 };
                let parts = self.identity.iter().zip(1..);
                side.hash = parts.fold(0, |sum, (part, place)| {
                    let value = value_of(row, part.index);
                    sum.wrapping_add(value.map_or(0, |value| part.hash(value, seed(place))))
                });
                side.order_hash = self.order_by.as_ref().and_then(|parts| {
                    parts.iter().zip(1..).try_fold(0u64, |sum, (part, place)| {
                        let value = value_of(row, part.index)?;
                        Some(sum.wrapping_add(part.hash_across_types(value, place)))
                    })
                });
            }
            if let (Some(key), Some(row)) = (&self.key, new.or(old)) {
                key.encode(row, &mut into.key);
            }
        }
        true
    }
}

unsafe fn is_unchanged(old: *mut TupleTableSlot, new: *mut TupleTableSlot, index: usize) -> bool {
    // SAFETY: the caller passes extracted rows of one type, and one of its attributes.
    unsafe {
        let attribute = compat::attribute((*old).tts_tupleDescriptor, index);
        match (value_of(old, index), value_of(new, index)) {
            (Some(before), Some(after)) => {
                sys::datum_image_eq(before, after, attribute.attbyval, attribute.attlen.into())
            }
            (before, after) => before.is_none() && after.is_none(),
        }
    }
}

struct KeyPart {
    index: usize,
    /// Its index in the table that the events name, on which all partitions agree.
    named_index: i16,
    data_type: Oid,
    modifier: i32,
    collation: Oid,
    /// The type's own hash, where that survives a dump and restore. Otherwise the text form is
    /// hashed.
    hash: Option<*mut pg_sys::FmgrInfo>,
}

impl KeyPart {
    unsafe fn new(row_type: TupleDesc, index: usize, named_table: Oid) -> Self {
        // SAFETY: the caller passes a live attribute, in a transaction. The type cache lasts for good.
        unsafe {
            let attribute = compat::attribute(row_type, index);
            let data_type = pg_sys::getBaseType(attribute.atttypid);
            let wanted = pg_sys::TYPECACHE_HASH_EXTENDED_PROC_FINFO as c_int;
            let entry = pg_sys::lookup_type_cache(data_type, wanted);
            let stable = data_type.to_u32() < pg_sys::FirstNormalObjectId
                || ((*entry).typtype as u8 == pg_sys::TYPTYPE_BASE
                    && pg_sys::get_element_type(data_type) == pg_sys::InvalidOid);
            let hash = &raw mut (*entry).hash_extended_proc_finfo;
            KeyPart {
                index,
                named_index: pg_sys::get_attnum(named_table, attribute.attname.data.as_ptr()) - 1,
                data_type,
                modifier: attribute.atttypmod,
                collation: attribute.attcollation,
                hash: (stable && (*hash).fn_oid != pg_sys::InvalidOid).then_some(hash),
            }
        }
    }

    unsafe fn hash(&self, value: Datum, seed: u64) -> u64 {
        // SAFETY: the caller passes a value of this part's type.
        unsafe {
            match self
                .hash
                .filter(|&hash| (*hash).fn_oid != pg_sys::InvalidOid)
            {
                Some(hash) => pg_sys::FunctionCall2Coll(hash, self.collation, value, seed.into())
                    .value() as u64,
                None => stable_hash(self.text(value), seed),
            }
        }
    }

    /// Integers of any width have one hash already, and so have strings and enums. Here the other
    /// numbers join the first, and a `uuid` the second.
    unsafe fn hash_across_types(&self, value: Datum, seed: u64) -> u64 {
        // SAFETY: the caller passes a value of this part's type.
        unsafe {
            let whole = match self.data_type {
                pg_sys::UUIDOID => return stable_hash(self.text(value), seed),
                pg_sys::NUMERICOID => whole_number(self.text(value)),
                _ => None,
            };
            let Some(whole) = whole else {
                return self.hash(value, seed);
            };
            let (function, none) = (pg_sys::F_HASHINT8EXTENDED.into(), pg_sys::InvalidOid);
            pg_sys::OidFunctionCall2Coll(function, none, whole.into(), seed.into()).value() as u64
        }
    }

    unsafe fn text<'a>(&self, value: Datum) -> &'a [u8] {
        // SAFETY: the caller passes a value of this part's type, and is done with the result before
        // the current context ends.
        unsafe { CStr::from_ptr(modify::text_form(self.data_type, value)).to_bytes() }
    }
}

fn whole_number(numeric: &[u8]) -> Option<i64> {
    let numeric = str::from_utf8(numeric).ok()?;
    let (whole, fraction) = numeric.split_once('.').unwrap_or((numeric, ""));
    let is_whole = fraction.bytes().all(|digit| digit == b'0');
    whole.parse().ok().filter(|_| is_whole)
}
