//! What a copy does with the rows that its table has already.

use pgrx::pg_sys::{self, Oid};

use crate::apply::Resolver;
use crate::catalog;
use crate::catalog::subscription::{OnConflict, Options};
use crate::catalog::tables::Table;
use crate::error::{Error, Result, failure};
use crate::provider::publications::PublishedTable;
use crate::relmap::{AttrMap, ExtraRows};
use crate::writer::{RelationWriter, ReplicatedRow};

/// The triggers by which a foreign key passes a delete on to other rows.
const CASCADES: [u32; 3] = [
    pg_sys::F_RI_FKEY_CASCADE_DEL,
    pg_sys::F_RI_FKEY_SETNULL_DEL,
    pg_sys::F_RI_FKEY_SETDEFAULT_DEL,
];

#[derive(PartialEq, Eq)]
pub(super) enum Load {
    /// The rows are added, and a duplicate is an error.
    Insert,
    /// The rows are added, and `on_conflict` decides about a duplicate.
    Resolve,
    /// All old rows are deleted first.
    Replace,
    /// Each row updates the one with its key, or else is added.
    Merge(ExtraRows),
    /// The same, but a row is written only if it differs, and `on_conflict` decides about one that
    /// was changed here.
    Heal(ExtraRows),
}

impl Load {
    pub(super) fn choose(
        options: &Options,
        table: &Table,
        remote: &PublishedTable,
        writer: &mut RelationWriter,
        map: &AttrMap,
    ) -> Result<Self> {
        let has_policy = options.on_conflict != OnConflict::Error;
        if !(table.replace_rows || has_policy) || writer.is_empty()? {
            return Ok(Load::Insert);
        }
        if !table.replace_rows {
            return Ok(Load::Resolve);
        }
        if table.is_heal {
            return match ExtraRows::unasked(options, table, remote.publishes_deletes)? {
                extra if map.identifies_rows() => Ok(Load::Heal(extra)),
                ExtraRows::Remove => Ok(Load::Replace),
                ExtraRows::Keep(reason) => Err(cannot_merge(table, &reason)),
            };
        }
        // Deleting a row and adding it again loses its local columns, and sets off its triggers.
        // The inbox's are meant to see that.
        let log_change = catalog::log_change()?;
        let is_harmless = map.fills_every_column()
            && writer
                .traits()
                .trigger_functions
                .iter()
                .all(|&it| it == log_change);
        match ExtraRows::of(table, remote, table.delete_extra)? {
            ExtraRows::Remove if is_harmless || !map.identifies_rows() => Ok(Load::Replace),
            ExtraRows::Keep(reason) if !map.identifies_rows() => Err(cannot_merge(table, &reason)),
            extra => Ok(Load::Merge(extra)),
        }
    }

    /// Whether rows are only added, so that they can be written in bulk.
    pub(super) fn only_inserts(&self) -> bool {
        matches!(self, Load::Insert | Load::Replace)
    }

    pub(super) fn begin(&self, writer: &mut RelationWriter, map: &AttrMap) -> Result<()> {
        if *self == Load::Replace {
            writer.delete_all()?;
        }
        // Our rows may be older than the provider's key. Of two that share it, one is extra.
        let key: Vec<usize> = map.key_positions().collect();
        if *self == Load::Heal(ExtraRows::Remove) && !key.is_empty() {
            writer.set_key_columns(&key)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn write(
        &self,
        writer: &mut RelationWriter,
        map: &AttrMap,
        row: &ReplicatedRow,
        resolver: &mut Resolver,
    ) -> Result<()> {
        let extra = match self {
            Load::Insert | Load::Replace => return writer.queue_insert(row),
            Load::Resolve => return resolver.insert(writer, map, row),
            Load::Merge(extra) | Load::Heal(extra) => extra,
        };
        let local = writer.find(row)?;
        let is_heal = matches!(self, Load::Heal(_));
        if let Some(local) = local.as_ref().filter(|_| is_heal)
            && writer.is_unchanged_by(local, row)?
        {
            return Ok(());
        }
        // A row that holds one of this row's unique values is extra, or is out of date and comes
        // later. In that case deleting it must not take other rows along.
        let cascades = |function: &Oid| CASCADES.contains(&function.to_u32());
        if *extra == ExtraRows::Remove && !writer.traits().trigger_functions.iter().any(cascades) {
            for other in writer.find_conflicts(row, local.as_ref())? {
                writer.delete_found(&other)?;
            }
        }
        match local {
            Some(local) if is_heal => resolver.update(writer, &local, row),
            Some(local) => writer.update_found(&local, row).map(|_| ()),
            None => resolver.insert(writer, map, row),
        }
    }

    pub(super) fn end(&self, writer: &mut RelationWriter) -> Result<()> {
        if let Load::Merge(ExtraRows::Remove) | Load::Heal(ExtraRows::Remove) = self {
            writer.delete_untouched()?;
        }
        Ok(())
    }
}

fn cannot_merge(table: &Table, reason: &str) -> Error {
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "To replace all its rows, call inflow.resync_table with delete_extra => true. To add only \
         those that are missing, call inflow.verify with repair => true.",
        "cannot copy table \"{}\" again: it has no key, and must keep its other rows because \
         {reason}",
        table.label()
    )
}
