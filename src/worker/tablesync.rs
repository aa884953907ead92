//! Tablesync workers: a batch of copies, of every table that is due, under one snapshot.
//!
//! The process that holds the snapshot leads the batch, and copies too. For a new slot that is the
//! apply worker. For tables that come later it is a tablesync worker, so that the apply worker can
//! go on streaming. In `pg_stat_activity` these are `pg_inflow copier`.

use std::time::Duration;

use super::{Assignment, enter, long_patience, report_error};
use crate::catalog::errors::ErrorReport;
use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::tables::{self, Table, TableState};
use crate::error::{Error, Result};
use crate::error_class::ErrorClass;
use crate::pg::backend::process::{self, Child};
use crate::pg::backend::server;
use crate::pg::text;
use crate::pg::transaction::transaction;
use crate::provider::Provider;
use crate::provider::slot::Snapshot;
use crate::shmem::{Counter, Shared, SyncSlot};
use crate::tablesync::TableSync;
use crate::{crash_point, settings};

/// Without a snapshot, the worker takes one and leads a batch.
pub(super) fn start(shared: Shared, snapshot: Option<&Snapshot>) -> Option<Child> {
    Assignment::new(shared, snapshot.cloned()).start("pg_inflow copier", "inflow_copier_main")
}

pub fn main(argument: &str) -> Result<()> {
    let assignment = Assignment::read(argument);
    let Some(shared) = assignment.shared() else {
        return Ok(());
    };
    let Some(sync_slot) = shared.claim_sync_slot() else {
        return Ok(());
    };
    let is_wanted = |found: &Subscription| found.enabled && found.owner() == shared.owner();
    let Some(subscription) = enter(shared, assignment.subscription)?.filter(is_wanted) else {
        return Ok(());
    };
    if let Some(snapshot) = &assignment.snapshot {
        return copy_tables(&subscription, shared, sync_slot, snapshot);
    }
    match take_snapshot(&subscription, shared) {
        Ok((snapshot, _holder)) => lead(&subscription, shared, sync_slot, &snapshot),
        Err(error) => blame_batch(&subscription, shared, error),
    }
}

/// The snapshot lasts as long as the connection does.
fn take_snapshot(subscription: &Subscription, shared: Shared) -> Result<(Snapshot, Provider)> {
    let mut holder = subscription.connect(Purpose::Snapshot)?;
    holder.set_patience(long_patience(shared));
    Ok((holder.take_snapshot()?, holder))
}

fn due(subscription: &Subscription) -> Result<Vec<Table>> {
    let mut tables = transaction(|| tables::load(subscription.id))?;
    tables.retain(|table| table.state == TableState::Copying);
    Ok(tables)
}

/// An error that strikes before any one table is shown on the first.
fn blame_batch(subscription: &Subscription, shared: Shared, error: Error) -> Result<()> {
    match due(subscription)?.iter().map(|table| table.id).min() {
        Some(first) => report_error(subscription, shared, first, &Box::from(error)),
        None => Ok(()),
    }
}

/// Returns when the snapshot is no longer needed. With no worker to spare, it copies alone.
pub(super) fn lead(
    subscription: &Subscription,
    shared: Shared,
    sync_slot: &SyncSlot,
    snapshot: &Snapshot,
) -> Result<()> {
    let wanted = due(subscription)?.len().min(settings::max_copy_workers());
    let helpers: Vec<Child> = (1..wanted)
        .map_while(|_| start(shared, Some(snapshot)))
        .collect();
    if wanted > 0 {
        copy_tables(subscription, shared, sync_slot, snapshot)?;
    }
    while !helpers.iter().all(Child::has_exited) {
        process::wait(Duration::from_secs(1), None);
    }
    Ok(())
}

fn copy_tables(
    subscription: &Subscription,
    shared: Shared,
    sync_slot: &SyncSlot,
    snapshot: &Snapshot,
) -> Result<()> {
    let mut sync = match TableSync::new(subscription, snapshot, sync_slot, long_patience(shared)) {
        Ok(sync) => sync,
        Err(error) => return blame_batch(subscription, shared, error),
    };
    for (table, remote) in transaction(|| sync.plan())? {
        let label = table.label();
        process::report_activity(true, &text::to_server_c(&format!("copying {label}"))?);
        let outcome = sync.copy_table(&table, remote);
        sync_slot.clear();
        match outcome {
            Ok(None) => {}
            Ok(Some(copied)) => {
                // Whatever synchronous_commit says, a crash must not undo a finished copy.
                server::flush_last_commit();
                crash_point::reached("after_copy_commit");
                subscription.log(format_args!(
                    "has copied {} rows of table \"{label}\"",
                    copied.rows
                ));
                shared
                    .statistics()
                    .add(Counter::Conflicts, copied.conflicts);
                shared.announce_change();
                let options = &subscription.options;
                if copied.rows > 0 && (options.create_tables || options.follow_schema) {
                    // The table can do without, and may be gone already.
                    transaction(|| crate::ddl::owed::analyze(table.local())).ok();
                }
            }
            Err(error) => {
                let is_cut_off = ErrorClass::of(error.sqlstate()) == ErrorClass::Connection;
                if transaction(|| table.is_in_state(TableState::Copying))? {
                    let error = ErrorReport {
                        relation: Some(table.local()),
                        ..*Box::from(error)
                    };
                    report_error(subscription, shared, table.id, &error)?;
                }
                if is_cut_off {
                    break;
                }
            }
        }
        process::report_statistics(true);
    }
    Ok(())
}
