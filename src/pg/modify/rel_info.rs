//! What we know about a table and its partitions. It is kept across transactions, until the server
//! invalidates it.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::rc::Rc;

use pgrx::pg_sys::SysCacheIdentifier::{INDEXRELID, PARTRELID};
use pgrx::pg_sys::{self, Oid, Relation, SysCacheIdentifier};
use rustc_hash::FxHashMap;

use super::descriptor::{Column, Definition, Descriptor};
use super::purity;
use super::relcache::{
    check_writable, firing_triggers, is_partitioned, key_attributes, key_index, name_of,
    read_catalog, read_index, stored_expression,
};
use super::tid_cache::TidCache;
use crate::error::Result;
use crate::pg::watch::Watch;
use crate::pg::{compat, memory, plain, sys, text};

/// What writing to a table sets off, across all its partitions. It tells a caller which shortcuts
/// are safe. While another session has a partition locked, its checks, indexes and code are taken
/// to be the worst, and its triggers are not listed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Traits {
    /// The functions of the triggers that fire under the present `session_replication_role`.
    pub trigger_functions: Vec<Oid>,
    /// Those of them that fire for each row that is inserted.
    pub insert_triggers: Vec<Oid>,
    /// Those that fire for each row that is updated.
    pub update_triggers: Vec<Oid>,
    /// Those that fire for each row that is deleted.
    pub delete_triggers: Vec<Oid>,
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
    /// The positions of the columns of a deferrable primary key, which rows may share for a time.
    pub deferrable_key: Vec<usize>,
    /// The positions of the columns that decide a row's partition, at any level.
    pub partition_columns: Vec<usize>,
    /// The tables that hold our rows: the table itself, or its partitions but for foreign ones.
    pub leaves: Vec<Oid>,
    pub tid_caches: RefCell<FxHashMap<Oid, TidCache>>,
    /// Partitions that could not be read, because another session had them locked.
    unread: Vec<Oid>,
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
    /// `table` must be open and locked. Reading it may evaluate its expressions, so the current
    /// user must be the one as whom its code runs.
    pub unsafe fn of(table: Relation) -> Result<Rc<RelInfo>> {
        // SAFETY: by the caller's promise.
        unsafe {
            let oid = (*table).rd_id;
            let earlier = CACHE.with_borrow(|cache| cache.get(&oid).cloned());
            let can_learn_more = |info: &RelInfo| {
                info.unread
                    .iter()
                    .any(|&oid| with_partition(oid, |_| ()).is_some())
            };
            if let Some(info) = earlier
                .as_ref()
                .filter(|info| info.is_current() && !can_learn_more(info))
            {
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

/// The traits that a worker would find, for any user to see. `None` if the table is gone, or another
/// session has it locked.
#[cfg(feature = "extension")]
pub fn replica_traits(table: Oid) -> Option<Traits> {
    use crate::pg::user::{Impersonation, LocalSettings};
    assert!(crate::pg::transaction::is_active());
    // SAFETY: there is a transaction, and the table is read while it is locked, as its owner.
    unsafe {
        with_partition(table, |table| {
            let _owner = Impersonation::restricted((*(*table).rd_rel).relowner);
            let settings = LocalSettings::begin();
            settings.set(c"session_replication_role", c"replica");
            Some(memory::scratch(|| read(table)).ok()?.traits)
        })?
    }
}

unsafe fn deferrable_key(table: Relation, descriptor: &Descriptor) -> Vec<usize> {
    let position = |index| descriptor.columns().iter().position(|it| it.index == index);
    // SAFETY: the caller has `table` open and locked, and the list is one of OIDs.
    unsafe {
        let indexes = memory::oids(pg_sys::RelationGetIndexList(table));
        let key = indexes.into_iter().find_map(|index| {
            read_index(index, |_, form| {
                (form.indisprimary && !form.indimmediate).then(|| {
                    key_attributes(form)
                        .flatten()
                        .filter_map(position)
                        .collect()
                })
            })?
        });
        key.unwrap_or_default()
    }
}

/// `None` if the partition is gone, or another session has it locked. We do not wait, because
/// maintenance of one partition must not hold up the rows that go to the others.
unsafe fn with_partition<T>(oid: Oid, read: impl FnOnce(Relation) -> T) -> Option<T> {
    const LOCK: c_int = pg_sys::AccessShareLock as c_int;
    // SAFETY: the caller is in a transaction, and the partition is open only while it is locked.
    unsafe {
        if !pg_sys::ConditionalLockRelationOid(oid, LOCK) {
            return None;
        }
        let partition = pg_sys::try_relation_open(oid, pg_sys::NoLock as c_int);
        let result = (!partition.is_null()).then(|| {
            let result = read(partition);
            pg_sys::relation_close(partition, pg_sys::NoLock as c_int);
            result
        });
        pg_sys::UnlockRelationOid(oid, LOCK);
        result
    }
}

/// The positions of the columns that a partitioned table's key reads. It needs no lock, since a key
/// never changes.
unsafe fn partition_key_columns(table: Oid, descriptor: &Descriptor) -> Vec<usize> {
    // Columns of `pg_partitioned_table`, which pgrx does not bind.
    const PARTATTRS: i16 = 5;
    const PARTEXPRS: u32 = 8;
    const OFFSET: c_int = pg_sys::FirstLowInvalidHeapAttributeNumber;
    // SAFETY: the caller is in a transaction, and this cache holds rows of `pg_partitioned_table`.
    unsafe {
        let mut numbers = null_mut();
        read_catalog(PARTRELID, table, |row| {
            let plain = pg_sys::SysCacheGetAttr(PARTRELID as c_int, row, PARTATTRS, &mut false);
            let plain = plain.cast_mut_ptr::<pg_sys::int2vector>();
            pg_sys::pull_varattnos(
                stored_expression(PARTRELID, row, PARTEXPRS),
                1,
                &mut numbers,
            );
            for &number in memory::slice((&raw const (*plain).values).cast::<i16>(), (*plain).dim1)
            {
                // Zero stands for an expression here, but for the whole row in the set.
                if number != 0 {
                    numbers = pg_sys::bms_add_member(numbers, c_int::from(number) - OFFSET);
                }
            }
        });
        let is_read = |&position: &usize| {
            let name = &descriptor.columns()[position].name;
            let name = text::to_server_c(name).expect("a column's name has no zero byte");
            let number = c_int::from(pg_sys::get_attnum(table, name.as_ptr()));
            [0, number]
                .iter()
                .any(|number| pg_sys::bms_is_member(number - OFFSET, numbers))
        };
        (0..descriptor.columns().len()).filter(is_read).collect()
    }
}

unsafe fn read(root: Relation) -> Result<RelInfo> {
    let watch = Watch::new();
    // SAFETY: the caller has `root` open. Without its lock, only the catalog is asked about a
    // partition, by calls that allow for one that is gone.
    unsafe {
        watch.add((*root).rd_id);
        check_writable(root)?;
        let descriptor = Descriptor(Rc::new(define(root)));
        let mut traits = Traits {
            partitioned: is_partitioned(root),
            ..Traits::default()
        };
        let (mut leaves, mut partition_columns, mut unread) = (Vec::new(), Vec::new(), Vec::new());
        let members = if traits.partitioned {
            memory::oids(sys::find_all_inheritors(
                (*root).rd_id,
                pg_sys::NoLock as c_int,
                null_mut(),
            ))
        } else {
            vec![(*root).rd_id]
        };
        for oid in members {
            watch.add(oid);
            let class = read_catalog(SysCacheIdentifier::RELOID, oid, |row| {
                let class = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_class>(row);
                (class.relkind as u8, class.relpersistence as u8)
            });
            match class {
                Some((pg_sys::RELKIND_RELATION, _)) => leaves.push(oid),
                Some((pg_sys::RELKIND_PARTITIONED_TABLE, _)) => {
                    partition_columns.extend(partition_key_columns(oid, &descriptor))
                }
                // A foreign partition is refused only when a row is routed to it.
                _ => continue,
            }
            traits.unlogged |= !matches!(class, Some((_, pg_sys::RELPERSISTENCE_PERMANENT)));
            // A conditional lock is refused while another session queues for the table, even though
            // we hold a stronger one.
            if oid == (*root).rd_id {
                add_traits(root, &mut traits);
            } else if with_partition(oid, |member| add_traits(member, &mut traits)).is_none() {
                unread.push(oid);
                traits.calls_user_code = true;
                traits.has_checks = true;
                traits.has_other_unique_index = true;
            }
        }
        partition_columns.sort_unstable();
        partition_columns.dedup();
        let replication_role = pg_sys::SessionReplicationRole;
        Ok(RelInfo {
            unread,
            deferrable_key: deferrable_key(root, &descriptor),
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
    // SAFETY: the caller has `table` open and locked, and the columns named hold expressions.
    unsafe {
        for trigger in firing_triggers(table) {
            use pg_sys::{
                TRIGGER_TYPE_DELETE as DELETE, TRIGGER_TYPE_INSERT as INSERT,
                TRIGGER_TYPE_ROW as ROW, TRIGGER_TYPE_UPDATE as UPDATE,
            };
            for (bits, functions) in [
                (0, &mut traits.trigger_functions),
                (ROW | INSERT, &mut traits.insert_triggers),
                (ROW | UPDATE, &mut traits.update_triggers),
                (ROW | DELETE, &mut traits.delete_triggers),
            ] {
                if trigger.tgtype as u32 & bits == bits && !functions.contains(&trigger.tgfoid) {
                    functions.push(trigger.tgfoid);
                }
            }
        }
        traits.has_checks |= (*(*table).rd_att)
            .constr
            .as_ref()
            .is_some_and(|c| c.num_check > 0 || c.has_generated_stored);
        traits.calls_user_code |= purity::table_calls_user_code(table);
        let key = key_index(table).map(|(oid, _)| oid);
        for oid in memory::oids(pg_sys::RelationGetIndexList(table)) {
            read_index(oid, |row, form| {
                traits.has_other_unique_index |=
                    Some(oid) != key && (form.indisunique || form.indisexclusion);
                for column in [
                    pg_sys::Anum_pg_index_indexprs,
                    pg_sys::Anum_pg_index_indpred,
                ] {
                    traits.calls_user_code |=
                        purity::calls_user_code(stored_expression(INDEXRELID, row, column));
                }
            });
        }
    }
}
