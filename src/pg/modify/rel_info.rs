//! What we know about a table and its partitions. It is kept across transactions, until the server
//! invalidates it.

use std::cell::RefCell;
use std::ffi::c_int;
use std::rc::Rc;

use pgrx::pg_sys::{self, Oid, Relation};
use rustc_hash::FxHashMap;

use super::descriptor::{Column, Definition, Descriptor};
use super::purity;
use super::tid_cache::TidCache;
use crate::error::{Error, Result};
use crate::pg::watch::Watch;
use crate::pg::{compat, memory, plain, sys, text, transaction};

/// What writing to a table sets off, across all its partitions. It tells a caller which shortcuts
/// are safe.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Traits {
    /// The functions of the triggers that fire under the present `session_replication_role`.
    pub trigger_functions: Vec<Oid>,
    /// A default, check, domain, index or partition key calls a function that might read or write
    /// tables.
    pub calls_user_code: bool,
    /// There is a CHECK constraint, or a generated column, which might reject a value.
    pub has_checks: bool,
    /// Some index other than the key's is unique or exclusive.
    pub has_other_unique_index: bool,
    /// The table is partitioned.
    pub partitioned: bool,
    /// A crash empties the table, or one of its partitions.
    pub unlogged: bool,
}

impl Traits {
    /// No code runs that could see when, or in which order, rows are written.
    pub fn is_plain(&self) -> bool {
        self.trigger_functions.is_empty() && !self.calls_user_code
    }
}

pub(super) struct RelInfo {
    pub descriptor: Descriptor,
    pub traits: Traits,
    /// The positions of the columns that decide a row's partition, at any level.
    pub partition_columns: Vec<usize>,
    /// The tables that hold rows: the partitions, or the table itself.
    pub leaves: Vec<Oid>,
    pub tid_caches: RefCell<FxHashMap<Oid, TidCache>>,
    replication_role: c_int,
    watch: Watch,
}

thread_local! {
    static CACHE: RefCell<FxHashMap<Oid, Rc<RelInfo>>> = RefCell::default();
}

impl RelInfo {
    #[inline]
    pub fn is_current(&self) -> bool {
        self.watch.is_quiet() && self.replication_role == plain::SessionReplicationRole()
    }

    /// # Safety
    /// `table` must be open and locked.
    pub unsafe fn of(table: Relation) -> Result<Rc<RelInfo>> {
        // SAFETY: by the caller's promise.
        unsafe {
            let oid = (*table).rd_id;
            let earlier = CACHE.with_borrow(|cache| cache.get(&oid).cloned());
            if let Some(info) = earlier.as_ref().filter(|info| info.is_current()) {
                return Ok(info.clone());
            }
            let mut info = memory::scratch(|| read(table))?;
            if let Some(earlier) =
                earlier.filter(|earlier| earlier.descriptor.0 == info.descriptor.0)
            {
                info.descriptor = earlier.descriptor.clone();
            }
            let info = Rc::new(info);
            CACHE.with_borrow_mut(|cache| cache.insert(oid, info.clone()));
            Ok(info)
        }
    }
}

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

/// The replica identity index, else the primary key, and the attributes of its key.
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
        let index = pg_sys::index_open(oid, pg_sys::AccessShareLock as c_int);
        let attributes = key_attributes(&*(*index).rd_index).flatten().collect();
        pg_sys::index_close(index, pg_sys::AccessShareLock as c_int);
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

unsafe fn read(root: Relation) -> Result<RelInfo> {
    const LOCK: c_int = pg_sys::AccessShareLock as c_int;
    let watch = Watch::new();
    // SAFETY: the caller has `root` open, and each partition is open and locked while it is read.
    unsafe {
        watch.add((*root).rd_id);
        check_writable(root)?;
        let descriptor = Descriptor(Rc::new(define(root)));
        let mut traits = Traits {
            partitioned: is_partitioned(root),
            ..Traits::default()
        };
        let (mut leaves, mut partition_columns) = (Vec::new(), Vec::new());
        let members = match traits.partitioned {
            true => memory::oids(sys::find_all_inheritors(
                (*root).rd_id,
                0,
                std::ptr::null_mut(),
            )),
            false => vec![(*root).rd_id],
        };
        for oid in members {
            watch.add(oid);
            let member = pg_sys::try_relation_open(oid, LOCK);
            if member.is_null() {
                continue;
            }
            add_traits(member, &mut traits);
            if is_partitioned(member) {
                let routes_by = |column: &Column| {
                    let name =
                        text::to_server_c(&column.name).expect("a column's name has no zero byte");
                    let number = c_int::from(pg_sys::get_attnum(oid, name.as_ptr()));
                    let set = pg_sys::bms_make_singleton(
                        number - pg_sys::FirstLowInvalidHeapAttributeNumber,
                    );
                    sys::has_partition_attrs(member, set, std::ptr::null_mut())
                };
                let columns = descriptor.columns().iter().enumerate();
                partition_columns.extend(
                    columns
                        .filter(|(_, column)| routes_by(column))
                        .map(|(position, _)| position),
                );
            } else {
                leaves.push(oid);
            }
            pg_sys::relation_close(member, LOCK);
        }
        partition_columns.sort_unstable();
        partition_columns.dedup();
        let replication_role = pg_sys::SessionReplicationRole;
        Ok(RelInfo {
            descriptor,
            traits,
            partition_columns,
            leaves,
            tid_caches: RefCell::default(),
            replication_role,
            watch,
        })
    }
}

unsafe fn define(table: Relation) -> Definition {
    // SAFETY: the caller has `table` open and locked.
    unsafe {
        let row_type = (*table).rd_att;
        let attributes = (0..(*row_type).natts as usize)
            .map(|index| (index, compat::attribute(row_type, index)));
        let columns: Vec<Column> = attributes
            .filter(|(_, attribute)| !attribute.attisdropped)
            .map(|(index, attribute)| Column {
                name: text::from_server_c(attribute.attname.data.as_ptr()).unwrap_or_default(),
                index,
                type_oid: attribute.atttypid,
                base_type_oid: pg_sys::getBaseType(attribute.atttypid),
                typmod: attribute.atttypmod,
                generated: attribute.attgenerated != 0,
            })
            .collect();
        let key = key_index(table).map_or(Vec::new(), |(_, attributes)| attributes);
        let key = key
            .iter()
            .filter_map(|&index| columns.iter().position(|column| column.index == index))
            .collect();
        let schema =
            text::from_server_c(pg_sys::get_namespace_name((*(*table).rd_rel).relnamespace));
        Definition {
            oid: (*table).rd_id,
            schema: schema.unwrap_or_default(),
            name: name_of(table),
            columns,
            key,
        }
    }
}

unsafe fn add_traits(table: Relation, traits: &mut Traits) {
    // SAFETY: the caller has `table` open and locked, and each index is open while it is read.
    unsafe {
        for trigger in firing_triggers(table) {
            if !traits.trigger_functions.contains(&trigger.tgfoid) {
                traits.trigger_functions.push(trigger.tgfoid);
            }
        }
        traits.unlogged |=
            (*(*table).rd_rel).relpersistence as u8 != pg_sys::RELPERSISTENCE_PERMANENT;
        traits.has_checks |= (*(*table).rd_att)
            .constr
            .as_ref()
            .is_some_and(|c| c.num_check > 0 || c.has_generated_stored);
        traits.calls_user_code |= purity::table_calls_user_code(table);
        let key = key_index(table).map(|(oid, _)| oid);
        for oid in memory::oids(pg_sys::RelationGetIndexList(table)) {
            let index = pg_sys::index_open(oid, pg_sys::AccessShareLock as c_int);
            let form = &*(*index).rd_index;
            traits.has_other_unique_index |=
                Some(oid) != key && (form.indisunique || form.indisexclusion);
            traits.calls_user_code |= purity::index_calls_user_code(index);
            pg_sys::index_close(index, pg_sys::AccessShareLock as c_int);
        }
    }
}
