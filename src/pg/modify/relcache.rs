//! Single questions about a table or an index, which the server's caches answer.

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::SysCacheIdentifier::INDEXRELID;
use pgrx::pg_sys::{self, HeapTuple, Node, Oid, Relation, SysCacheIdentifier};

use crate::error::{Error, Result};
use crate::pg::{compat, memory, plain, text, transaction};

/// The OID of the table with exactly this schema and name.
pub fn find_by_name(schema: &str, name: &str) -> Result<Oid> {
    transaction::require("opening a writer")?;
    let (c_schema, c_name) = (text::to_server_c(schema)?, text::to_server_c(name)?);
    let fits = [&c_schema, &c_name]
        .iter()
        .all(|name| name.count_bytes() < pg_sys::NAMEDATALEN as usize);
    // SAFETY: there is a transaction, and both names are short enough for the catalog's caches.
    let oid = fits.then(|| unsafe {
        pg_sys::get_relname_relid(
            c_name.as_ptr(),
            pg_sys::LookupExplicitNamespace(c_schema.as_ptr(), true),
        )
    });
    oid.filter(|&oid| oid != pg_sys::InvalidOid)
        .ok_or_else(|| Error::UndefinedTable {
            table: format!("{schema}.{name}"),
        })
}

/// # Safety
/// `table` must be open.
pub(super) unsafe fn name_of(table: Relation) -> String {
    // SAFETY: by the caller's promise.
    unsafe { text::from_server_c((*(*table).rd_rel).relname.data.as_ptr()).unwrap_or_default() }
}

/// # Safety
/// `table` must be open.
pub(super) unsafe fn is_partitioned(table: Relation) -> bool {
    // SAFETY: by the caller's promise.
    unsafe { (*(*table).rd_rel).relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE }
}

/// # Safety
/// `table` must be open.
pub(super) unsafe fn check_writable(table: Relation) -> Result<()> {
    // SAFETY: by the caller's promise.
    unsafe {
        let class = &*(*table).rd_rel;
        let kind = match class.relkind as u8 {
            _ if pg_sys::IsSystemRelation(table) => "a system catalog",
            _ if class.relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP
                && !(*table).rd_islocaltemp =>
            {
                "a temporary table of another session"
            }
            pg_sys::RELKIND_RELATION | pg_sys::RELKIND_PARTITIONED_TABLE => return Ok(()),
            pg_sys::RELKIND_VIEW => "a view",
            pg_sys::RELKIND_MATVIEW => "a materialized view",
            pg_sys::RELKIND_FOREIGN_TABLE => "a foreign table",
            _ => "not a table",
        };
        Err(Error::UnsupportedRelation {
            table: name_of(table),
            kind,
        })
    }
}

/// Under the present `session_replication_role`.
pub(super) fn fires(trigger: &pg_sys::Trigger) -> bool {
    let as_replica =
        plain::SessionReplicationRole() == pg_sys::SESSION_REPLICATION_ROLE_REPLICA as c_int;
    match trigger.tgenabled as u8 {
        pg_sys::TRIGGER_FIRES_ALWAYS => true,
        pg_sys::TRIGGER_FIRES_ON_REPLICA => as_replica,
        pg_sys::TRIGGER_FIRES_ON_ORIGIN => !as_replica,
        _ => false,
    }
}

/// # Safety
/// `table` must be open, and the result must not outlive the next invalidation.
pub(super) unsafe fn firing_triggers<'a>(
    table: Relation,
) -> impl Iterator<Item = &'a pg_sys::Trigger> {
    // SAFETY: by the caller's promise.
    let triggers = unsafe {
        (*table)
            .trigdesc
            .as_ref()
            .map_or(&[][..], |all| memory::slice(all.triggers, all.numtriggers))
    };
    triggers.iter().filter(|trigger| fires(trigger))
}

/// The replica identity index, else a primary key that is not deferrable, and the attributes of its key.
///
/// # Safety
/// `table` must be open and locked.
pub unsafe fn key_index(table: Relation) -> Option<(Oid, Vec<usize>)> {
    // SAFETY: by the caller's promise; the table's lock keeps the index from being dropped.
    unsafe {
        let candidates = [
            pg_sys::RelationGetReplicaIndex(table),
            compat::primary_key(table),
        ];
        let oid = candidates
            .into_iter()
            .find(|&oid| oid != pg_sys::InvalidOid)?;
        let attributes = read_index(oid, |_, form| key_attributes(form).flatten().collect())?;
        Some((oid, attributes))
    }
}

/// The table's attribute for each key column of an index; `None` for an expression.
///
/// # Safety
/// `index` must be a whole row of `pg_index`, since the attributes lie beyond the struct.
pub(super) unsafe fn key_attributes(
    index: &pg_sys::FormData_pg_index,
) -> impl Iterator<Item = Option<usize>> {
    // SAFETY: by the caller's promise.
    let numbers = unsafe { memory::slice(index.indkey.values.as_ptr(), index.indnkeyatts) };
    numbers
        .iter()
        .map(|&number| usize::try_from(number - 1).ok())
}

/// Gives `read` an index's row of `pg_index`. Opening the index would wait for a REINDEX.
///
/// # Safety
/// There must be a transaction.
pub(super) unsafe fn read_index<T>(
    index: Oid,
    read: impl FnOnce(HeapTuple, &pg_sys::FormData_pg_index) -> T,
) -> Option<T> {
    // SAFETY: by the caller's promise; this cache holds rows of `pg_index`.
    unsafe {
        read_catalog(INDEXRELID, index, |row| {
            read(row, &*pg_sys::heap_tuple_get_struct(row))
        })
    }
}

/// Gives `read` the row of a system cache.
///
/// # Safety
/// There must be a transaction, and the cache's key must be one OID.
pub(super) unsafe fn read_catalog<T>(
    cache: SysCacheIdentifier::Type,
    key: Oid,
    read: impl FnOnce(HeapTuple) -> T,
) -> Option<T> {
    // SAFETY: by the caller's promise.
    unsafe {
        let row = pg_sys::SearchSysCache1(cache as c_int, key.into());
        if row.is_null() {
            return None;
        }
        let result = read(row);
        pg_sys::ReleaseSysCache(row);
        Some(result)
    }
}

/// Parses a `pg_node_tree` column of a row of this cache. Null for NULL.
///
/// # Safety
/// `row` must be of this cache, and `column` one of its columns of that type.
pub(super) unsafe fn stored_expression(
    cache: SysCacheIdentifier::Type,
    row: HeapTuple,
    column: u32,
) -> *mut Node {
    let mut is_null = false;
    // SAFETY: by the caller's promise.
    unsafe {
        let tree = pg_sys::SysCacheGetAttr(cache as c_int, row, column as i16, &mut is_null);
        if is_null {
            return null_mut();
        }
        pg_sys::stringToNode(pg_sys::text_to_cstring(tree.cast_mut_ptr())).cast()
    }
}
