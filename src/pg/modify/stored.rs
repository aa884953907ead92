//! A copy of a row that was found, and who wrote it.

use std::ffi::{CStr, c_char};

use pgrx::datum::TimestampWithTimeZone;
use pgrx::pg_sys::{self, Datum, Oid, RepOriginId, TransactionId, TupleTableSlot};

use super::cells::Cells;
use super::descriptor::Descriptor;
use super::result_rel::{ResultRel, value_of};
use super::tid_cache::Tid;
use super::tuple_search;
use crate::cell::Cell;
use crate::pg::user::LocalSettings;
use crate::pg::{memory, sys, text};

/// Types whose binary form is exact and simple. A found row holds all others as text.
const KEPT_IN_BINARY: [Oid; 12] = [
    pg_sys::BOOLOID,
    pg_sys::INT2OID,
    pg_sys::INT4OID,
    pg_sys::INT8OID,
    pg_sys::FLOAT4OID,
    pg_sys::FLOAT8OID,
    pg_sys::BYTEAOID,
    pg_sys::UUIDOID,
    pg_sys::DATEOID,
    pg_sys::TIMESTAMPOID,
    pg_sys::TIMESTAMPTZOID,
    pg_sys::PG_LSNOID,
];

/// Types whose text depends on no setting.
const SAME_IN_EVERY_SESSION: [Oid; 7] = [
    pg_sys::TEXTOID,
    pg_sys::VARCHAROID,
    pg_sys::BPCHAROID,
    pg_sys::NAMEOID,
    pg_sys::NUMERICOID,
    pg_sys::JSONOID,
    pg_sys::JSONBOID,
];

/// With no `search_path`, a `regclass` and its like name their schema.
fn exact_output() -> LocalSettings {
    let settings = LocalSettings::exact_text();
    settings.set(c"search_path", c"");
    settings
}

/// Which transaction wrote a row, and where that transaction came from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Authorship {
    /// The transaction that wrote this version of the row.
    pub xmin: TransactionId,
    /// The id of the origin under which it committed. `None` for a local write, and whenever
    /// `commit_time` is `None`.
    pub commit_origin: Option<RepOriginId>,
    /// When it committed; for a replicated write, at its source. `None` if `track_commit_timestamp`
    /// is off, if the transaction is the present one, or if it is too old to be on record.
    pub commit_time: Option<TimestampWithTimeZone>,
}

impl Authorship {
    /// # Safety
    /// `slot` must hold a row that was read from a table.
    pub(super) unsafe fn of(slot: *mut TupleTableSlot) -> Self {
        let (mut time, mut origin) = (0, 0);
        // SAFETY: by the caller's promise. Commit times are asked for only when they are tracked.
        unsafe {
            let xmin = xmin_of(slot);
            let known = pg_sys::track_commit_timestamp
                && pg_sys::TransactionIdGetCommitTsData(xmin, &mut time, &mut origin);
            Authorship {
                xmin,
                commit_origin: (known && origin != 0).then_some(origin),
                commit_time: known.then(|| time.try_into().ok()).flatten(),
            }
        }
    }
}

/// What tells apart the rows that have had one TID, since rewriting or truncating a table gives it to
/// another.
#[derive(Debug)]
pub(super) struct Version {
    file: Oid,
    xmin: TransactionId,
    /// A table that is new or truncated in this transaction keeps its file at a truncation, and the
    /// next row has the same `xmin`. Its command differs, but is known only until the commit.
    command: Option<pg_sys::CommandId>,
    /// A hash of the stored values, for after that commit.
    digest: u64,
}

impl Version {
    /// # Safety
    /// `rel` must be live, and a row must have been found.
    pub(super) unsafe fn of(rel: &ResultRel) -> Self {
        // SAFETY: by the caller's promise. A tuple's values lie between its header and its end, and
        // a copy goes with the change's memory.
        unsafe {
            let tuple = &*pg_sys::ExecFetchSlotHeapTuple(rel.found, false, &mut false);
            let start = (*tuple.t_data).t_hoff;
            let values = tuple.t_data.cast::<u8>().add(start.into());
            let command = || sys::infallible::HeapTupleHeaderGetCmin(rel.found_header());
            Version {
                file: (*(*rel.table).rd_rel).relfilenode,
                xmin: xmin_of(rel.found),
                command: rel.found_is_own().then(command),
                digest: sys::hash_bytes_extended(values, tuple.t_len as i32 - i32::from(start), 0),
            }
        }
    }

    pub(super) fn is(&self, other: &Version) -> bool {
        (self.file, self.xmin, self.digest) == (other.file, other.xmin, other.digest)
            && self.command.zip(other.command).is_none_or(|(a, b)| a == b)
    }
}

unsafe fn xmin_of(slot: *mut TupleTableSlot) -> TransactionId {
    // SAFETY: the caller's slot holds a row that was read from a table.
    let xmin = unsafe {
        pg_sys::slot_getsysattr(slot, pg_sys::MinTransactionIdAttributeNumber, &mut false)
    };
    TransactionId::from(xmin.value() as u32)
}

#[derive(Debug)]
pub struct StoredRow {
    pub descriptor: Descriptor,
    pub cells: Cells,
    pub authorship: Authorship,
    pub(super) table: Oid,
    pub(super) tid: Tid,
    pub(super) version: Version,
}

impl StoredRow {
    /// # Safety
    /// `rel` must be live, and a row must have been found.
    pub(super) unsafe fn read(rel: &ResultRel, descriptor: &Descriptor) -> Self {
        let mut cells = Cells::new(descriptor.columns().len());
        let mut settings = None;
        // SAFETY: by the caller's promise; each value is of its column's type.
        unsafe {
            pg_sys::slot_getallattrs(rel.found);
            for (position, column) in descriptor.columns().iter().enumerate() {
                let cell = match value_of(rel.found, rel.attributes[position]) {
                    None => Cell::Null,
                    Some(value) if KEPT_IN_BINARY.contains(&column.base_type_oid) => {
                        let mut send = pg_sys::InvalidOid;
                        pg_sys::getTypeBinaryOutputInfo(
                            column.base_type_oid,
                            &mut send,
                            &mut false,
                        );
                        Cell::Binary(memory::varlena_bytes(
                            pg_sys::OidSendFunctionCall(send, value).into(),
                        ))
                    }
                    Some(value) if SAME_IN_EVERY_SESSION.contains(&column.base_type_oid) => {
                        Cell::Text(CStr::from_ptr(text_form(column.type_oid, value)).to_bytes())
                    }
                    Some(value) => {
                        settings.get_or_insert_with(exact_output);
                        let text = CStr::from_ptr(text_form(column.type_oid, value));
                        cells.set_exact_text(position, text.to_bytes());
                        continue;
                    }
                };
                cells.set(position, cell);
            }
            let (authorship, tid) = (
                Authorship::of(rel.found),
                tuple_search::tid_of((*rel.found).tts_tid),
            );
            StoredRow {
                descriptor: descriptor.clone(),
                cells,
                authorship,
                table: (*rel.table).rd_id,
                tid,
                version: Version::of(rel),
            }
        }
    }

    pub fn place(&self) -> (Oid, Tid) {
        (self.table, self.tid)
    }

    pub fn is_same_row(&self, other: &StoredRow) -> bool {
        self.place() == other.place() && self.version.is(&other.version)
    }

    /// The UTF-8 of each text value, where that differs from the database's bytes.
    pub fn converted_texts(&self) -> Vec<Option<String>> {
        let convert = |position| match self.cells.get(position) {
            Cell::Text(bytes) => match text::from_server(bytes) {
                std::borrow::Cow::Owned(converted) => Some(converted),
                std::borrow::Cow::Borrowed(_) => None,
            },
            _ => None,
        };
        (0..self.descriptor.columns().len()).map(convert).collect()
    }
}

/// # Safety
/// `value` must be of this type, and there must be a transaction.
pub(in crate::pg) unsafe fn text_form(type_oid: Oid, value: Datum) -> *mut c_char {
    let mut output = pg_sys::InvalidOid;
    // SAFETY: by the caller's promise.
    unsafe {
        pg_sys::getTypeOutputInfo(type_oid, &mut output, &mut false);
        pg_sys::OidOutputFunctionCall(output, value)
    }
}
