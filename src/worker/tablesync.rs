//! Tablesync workers: a batch of copies, of every table that is due, under one snapshot.
//!
//! One of them leads the batch, and copies too. It takes the snapshot, or for a new slot is given
//! that of the apply worker. In `pg_stat_activity` these are `pg_inflow copier`.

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

/// Starts the leader of a batch. Without a snapshot, it takes one.
pub(super) fn start_leader(shared: Shared, snapshot: Option<&Snapshot>) -> Option<Child> {
    start(Assignment {
        snapshot: snapshot.cloned(),
        leads: true,
        ..Assignment::new(shared)
    })
}

fn start(assignment: Assignment) -> Option<Child> {
    assignment.start("pg_inflow copier", "inflow_copier_main")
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
        let work = if assignment.leads { lead } else { help };
        return work(&subscription, shared, sync_slot, snapshot);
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
    Ok((super::awaiting_snapshot(|| holder.take_snapshot())?, holder))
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
    if due(subscription)?.is_empty() {
        return Ok(());
    }
    let begin = || {
        let mut sync = TableSync::new(subscription, snapshot, sync_slot, long_patience(shared))?;
        let tasks = split_large_tables(subscription, shared, &mut sync)?;
        Ok((sync, tasks))
    };
    let (sync, tasks) = match begin() {
        Ok(begun) => begun,
        Err(error) => return blame_batch(subscription, shared, error),
    };
    let helper = || Assignment {
        snapshot: Some(snapshot.clone()),
        ..Assignment::new(shared)
    };
    let wanted = tasks.min(settings::max_copy_workers());
    let helpers: Vec<Child> = (1..wanted).map_while(|_| start(helper())).collect();
    copy_tables(subscription, shared, sync_slot, sync)?;
    while !helpers.iter().all(Child::has_exited) {
        process::wait(Duration::from_secs(1), None);
    }
    Ok(())
}

fn help(
    subscription: &Subscription,
    shared: Shared,
    sync_slot: &SyncSlot,
    snapshot: &Snapshot,
) -> Result<()> {
    match TableSync::new(subscription, snapshot, sync_slot, long_patience(shared)) {
        Ok(sync) => copy_tables(subscription, shared, sync_slot, sync),
        Err(error) => blame_batch(subscription, shared, error),
    }
}

/// Returns how many tables and ranges there are to copy.
fn split_large_tables(
    subscription: &Subscription,
    shared: Shared,
    sync: &mut TableSync,
) -> Result<usize> {
    let plan = transaction(|| sync.plan())?;
    let mut tasks = plan.len();
    let published = plan
        .into_iter()
        .filter_map(|(table, it)| Some((table, it.ok()?)));
    let published: Vec<_> = published.collect();
    let extents = sync.large_tables(&Vec::from_iter(published.iter().map(|it| it.1.oid)))?;
    for (table, remote) in &published {
        let extent = extents.iter().find(|it| it.oid == remote.oid);
        if extent.is_some() || sync.is_split(table) {
            match sync.split(table, remote, extent) {
                Ok(ranges) => tasks += ranges.saturating_sub(1),
                // One with no ranges is copied whole, which meets the error again or gets past it.
                Err(error) if sync.is_split(table) => blame(subscription, shared, table, error)?,
                Err(_) => {}
            }
        }
    }
    Ok(tasks)
}

fn blame(subscription: &Subscription, shared: Shared, table: &Table, error: Error) -> Result<()> {
    if !transaction(|| table.is_in_state(TableState::Copying))? {
        return Ok(());
    }
    let error = ErrorReport {
        relation: Some(table.local()),
        ..*Box::from(error)
    };
    report_error(subscription, shared, table.id, &error)
}

fn copy_tables(
    subscription: &Subscription,
    shared: Shared,
    sync_slot: &SyncSlot,
    mut sync: TableSync,
) -> Result<()> {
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
                blame(subscription, shared, &table, error)?;
                if is_cut_off {
                    break;
                }
            }
        }
        process::report_statistics(true);
    }
    Ok(())
}
