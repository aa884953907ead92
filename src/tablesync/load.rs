//! What a copy does with the rows that its table has already.

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashSet;

use super::merge::deletes_cascade;
use crate::catalog::options::{OnConflict, Options};
use crate::catalog::tables::Table;
use crate::error::{Error, Result, failure};
use crate::provider::publications::PublishedTable;
use crate::relmap::{self, AttrMap, ExtraRows};
use crate::writer::{RelationWriter, ReplicatedRow};

#[derive(PartialEq, Eq)]
pub(super) enum Load {
    /// The rows are added, and a duplicate is an error.
    Insert,
    /// The rows are added, and `on_conflict` decides about a duplicate.
    Resolve,
    /// The rows are added, unless one with their key is there.
    AddMissing,
    /// All old rows are deleted first.
    Replace,
    /// Each row updates the one with its key, or else is added.
    Merge(ExtraRows),
    /// Nothing is written, and each row must be there already. It has the reason why rows are kept.
    Confirm(String),
}

impl Load {
    pub(super) fn choose(
        options: &Options,
        table: &Table,
        remote: &PublishedTable,
        writer: &mut RelationWriter,
        map: &AttrMap,
    ) -> Result<Self> {
        let has_policy =
            options.policy_of(table) != OnConflict::Error || options.conflict_handler.is_some();
        if !(table.replace_rows || has_policy) || relmap::has_no_rows(options, writer)? {
            return Ok(Load::Insert);
        }
        if !table.replace_rows {
            return Ok(Load::Resolve);
        }
        let extra = if table.is_heal {
            ExtraRows::unasked(options, table, remote.publishes_deletes)?
        } else {
            ExtraRows::of(options, table, remote, table.delete_extra)?
        };
        // Deleting a row and adding it again loses its local columns, and sets off its triggers.
        // The inbox's are meant to see that, except in a heal.
        let is_harmless =
            !table.is_heal && map.fills_every_column() && relmap::has_only_inbox_triggers(writer)?;
        match extra {
            ExtraRows::Remove if is_harmless => Ok(Load::Replace),
            extra if map.identifies_rows() => Ok(Load::Merge(extra)),
            ExtraRows::Keep(reason) if table.is_heal => Ok(Load::Confirm(reason)),
            ExtraRows::Keep(reason) => Err(cannot_merge(table, &reason)),
            ExtraRows::Remove if deletes_cascade(writer) && table.delete_extra != Some(true) => {
                Err(cannot_merge(
                    table,
                    "a foreign key would pass their deletes on",
                ))
            }
            ExtraRows::Remove => Ok(Load::Replace),
        }
    }

    /// Whether rows are only added, so that they can be written in bulk.
    pub(super) fn only_inserts(&self) -> bool {
        matches!(self, Load::Insert | Load::Replace)
    }
}

/// Proves that the changes before a heal's snapshot have left nothing to heal, in a table with no key
/// that keeps its rows. That is so for a new partition.
pub(super) struct Confirmation<'a> {
    table: &'a Table,
    reason: &'a str,
    found: FxHashSet<(Oid, (u32, u16))>,
}

/// Each row takes a scan of the table.
const MOST_CONFIRMED: usize = 20_000;

impl<'a> Confirmation<'a> {
    pub(super) fn begin(
        writer: &mut RelationWriter,
        map: &AttrMap,
        table: &'a Table,
        reason: &'a str,
    ) -> Result<Self> {
        writer.set_key_columns(&map.positions().collect::<Vec<_>>())?;
        Ok(Confirmation {
            table,
            reason,
            found: FxHashSet::default(),
        })
    }

    /// Of equal rows only one is found, so a second cannot be confirmed.
    pub(super) fn check(&mut self, writer: &mut RelationWriter, row: &ReplicatedRow) -> Result<()> {
        let is_there = self.found.len() < MOST_CONFIRMED
            && writer
                .find(row)?
                .is_some_and(|it| self.found.insert(it.place()));
        if !is_there {
            return Err(cannot_merge(self.table, self.reason));
        }
        Ok(())
    }
}

fn cannot_merge(table: &Table, reason: &str) -> Error {
    // A table that waits for a heal cannot be verified.
    let way_to_add = match table.is_heal {
        true => "insert them here, and the heal goes on by itself",
        false => "call inflow.verify with repair => true",
    };
    let hint = format!(
        "To replace all its rows, call inflow.resync_table with delete_extra => true. To add only \
         those that are missing, {way_to_add}."
    );
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        hint,
        "cannot copy table \"{}\" again: it has no key, and must keep its other rows because \
         {reason}",
        table.label()
    )
}
