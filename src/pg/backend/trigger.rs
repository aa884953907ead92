//! A trigger's call, and its rows as JSON and as hashes.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, Oid, TriggerData, TupleTableSlot};

use super::server::stable_hash;
use crate::pg::json::{Jsonb, RowEncoder};
use crate::pg::modify::{self, value_of};
use crate::pg::{compat, memory, sys, text};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
    Truncate,
}

pub struct TriggerCall<'a>(&'a TriggerData);

impl<'a> TriggerCall<'a> {
    /// # Safety
    /// `data` must be what the server passed to the running trigger.
    pub(super) unsafe fn new(data: &'a TriggerData) -> Self {
        TriggerCall(data)
    }

    pub fn operation(&self) -> Operation {
        match self.0.tg_event & pg_sys::TRIGGER_EVENT_OPMASK {
            pg_sys::TRIGGER_EVENT_INSERT => Operation::Insert,
            pg_sys::TRIGGER_EVENT_UPDATE => Operation::Update,
            pg_sys::TRIGGER_EVENT_DELETE => Operation::Delete,
            _ => Operation::Truncate,
        }
    }

    /// It fires AFTER, and for each row unless it is for TRUNCATE.
    pub fn is_after_each_change(&self) -> bool {
        let for_row = self.0.tg_event & pg_sys::TRIGGER_EVENT_ROW != 0;
        self.0.tg_event & pg_sys::TRIGGER_EVENT_TIMINGMASK == pg_sys::TRIGGER_EVENT_AFTER
            && (for_row || self.operation() == Operation::Truncate)
    }

    fn definition(&self) -> &pg_sys::Trigger {
        // SAFETY: see `new`.
        unsafe { &*self.0.tg_trigger }
    }

    pub fn oid(&self) -> Oid {
        self.definition().tgoid
    }

    /// Whether a partition has it from its parent.
    pub fn is_inherited(&self) -> bool {
        self.definition().tgisclone
    }

    pub fn arguments(&self) -> Vec<String> {
        // SAFETY: a trigger has that many strings.
        unsafe {
            let arguments = memory::slice(self.definition().tgargs, self.definition().tgnargs);
            arguments
                .iter()
                .filter_map(|&argument| text::from_server_c(argument))
                .collect()
        }
    }

    /// The table, and then the partitioned tables above it.
    pub fn lineage(&self) -> Vec<Oid> {
        // SAFETY: the trigger's table is open.
        unsafe {
            let table = &*self.0.tg_relation;
            let above = if (*table.rd_rel).relispartition {
                sys::get_partition_ancestors(table.rd_id)
            } else {
                null_mut()
            };
            [vec![table.rd_id], memory::oids(above)].concat()
        }
    }

    /// The old row and the new one, each as an encoder takes it.
    fn rows(&self, encoder: &ChangeEncoder) -> [Option<*mut TupleTableSlot>; 2] {
        let rows = match self.operation() {
            Operation::Insert => [None, Some(self.0.tg_trigslot)],
            Operation::Update => [Some(self.0.tg_trigslot), Some(self.0.tg_newslot)],
            Operation::Delete => [Some(self.0.tg_trigslot), None],
            Operation::Truncate => [None, None],
        };
        // SAFETY: a row trigger's slots hold rows of its table's type, which is checked to be the
        // encoder's.
        unsafe {
            assert!(
                self.is_after_each_change()
                    && attribute_types(self.0.tg_relation).eq(encoder.types.iter().copied())
            );
            rows.map(|row| {
                pg_sys::slot_getallattrs(row?);
                Some(if encoder.has_virtual {
                    with_virtual_columns(self.0.tg_relation, row?)
                } else {
                    row?
                })
            })
        }
    }
}

unsafe fn attribute_types(table: pg_sys::Relation) -> impl Iterator<Item = Oid> {
    // SAFETY: the caller keeps `table` open while it uses the result.
    unsafe {
        (0..(*(*table).rd_att).natts as usize)
            .map(move |index| compat::attribute((*table).rd_att, index).atttypid)
    }
}

/// Triggers see virtual generated columns as NULL, while `to_jsonb` of a row shows their values.
unsafe fn with_virtual_columns(
    table: pg_sys::Relation,
    row: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    // SAFETY: the caller passes a row of the open table. The copy and all that fills it live in the
    // current context.
    unsafe {
        let row_type = pg_sys::CreateTupleDescCopy((*table).rd_att);
        let (copy, context) = (
            pg_sys::MakeTupleTableSlot(row_type, &pg_sys::TTSOpsVirtual),
            pg_sys::CreateStandaloneExprContext(),
        );
        (*context).ecxt_scantuple = row;
        for index in 0..(*row_type).natts as usize {
            let (expression, is_null) = (
                compat::virtual_column(table, index),
                (*copy).tts_isnull.add(index),
            );
            *is_null = *(*row).tts_isnull.add(index);
            *(*copy).tts_values.add(index) = match expression.is_null() {
                true => *(*row).tts_values.add(index),
                false => {
                    let state = pg_sys::ExecInitExpr(
                        pg_sys::expression_planner(expression.cast()),
                        null_mut(),
                    );
                    pg_sys::ExecEvalExpr(state, context, is_null)
                }
            };
        }
        pg_sys::ExecStoreVirtualTuple(copy)
    }
}

struct KeyPart {
    index: usize,
    data_type: Oid,
    collation: Oid,
    /// The type's own hash, where that survives a dump and restore. Otherwise the text form is
    /// hashed.
    hash: Option<*mut pg_sys::FmgrInfo>,
}

/// One side of a change, encoded.
#[derive(Default)]
pub struct Side {
    pub data: Jsonb,
    /// Equal for rows with equal keys.
    pub hash: u64,
}

#[derive(Default)]
pub struct EncodedChange {
    pub old: Side,
    pub new: Side,
    /// Of the new row, or for a delete of the old one.
    pub key: Jsonb,
}

/// Turns one table's changes into JSON.
pub struct ChangeEncoder {
    types: Vec<Oid>,
    has_virtual: bool,
    data: RowEncoder,
    key: Option<RowEncoder>,
    /// The key, or without one every logged column.
    identity: Vec<KeyPart>,
    /// With a list of columns: those whose change makes an update worth an event.
    watched: Option<Vec<usize>>,
}

impl ChangeEncoder {
    /// `columns` limits what is logged, the key aside. Names that the table lacks are passed over.
    pub fn new(call: &TriggerCall, columns: Option<&[String]>) -> Self {
        // SAFETY: the trigger's table is open, and a trigger runs in a transaction. The type cache
        // lasts for good.
        unsafe {
            let (table, row_type) = (call.0.tg_relation, (*call.0.tg_relation).rd_att);
            let name = |index| {
                text::from_server_c(compat::attribute(row_type, index).attname.data.as_ptr())
            };
            let key = modify::key_index(table).map(|(_, attributes)| attributes);
            let is_logged = |&index: &usize| {
                !compat::attribute(row_type, index).attisdropped
                    && (columns.is_none_or(|columns| {
                        name(index).is_some_and(|name| columns.contains(&name))
                    }) || key.as_ref().is_some_and(|key| key.contains(&index)))
            };
            let logged: Vec<usize> = (0..(*row_type).natts as usize).filter(is_logged).collect();
            let part = |&index: &usize| {
                let attribute = compat::attribute(row_type, index);
                let data_type = pg_sys::getBaseType(attribute.atttypid);
                let entry = pg_sys::lookup_type_cache(
                    data_type,
                    pg_sys::TYPECACHE_HASH_EXTENDED_PROC_FINFO as c_int,
                );
                let stable = data_type.to_u32() < pg_sys::FirstNormalObjectId
                    || ((*entry).typtype as u8 == pg_sys::TYPTYPE_BASE
                        && pg_sys::get_element_type(data_type) == pg_sys::InvalidOid);
                let hash = &raw mut (*entry).hash_extended_proc_finfo;
                let hash = (stable && (*hash).fn_oid != pg_sys::InvalidOid).then_some(hash);
                KeyPart {
                    index,
                    data_type,
                    collation: attribute.attcollation,
                    hash,
                }
            };
            ChangeEncoder {
                types: attribute_types(table).collect(),
                has_virtual: logged
                    .iter()
                    .any(|&index| !compat::virtual_column(table, index).is_null()),
                data: RowEncoder::new(row_type, logged.iter().copied()),
                identity: key.as_ref().unwrap_or(&logged).iter().map(part).collect(),
                key: key.map(|key| RowEncoder::new(row_type, key.into_iter())),
                watched: columns.map(|_| logged),
            }
        }
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Fills the sides that the operation has. Returns false for an update that changed no watched
    /// column.
    pub fn encode(&self, call: &TriggerCall, into: &mut EncodedChange) -> bool {
        // SAFETY: `rows` gives extracted rows of the encoder's type. The server frees a trigger's
        // memory after each call.
        unsafe {
            let [old, new] = call.rows(self);
            if let (Some(watched), Some(old), Some(new)) = (&self.watched, old, new) {
                let unchanged = |&index: &usize| match (value_of(old, index), value_of(new, index))
                {
                    (Some(before), Some(after)) => {
                        let attribute = compat::attribute((*old).tts_tupleDescriptor, index);
                        sys::datum_image_eq(
                            before,
                            after,
                            attribute.attbyval,
                            attribute.attlen.into(),
                        )
                    }
                    (before, after) => before.is_none() && after.is_none(),
                };
                if watched.iter().all(unchanged) {
                    return false;
                }
            }
            for (row, side) in [(old, &mut into.old), (new, &mut into.new)] {
                if let Some(row) = row {
                    self.data.encode(row, &mut side.data);
                    // Summed, so that the order of columns, which partitions need not share, does
                    // not matter.
                    let parts = self.identity.iter().enumerate();
                    let seed = |place: usize| {
                        if self.key.is_some() {
                            place as u64 + 1
                        } else {
                            1
                        }
                    };
                    side.hash = parts.fold(0, |sum, (place, part)| {
                        sum.wrapping_add(part.hash(row, seed(place)))
                    });
                }
            }
            if let (Some(key), Some(row)) = (&self.key, new.or(old)) {
                key.encode(row, &mut into.key);
            }
        }
        true
    }
}

impl KeyPart {
    unsafe fn hash(&self, row: *mut TupleTableSlot, seed: u64) -> u64 {
        // SAFETY: the caller passes an extracted row of the encoder's type.
        unsafe {
            match (
                value_of(row, self.index),
                self.hash
                    .filter(|&hash| (*hash).fn_oid != pg_sys::InvalidOid),
            ) {
                (None, _) => 0,
                (Some(value), Some(hash)) => {
                    pg_sys::FunctionCall2Coll(hash, self.collation, value, Datum::from(seed))
                        .value() as u64
                }
                (Some(value), None) => stable_hash(
                    CStr::from_ptr(modify::text_form(self.data_type, value)).to_bytes(),
                    seed,
                ),
            }
        }
    }
}
