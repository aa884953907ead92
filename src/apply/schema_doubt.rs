//! What a Relation message betrays of a change to the schema, though it shows none.
//!
//! The provider describes a table again after any DDL on it. Before a change that is published
//! through the root, it describes the root and then the partition.

use std::rc::Rc;

use super::ApplyError;
use super::applier::Config;
use super::backlog::Disposal;
use crate::catalog::tables::{Table, TableState};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::report;
use crate::protocol::pgoutput::RelationId;
use crate::provider::shape::Index;
use crate::relmap::{ExtraRows, RelMap};

/// `previous` is the relation that was described just before. Returns the table in doubt, and why.
pub(super) fn at_relation(
    config: &Config,
    relmap: &RelMap,
    lsn: Lsn,
    previous: Option<RelationId>,
    id: RelationId,
) -> Option<(RelationId, ApplyError)> {
    let is_known = |table: &Table| config.knows_schema(lsn, Some(table.local()));
    if let Some(table) = relmap.followed(id) {
        // A unique index that the provider has dropped would raise no error here. The policy would
        // take two of its rows for rivals.
        let has_policy = config.options.has_policy();
        let is_in_doubt = has_policy && !is_known(table) && has_second_unique_index(table);
        let table = table.label();
        return is_in_doubt.then_some((id, ApplyError::UnknownSchema { table }));
    }
    let root = relmap.followed(previous?)?;
    let shape = root.remote_layout.shape.as_ref()?;
    shape.member(root.remote_oid)?.partitioning.as_ref()?;
    if shape.member(id).is_some() {
        return None;
    }
    let is_applied = Disposal::of(root.state, root.copied_at_lsn, lsn) == Disposal::Apply;
    let keepers = config.keep_lost_partitions.as_ref();
    let keeps_rows = keepers.is_none_or(|tables| tables.contains(&root.local()));
    let table = root.label();
    let error = if !is_known(root) {
        ApplyError::UnknownSchema { table }
    } else if is_applied && !keeps_rows && root.remote_layout.left_at.is_none() {
        ApplyError::LostPartition { table }
    } else {
        return None;
    };
    Some((root.remote_oid, error))
}

/// `publish_via_partition_root` may be switched and switched back between two looks. The catalog
/// keeps no trace of that, but the changes of that time come for a relation that is not subscribed.
pub(super) fn at_stray(
    config: &Config,
    relatives: &[Rc<Table>],
    label: impl FnOnce() -> String,
    lsn: Lsn,
) -> Option<ApplyError> {
    let would_miss = |table: &&Rc<Table>| {
        let floor = config.snapshot_floors.get(&table.local());
        table.state != TableState::Pending
            && table.remote_layout.left_at.is_none()
            && table.copied_at_lsn <= lsn
            && floor.is_none_or(|&floor| floor <= lsn)
    };
    let relatives = relatives.iter().filter(would_miss);
    let relatives: Vec<_> = relatives.map(|table| table.local()).collect();
    // Only the stream's own applier can have a table healed.
    if relatives.is_empty() || config.keep_lost_partitions.is_none() {
        return None;
    }
    let table = label();
    Some(match config.knows_schema(lsn, None) {
        true => ApplyError::SentForRelative { table, relatives },
        false => ApplyError::UnknownSchema { table },
    })
}

/// A heal makes up for the changes of a stray, but not for the rows that the provider has lost since.
pub(super) fn warn_of_kept_rows(config: &Config, relatives: &[Rc<Table>], lsn: Lsn) -> Result<()> {
    let misses = |it: &&Rc<Table>| it.copied_at_lsn <= lsn && (it.is_heal || it.has_had_copy());
    for table in relatives.iter().filter(misses) {
        let shape = table.remote_layout.shape.as_ref();
        let publishes_deletes = shape.is_some_and(|it| it.publishes_deletes);
        if let ExtraRows::Keep(reason) =
            ExtraRows::unasked(&config.options, table, publishes_deletes)?
        {
            let warning = failure!(
                ERRCODE_WARNING,
                "A heal brings the rows that the provider still has. Switch publish_via_partition_root only while \
                 the subscription is current and the table is quiet.",
                "table \"{}\" keeps its rows, because {reason}, but misses changes from {lsn} on, which were sent \
                 for another table of its partition tree",
                table.label()
            );
            report::ereport(pgrx::PgLogLevel::WARNING, warning);
            break;
        }
    }
    Ok(())
}

/// The message itself shows a change of the identity.
fn has_second_unique_index(table: &Table) -> bool {
    let member = table.remote_layout.member(table.remote_oid);
    member.is_some_and(|member| {
        let is_second = |index: &Index| index.is_unique && Some(index) != member.identity_index();
        member.indexes.iter().any(is_second)
    })
}
