//! What a heal does before it merges the provider's rows with ours.
//!
//! A merge gives only the net result of the changes before its snapshot. That is not enough where
//! rows must be kept, since it would neither remove a row that the provider has deleted nor bring
//! one that has come and gone. Nor is it for a trigger, such as the inbox's. So for those tables,
//! the backlog up to the snapshot is applied first.

use std::time::{Duration, Instant};

use crate::apply::{Applier, ApplyMode, BacklogCursor, Scope};
use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{Table, TableState};
use crate::error::{Error, Report, Result, failure};
use crate::error_class::ErrorClass;
use crate::lsn::Lsn;
use crate::pg::backend::lock::Lock;
use crate::pg::backend::{process, server};
use crate::pg::transaction::transaction;
use crate::provider::publications::PublishedTable;
use crate::quote::literal;
use crate::relmap::{self, ExtraRows};
use crate::shmem::SharedState;

/// A stream that has not moved for this long has stopped, and the snapshot is given up.
const PATIENCE: Duration = Duration::from_secs(10);

/// With `follow_schema` our columns have the names of the stored picture, so the rows of a snapshot
/// that shows others would land in the wrong ones.
pub(super) fn require_pictured(table: &Table, remote: &PublishedTable) -> Result<()> {
    if table.remote_layout.has_columns_of(remote) {
        return Ok(());
    }
    Err(altered(table))
}

pub(super) fn altered(table: &Table) -> Error {
    failure!(
        ERRCODE_T_R_SERIALIZATION_FAILURE,
        "The copy starts again by itself, once the change has been followed.",
        "table \"{}\" was altered on the provider",
        table.label()
    )
}

/// Returns false if another worker has the table, or it is no longer wanted.
pub(super) fn catch_up(
    subscription: &Subscription,
    table: &Table,
    remote: &PublishedTable,
    snapshot: Lsn,
) -> Result<bool> {
    let (keeps_rows, has_triggers) = transaction(|| {
        let extra = ExtraRows::unasked(&subscription.options, table, remote.publishes_deletes)?;
        let writer = relmap::open_table(&subscription.options, table)?;
        Ok((
            extra != ExtraRows::Remove,
            !writer.traits().trigger_functions.is_empty(),
        ))
    })?;
    if !keeps_rows && !has_triggers {
        return Ok(true);
    }
    await_stream(subscription, snapshot)?;
    if keeps_rows {
        transaction(|| relmap::require_none_held(subscription, table))?;
    }
    let mut applier = transaction(|| {
        let ready = Table {
            state: TableState::Ready,
            ..table.clone()
        };
        Applier::new(subscription, subscription.home_origin()?.id(), vec![ready])
    })?;
    let outcome = applier.run(Scope::Transaction, ApplyMode::RowByRow, |xact| {
        if !Lock::Copy(table.id).try_take() {
            return Ok(false);
        }
        // Another worker of the batch may have got this far since we read the row.
        let sql = "SELECT copied_at_lsn FROM inflow.subscription_table WHERE id = $1 AND state = 'copying'";
        match catalog::first::<Lsn>(sql, &[&table.id])? {
            None => return Ok(false),
            Some(reached) if reached >= snapshot => return Ok(true),
            Some(_) => BacklogCursor::new(table).apply_until(snapshot, subscription, xact)?,
        };
        if !table.mark_caught_up(snapshot)? {
            return Err(super::no_longer_wanted(table).into());
        }
        Ok(true)
    });
    let failure = match outcome {
        Ok((has_table, _)) => return Ok(has_table),
        Err(failure) => failure,
    };
    let is_lasting = failure.error.class().is_some_and(ErrorClass::is_lasting);
    let cause = failure.into_report().report;
    match (is_lasting, keeps_rows) {
        (false, _) => Err(cause.into()),
        // The changes were made under an older schema, and the merge brings what came of them.
        (true, false) => Ok(true),
        (true, true) => Err(transaction(|| cannot_catch_up(subscription, table, cause))?.into()),
    }
}

pub(super) fn await_stream(subscription: &Subscription, position: Lsn) -> Result<()> {
    let applied = || {
        SharedState::find(server::database(), subscription.id)
            .and_then(|it| it.statistics().applied())
    };
    let mut last = (applied(), Instant::now());
    while applied() < Some(position) {
        if applied() != last.0 {
            last = (applied(), Instant::now());
        } else if last.1.elapsed() > PATIENCE {
            return Err(failure!(
                ERRCODE_T_R_SERIALIZATION_FAILURE,
                "The copy goes on by itself once it has.",
                "the stream has not reached the snapshot of a copy, at {position}"
            ));
        }
        process::wait(Duration::from_millis(10), None);
    }
    Ok(())
}

fn cannot_catch_up(subscription: &Subscription, table: &Table, cause: Report) -> Result<Report> {
    let (name, relation) = (
        literal(&subscription.name),
        literal(&catalog::table_name(table.local())?),
    );
    let message = format!(
        "cannot heal table \"{}\": it keeps rows that the provider lacks, and an earlier change does not fit it: {cause}",
        table.label()
    );
    let hint = format!(
        "To give up the earlier changes, run this here: SELECT inflow.resync_table({name}, {relation})"
    );
    Ok(Report { message, ..cause }.hint(hint))
}
