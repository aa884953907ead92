//! Applying what was set aside, in the session of whoever asks.

use std::collections::BTreeSet;

use pgrx::PgLogLevel;
use rustc_hash::FxHashSet;

use crate::apply::{Applier, ApplyError, ApplyMode, BacklogCursor, LocalXact, Scope, timestamp};
use crate::catalog::errors::ErrorReport;
use crate::catalog::held::{self, Held};
use crate::catalog::message_store::MessageStore;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::catalog::{conflicts, former_tables};
use crate::crash_point;
use crate::error::{Report, Result, failure};
use crate::error_class::ErrorClass;
use crate::pg::backend::lock::Lock;
use crate::pg::report;
use crate::protocol::Malformed;
use crate::protocol::pgoutput::{Change, Message};
use crate::relmap::{Kin, as_replica};

/// Applies what is held, in order and in the caller's transaction, up to what still fails. Returns
/// how many.
pub fn replay(subscription: &Subscription) -> Result<u64> {
    let origin = subscription.home_origin()?;
    Lock::Quarantine(subscription.id).take();
    let entries = held::quarantined(subscription.id)?;
    if entries.is_empty() {
        return Ok(0);
    }
    let tables = tables::load(subscription.id)?;
    let mut takers = former_tables_beside(subscription, &tables)?;
    let mut healing = Vec::new();
    for table in tables {
        // A resync's snapshot will be later than all that is held, and this one waits for the replay.
        if !table.is_heal && table.remote_layout.attach_at.is_some() {
            takers.push(table);
            continue;
        }
        if table.state != TableState::Ready {
            hold_off_heal(subscription, &table)?;
            healing.push(table.clone());
        }
        takers.push(Table {
            state: TableState::Ready,
            ..table
        });
    }
    let mut backlogs: Vec<_> = healing.iter().map(BacklogCursor::new).collect();
    let mut applier = Applier::new(subscription, origin.id(), takers)?;
    let mut replayed = 0;
    for entry in entries {
        let source = entry.source();
        let apply = || {
            applier.run(Scope::Savepoint, ApplyMode::RowByRow, |xact| {
                // The entry may change rows that are still in a backlog.
                let catch_up = |it: &BacklogCursor| it.apply_until(source.lsn, subscription, xact);
                let backlogs = backlogs.iter().map(catch_up).collect::<Result<_, _>>()?;
                apply_entry(subscription, &entry, xact)?;
                Ok(backlogs)
            })
        };
        let attributed = || Ok(as_replica(subscription, apply));
        match origin.attribute(source.lsn, timestamp(source.time)?, attributed)? {
            Ok((advanced, _)) => backlogs = advanced,
            Err(failure) => {
                note_failure(&entry, *failure.into_report())?;
                break;
            }
        }
        replayed += 1;
    }
    // Each heal starts again, with a snapshot that is later than all that was replayed.
    for (mut table, backlog) in healing.into_iter().zip(backlogs) {
        table.copied_at_lsn = backlog.reached();
        table.heal(subscription.id)?;
    }
    Ok(replayed)
}

/// A heal may be waiting for this very replay. Any other copy is an error.
fn hold_off_heal(subscription: &Subscription, table: &Table) -> Result<()> {
    let is_waiting = table.is_heal
        && table.state != TableState::Copied
        && Lock::Copy(table.id).try_take()
        && table.lock_if_unchanged(subscription.id)?.as_ref() == Some(table);
    if !is_waiting {
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Try again when inflow.tables shows every table ready.",
            "subscription \"{}\" is copying a table",
            subscription.name
        ));
    }
    Ok(())
}

/// What was held while a table was subscribed still belongs in it, unless another table has taken its
/// rows over and has had its copy, or another subscription follows it now and may be further on.
fn former_tables_beside(subscription: &Subscription, tables: &[Table]) -> Result<Vec<Table>> {
    let oids: FxHashSet<u32> = tables.iter().map(|it| it.remote_oid).collect();
    let ready = tables.iter().filter(|it| it.state == TableState::Ready);
    let kin = Kin::among(&ready.cloned().collect::<Vec<_>>());
    let mut formers = former_tables::load(subscription.id)?;
    let taken_over = former_tables::taken_over(subscription.id)?;
    formers.retain(|it| {
        !oids.contains(&it.remote_oid)
            && kin.place_of(it.local()).is_none()
            && !taken_over.contains(&it.local_oid)
    });
    for former in &mut formers {
        former.paired_at_lsn = u64::MAX.into();
    }
    Ok(formers)
}

fn apply_entry(
    subscription: &Subscription,
    entry: &Held,
    xact: &mut LocalXact,
) -> Result<(), ApplyError> {
    conflicts::mark_transaction_as_own(subscription.id)?;
    xact.begin(entry.source());
    let mut homeless = BTreeSet::new();
    MessageStore::Held.read(entry.id, |bytes, message| {
        let Message::Change(change) = message else {
            return Err(Malformed::Invalid("a held transaction holds more than changes").into());
        };
        xact.apply(bytes, change)?;
        if let Change::Row(id, _) = change {
            let paired = xact.relmap().entry(id, entry.source().lsn)?;
            homeless.extend(paired.table().is_none().then(|| paired.remote().label()));
        }
        Ok::<_, ApplyError>(())
    })?;
    for table in homeless {
        let warning = failure!(
            ERRCODE_WARNING,
            "The local table has left the subscription, and was then dropped, renamed or subscribed by another.",
            "the changes of quarantined transaction {} to \"{table}\" are given up, since the subscription has no table for it",
            entry.id
        );
        report::ereport(PgLogLevel::WARNING, warning);
    }
    crash_point::reached("in_replay");
    Ok(held::delete(entry.id)?)
}

/// What was replayed before stays, unless the error is one that must end the caller's statement,
/// such as a cancel.
fn note_failure(entry: &Held, failure: ErrorReport) -> Result<()> {
    if ErrorClass::of(failure.report.sqlstate) == ErrorClass::Transient {
        return Err(failure.report.into());
    }
    held::set_error(entry.id, &failure)?;
    let cause = failure.report;
    let message = format!(
        "quarantined transaction {} still fails: {}",
        entry.id, cause.message
    );
    let hint = "Mend the cause and replay again, or give it up with inflow.discard_quarantined.";
    report::ereport(
        PgLogLevel::WARNING,
        Report { message, ..cause }.hint(hint).into(),
    );
    Ok(())
}
