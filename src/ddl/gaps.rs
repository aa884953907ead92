//! What a refresh does for a table whose published rows the stream has not all sent: it adds them,
//! or says that they may be missing.

use pgrx::PgLogLevel;
use rustc_hash::{FxHashMap, FxHashSet};

use super::follow;
use crate::catalog::layout::{Gap, KnownLayout};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table};
use crate::error::{Result, failure};
use crate::pg::report;
use crate::provider::publications::PublishedTable;
use crate::provider::shape::{Membership, Shape};
use crate::provider::{Capability, Provider};
use crate::quote;

/// The publications that the subscription had until this call.
pub struct Earlier<'a> {
    pub publications: &'a [String],
    /// The provider refuses to send with them, so the new ones must bring the backlog.
    pub is_given_up: bool,
}

/// The tables that the publications which bring the backlog have lost at some time, wholly or in part.
pub(super) fn have_left(
    known: &[Table],
    earlier: &Earlier,
    published: &[PublishedTable],
    provider: &mut Provider,
) -> Result<Vec<Table>> {
    // An older provider sends nothing more with one that is gone, and the others may be younger than the backlog.
    let sends_backlog = !earlier.is_given_up
        && (provider.has(Capability::SkipsMissingPublications)
            || provider.has_publications(earlier.publications)?);
    let of_backlog = match earlier.is_given_up {
        true => published,
        false => &provider.picture(earlier.publications)?.tables,
    };
    let by_oid: FxHashMap<u32, &PublishedTable> =
        of_backlog.iter().map(|it| (it.oid, it)).collect();
    let with_inserts = published.iter().filter(|it| it.shape.publishes_inserts());
    let with_inserts: FxHashSet<u32> = with_inserts.map(|it| it.oid).collect();
    let has_left = |table: &&Table| {
        let Some(then) = &table.remote_layout.shape else {
            return false;
        };
        let Some(now) = by_oid.get(&table.remote_oid) else {
            return true;
        };
        let needs_inserts = with_inserts.contains(&table.remote_oid);
        let is_kept = |old: &&Membership| {
            let has_lost_inserts = |it: &Membership| it.lacks_inserts && !old.lacks_inserts;
            let mut present = now.shape.memberships.iter();
            present.any(|it| it.is_like(old) && !(needs_inserts && has_lost_inserts(it)))
        };
        let (kept, lost): (Vec<Membership>, Vec<_>) = then.memberships.iter().partition(is_kept);
        // The filters and operations of what is lost are not known, so only everything surely covers them.
        let is_as_wide = now.publishes_all_changes && kept.iter().any(|it| !it.is_filtered);
        !(lost.is_empty() || (sends_backlog && is_as_wide))
    };
    Ok(known.iter().filter(has_left).cloned().collect())
}

/// The gap of a table that is published again, whose kind says how to mend it.
pub fn closed(subscription: &Subscription, table: &Table) -> Result<Gap> {
    Ok(match follow::removes_rows(subscription, table, None)? {
        true => Gap::Closed,
        false => Gap::Kept,
    })
}

/// For a table that is to be healed, since its changes were not all sent. A heal that keeps rows
/// makes up for no delete, nor for a row that has come and gone. The caller stores the table.
pub fn note_unsent(
    subscription: &Subscription,
    table: &mut Table,
    remote: Option<&PublishedTable>,
) -> Result<()> {
    let has_rows = table.has_had_copy() || table.is_heal;
    if has_rows && !follow::removes_rows(subscription, table, remote)? {
        table.remote_layout.gap = Some(Gap::Kept);
    }
    Ok(())
}

/// The worker cannot see what happened to the publications that the subscription had before.
pub(super) fn heal_moved(
    subscription: &Subscription,
    moved: &[Table],
    published: &[PublishedTable],
) -> Result<()> {
    let staying: FxHashMap<u32, &PublishedTable> =
        published.iter().map(|it| (it.oid, it)).collect();
    for table in moved {
        if let Some(remote) = staying.get(&table.remote_oid)
            && let Some(mut table) = table.lock_if_unchanged(subscription.id)?
        {
            note_unsent(subscription, &mut table, Some(remote))?;
            follow::start_heal(subscription, &table, "it has left its earlier publication")?;
        }
    }
    Ok(())
}

/// It names those that are no longer published too, since other tables may take over their rows.
pub(super) fn warn_of_moved(moved: &[Table]) {
    if moved.is_empty() {
        return;
    }
    let warning = failure!(
        ERRCODE_WARNING,
        "If they stay subscribed, or others take over their rows, call inflow.resync_table once the \
         subscription is current. Give delete_extra => false where rows of your own must stay.",
        "tables left their earlier publication first, so changes since then may be missing: {}",
        quote::list(moved, Table::label)
    );
    report::ereport(PgLogLevel::WARNING, warning);
}

fn warn_of_no_key(table: &Table) {
    let warning = failure!(
        ERRCODE_WARNING,
        "To copy it again, call inflow.resync_table.",
        "table \"{}\" has no key, so what is newly published of its older rows cannot be added",
        table.label()
    );
    report::ereport(PgLogLevel::WARNING, warning);
}

/// A wider row filter or column list publishes values that the stream has never sent. Without
/// `follow_schema`, bringing those removes no row.
pub(super) fn fill_gap(
    subscription: &Subscription,
    table: &Table,
    remote: &PublishedTable,
    copy_data: bool,
    has_moved: bool,
) -> Result<()> {
    let layout = &table.remote_layout;
    let Some(shape) = layout
        .shape
        .as_ref()
        .filter(|it| it.major == remote.shape.major)
    else {
        return Ok(());
    };
    let is_listed = |number| layout.live_columns().any(|it| it.number == number);
    // A column that was added since has been sent from the start, unless something could hold it back.
    let has_column_list = |shape: &Shape| shape.memberships.iter().any(|it| it.lists_columns);
    let holds_new_back = has_column_list(shape) || has_column_list(&remote.shape);
    let has_more_columns = remote.columns.iter().any(|it| {
        !is_listed(it.number)
            && (it.number <= layout.last_number || holds_new_back || it.is_generated)
    });
    let has_new_memberships = shape.memberships != remote.shape.memberships;
    let may_have_wider_filter = !shape.has_memberships_of(&remote.shape)
        && shape.memberships.iter().all(|it| it.is_filtered);
    let has_more_rows =
        has_moved || may_have_wider_filter || shape.has_fewer_inserts_than(&remote.shape);
    if !has_more_columns && !has_new_memberships && !has_moved {
        return Ok(());
    }
    let Some(mut table) = table.lock_if_unchanged(subscription.id)? else {
        return Ok(());
    };
    if subscription.options.follow_schema {
        // The worker heals what it finds changed, and a table that was in both
        // publications has missed nothing.
        if !(copy_data && has_more_rows) {
            table
                .remote_layout
                .shape
                .get_or_insert_default()
                .memberships = remote.shape.memberships.clone();
        }
        return table.save_layout();
    }
    let needs_rows = copy_data && (has_more_columns || has_more_rows);
    table.remote_layout = KnownLayout {
        owed: table.remote_layout.owed.take(),
        gap: table.remote_layout.gap,
        has_own_rows: table.remote_layout.has_own_rows,
        ..KnownLayout::first_sight(remote)
    };
    let lacks_key = needs_rows && remote.key.is_empty();
    if has_moved || lacks_key {
        table.remote_layout.gap = Some(closed(subscription, &table)?);
    }
    if lacks_key && !has_moved {
        warn_of_no_key(&table);
    }
    table.save_layout()?;
    if needs_rows {
        add_missing_rows(subscription, &table, remote, "more of it is published")?;
    }
    Ok(())
}

/// Has a locked table healed, with no row removed.
fn add_missing_rows(
    subscription: &Subscription,
    table: &Table,
    remote: &PublishedTable,
    reason: &str,
) -> Result<()> {
    // Rows with no key cannot be told from those that we have.
    if remote.key.is_empty() {
        return Ok(());
    }
    follow::start_heal(subscription, table, reason)?;
    tables::keep_extra_rows(subscription.id, table.local())
}

/// Another table has taken the place of the provider's. It may have had rows before it was
/// published, which the stream has never sent.
pub(super) fn follow_successor(
    subscription: &Subscription,
    table: Table,
    remote: &PublishedTable,
    copy_data: bool,
) -> Result<()> {
    let table = Table {
        remote_layout: KnownLayout {
            has_own_rows: table.remote_layout.has_own_rows,
            gap: copy_data.then_some(closed(subscription, &table)?),
            ..KnownLayout::first_sight(remote)
        },
        ..table.paired_with(remote.into())
    };
    table.save_remote()?;
    if !copy_data {
        return Ok(());
    }
    let warning = failure!(
        ERRCODE_WARNING,
        "To make ours equal to the new one, call inflow.resync_table.",
        "the provider has another table in the place of \"{}\", and ours keeps the rows of the old one whose keys the new one lacks",
        table.label()
    );
    report::ereport(PgLogLevel::WARNING, warning);
    match table.lock_if_unchanged(subscription.id)? {
        Some(table) => {
            add_missing_rows(subscription, &table, remote, "another has taken its place")
        }
        None => Ok(()),
    }
}
