//! A round of copies: every table that is due, under one snapshot, by several processes.
//!
//! The process that holds the snapshot copies too. For a new slot that is the subscription's
//! worker. For tables that come later it is a copier, so that the worker can go on streaming.

use std::time::Duration;

use super::{Assignment, enter, long_patience, record};
use crate::catalog::errors::ErrorReport;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::error::{Error, Result};
use crate::error_class::{self, Kind};
use crate::pg::backend::process::{self, Child};
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::provider::Provider;
use crate::provider::slot::Snapshot;
use crate::shmem::{Field, SharedState, SyncSlot};
use crate::tablesync::TableSync;
use crate::{crash_point, settings};

/// Without a snapshot, the copier takes one and leads a round.
pub fn start(entry: SharedState, snapshot: Option<&Snapshot>) -> Option<Child> {
    let snapshot = snapshot.map(|snapshot| (snapshot.name.clone(), snapshot.lsn));
    Assignment(entry.database().into(), entry.id(), snapshot)
        .start("pg_inflow copier", "inflow_copier_main")
}

pub fn main(argument: &str) -> Result<()> {
    let assignment = Assignment::read(argument);
    let Some((entry, copier)) = assignment
        .entry()
        .and_then(|entry| Some((entry, entry.become_copier()?)))
    else {
        return Ok(());
    };
    let Some(subscription) =
        enter(entry, assignment.1)?.filter(|found| found.enabled && found.owner() == entry.owner())
    else {
        return Ok(());
    };
    match assignment.2 {
        Some((name, lsn)) => copy_tables(&subscription, entry, copier, &Snapshot { name, lsn }),
        None => {
            let taken = Provider::connect(
                &subscription,
                Some("snapshot"),
                crate::provider::usual_patience(),
            )
            .and_then(|mut holder| {
                holder.patience = long_patience(entry);
                Ok((holder.take_snapshot()?, holder))
            });
            match taken {
                Ok((snapshot, _holder)) => lead(&subscription, entry, copier, &snapshot),
                Err(error) => blame_round(&subscription, entry, error),
            }
        }
    }
}

fn due(subscription: &Subscription) -> Result<Vec<Table>> {
    Ok(transaction(|| tables::load(subscription.id))?
        .into_iter()
        .filter(|table| table.state == TableState::Copying)
        .collect())
}

/// An error that strikes before any one table is shown on the first.
fn blame_round(subscription: &Subscription, entry: SharedState, error: Error) -> Result<()> {
    if let Some(table) = due(subscription)?.iter().min_by_key(|table| table.id) {
        record(
            entry,
            &subscription.name,
            table.id,
            &Box::<ErrorReport>::from(error),
        );
    }
    Ok(())
}

/// Returns when the snapshot is no longer needed. With no worker to spare, it copies alone.
pub fn lead(
    subscription: &Subscription,
    entry: SharedState,
    copier: SyncSlot,
    snapshot: &Snapshot,
) -> Result<()> {
    let wanted = due(subscription)?.len().min(settings::max_copy_workers());
    let helpers: Vec<Child> = (1..wanted)
        .map_while(|_| start(entry, Some(snapshot)))
        .collect();
    if wanted > 0 {
        copy_tables(subscription, entry, copier, snapshot)?;
    }
    while !helpers.iter().all(Child::has_exited) {
        process::wait(Duration::from_secs(1), None);
    }
    Ok(())
}

fn copy_tables(
    subscription: &Subscription,
    entry: SharedState,
    copier: SyncSlot,
    snapshot: &Snapshot,
) -> Result<()> {
    let mut copy = match TableSync::new(subscription, snapshot, copier, long_patience(entry)) {
        Ok(copy) => copy,
        Err(error) => return blame_round(subscription, entry, error),
    };
    for (table, remote) in copy.plan(transaction(|| tables::load(subscription.id))?) {
        process::report_activity(
            true,
            &crate::pg::text::to_server_c(&format!("copying {}", table.label()))?,
        );
        match copy.table(&table, remote.as_ref()) {
            Ok(conflicts) => {
                // Whatever synchronous_commit says, a crash must not undo a finished copy.
                server::flush_last_commit();
                crash_point::reached("after_copy_commit");
                entry.add(Field::Conflicts, conflicts);
                entry.announce_change();
            }
            Err(error) => {
                let trouble = ErrorReport {
                    relation: Some(table.local()),
                    ..*Box::<ErrorReport>::from(error)
                };
                if transaction(|| table.is_in_state(TableState::Copying))? {
                    record(entry, &subscription.name, table.id, &trouble);
                    super::disable_if_asked(subscription, entry, &trouble)?;
                }
                if error_class::kind(trouble.report.sqlstate) == Kind::Connection {
                    break;
                }
            }
        }
        copier.show(0, 0, 0);
        process::report_statistics(true);
    }
    Ok(())
}
