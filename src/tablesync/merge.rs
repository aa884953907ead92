//! Copying into a table by key, so that the rows that both sides have stay in place.
//!
//! The hazard is a row of ours that holds a unique value which a copied row needs. It may be extra,
//! or out of date, or just as right as the copied one, and only the end of the copy tells which. So
//! the copied row waits until then.

use pgrx::pg_sys::{self, Oid, TransactionId};
use rustc_hash::FxHashMap;

use crate::apply::Resolver;
use crate::apply::unique_order::{Update, update_in_order};
use crate::error::{Result, failure};
use crate::pg::modify::Rows;
use crate::pg::transaction;
use crate::relmap::{self, AttrMap, ExtraRows};
use crate::writer::{FoundRow, RelationWriter, ReplicatedRow};

/// The triggers by which a foreign key passes a delete on to other rows.
const CASCADES: [u32; 3] = [
    pg_sys::F_RI_FKEY_CASCADE_DEL,
    pg_sys::F_RI_FKEY_SETNULL_DEL,
    pg_sys::F_RI_FKEY_SETDEFAULT_DEL,
];

/// Rows that wait are kept in memory.
const MOST_WAITING: usize = 1_000_000;

pub(super) fn deletes_cascade(writer: &RelationWriter) -> bool {
    let mut functions = writer.traits().trigger_functions.iter();
    functions.any(|function| CASCADES.contains(&function.to_u32()))
}

/// Our rows that stand for a copied row, as a bit for each item of each block.
#[derive(Default)]
struct Paired(FxHashMap<(Oid, u32, u16), u128>);

impl Paired {
    fn word_and_bit(row: &FoundRow) -> ((Oid, u32, u16), u128) {
        let (table, (block, item)) = row.place();
        ((table, block, item / 128), 1 << (item % 128))
    }

    fn add(&mut self, row: &FoundRow) {
        let (word, bit) = Self::word_and_bit(row);
        *self.0.entry(word).or_default() |= bit;
    }

    fn has(&self, row: &FoundRow) -> bool {
        let (word, bit) = Self::word_and_bit(row);
        self.0.get(&word).is_some_and(|bits| bits & bit != 0)
    }
}

pub(super) struct Merge<'a> {
    map: &'a AttrMap,
    removes_extra: bool,
    /// A row is written only if it differs, and `on_conflict` decides about one that was changed here.
    is_heal: bool,
    /// The rows of this transaction are copied ones, unless a trigger may write some too.
    own_xid: Option<TransactionId>,
    paired: Paired,
    updates: Vec<Update>,
    inserts: Vec<ReplicatedRow>,
    obstacles: Vec<FoundRow>,
}

impl<'a> Merge<'a> {
    pub(super) fn begin(
        writer: &mut RelationWriter,
        map: &'a AttrMap,
        extra: &ExtraRows,
        is_heal: bool,
    ) -> Result<Self> {
        let removes_extra = *extra == ExtraRows::Remove;
        let key: Vec<usize> = map.key_positions().collect();
        match map.wider_local_key() {
            // A row that differs in the rest of our key may be another source's.
            Some(ours) if !removes_extra => writer.set_unique_key_columns(ours)?,
            // Our rows may be older than the provider's key. Of two that share it, one is extra.
            _ if is_heal && removes_extra && !key.is_empty() => writer.set_key_columns(&key)?,
            _ => {}
        }
        Ok(Merge {
            map,
            removes_extra,
            is_heal,
            own_xid: relmap::has_only_inbox_triggers(writer)?.then(transaction::current_xid),
            paired: Paired::default(),
            updates: Vec::new(),
            inserts: Vec::new(),
            obstacles: Vec::new(),
        })
    }

    fn is_paired(&self, row: &FoundRow) -> bool {
        self.own_xid == Some(row.xmin()) || self.paired.has(row)
    }

    pub(super) fn write(
        &mut self,
        writer: &mut RelationWriter,
        row: &ReplicatedRow,
        resolver: &mut Resolver,
    ) -> Result<()> {
        // Our key may take two of the provider's rows for one. The second is then a duplicate.
        let local = writer.find(row)?.filter(|local| !self.is_paired(local));
        if let Some(local) = &local {
            self.paired.add(local);
            if self.is_heal && writer.is_unchanged_by(local, row)? {
                return Ok(());
            }
        }
        let obstacles = writer.find_conflicts(row, local.as_ref())?;
        if !obstacles.is_empty() {
            self.obstacles.extend(obstacles);
            return self.put_off(local, row.clone());
        }
        match &local {
            Some(local) => update(writer, resolver, self.is_heal, local, row)?,
            None if self.is_heal && resolver.is_deleted_later(writer, "insert_deleted", row)? => {}
            None => writer.insert(row)?,
        }
        if self.own_xid.is_none()
            && let Some(written) = writer.find(row)?
        {
            self.paired.add(&written);
        }
        Ok(())
    }

    fn put_off(&mut self, local: Option<FoundRow>, new: ReplicatedRow) -> Result<()> {
        if self.updates.len() + self.inserts.len() >= MOST_WAITING {
            return Err(failure!(
                ERRCODE_PROGRAM_LIMIT_EXCEEDED,
                "Empty the table, or drop its other unique indexes until the copy has ended.",
                "over {MOST_WAITING} rows of table \"{}\" need unique values that other rows hold",
                self.map.local().name()
            ));
        }
        match local {
            Some(old) => self.updates.push(Update { old, new }),
            None => self.inserts.push(new),
        }
        Ok(())
    }

    /// What is still in a copied row's way after this is a conflict, for `on_conflict` to decide.
    pub(super) fn end(
        self,
        writer: &mut RelationWriter,
        resolver: &mut Resolver,
        source: Option<&ReplicatedRow>,
    ) -> Result<()> {
        if self.removes_extra {
            writer.delete_like(Rows::Untouched, source)?;
            // Finding these has locked them, so that spared them. One that has been updated since is
            // no longer found.
            for obstacle in self.obstacles.iter().filter(|row| !self.is_paired(row)) {
                if source.map_or(Ok(true), |source| writer.is_unchanged_by(obstacle, source))? {
                    writer.delete_found(obstacle)?;
                }
            }
        }
        let may_lift = !deletes_cascade(writer);
        let write = |writer: &mut RelationWriter, Update { old, new }: &Update| {
            update(writer, resolver, self.is_heal, old, new)
        };
        for Update { old, new } in update_in_order(writer, self.updates, may_lift, write)? {
            resolver.update(writer, &old, &new, true)?;
        }
        let insert = |row| resolver.insert(writer, self.map, row);
        self.inserts.iter().try_for_each(insert)
    }
}

fn update(
    writer: &mut RelationWriter,
    resolver: &mut Resolver,
    is_heal: bool,
    local: &FoundRow,
    row: &ReplicatedRow,
) -> Result<()> {
    if is_heal {
        return resolver.update(writer, local, row, true);
    }
    writer.update_found(local, row)?;
    Ok(())
}
