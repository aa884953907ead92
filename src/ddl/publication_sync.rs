//! Which tables a subscription follows.

use rustc_hash::{FxHashMap, FxHashSet};

use super::gaps::{Earlier, fill_gap, follow_successor, have_left, heal_moved, warn_of_moved};
use super::own_rows::has_rows;
use super::{columns, create, gaps, owed};
use crate::catalog::subscription::{SlotState, Subscription};
use crate::catalog::tables::{self, Table, TableState};
use crate::catalog::{former_tables, held};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::mapping;
use crate::pg::transaction::subtransaction;
use crate::pg::user::LocalSettings;
use crate::problems::Problems;
use crate::provider::Provider;
use crate::provider::publications::PublishedTable;
use crate::relmap::{
    ExtraRows, FedBefore, Kin, pair_by_local_name, require_none_held, validate_table,
};

/// Makes the subscription's tables those that the publications hold now.
pub fn refresh(
    subscription: &Subscription,
    provider: &mut Provider,
    copy_data: bool,
    problems: &mut Problems,
) -> Result<()> {
    refresh_from(None, subscription, provider, copy_data, problems)
}

/// The same, for a call that may change the list of publications.
pub fn refresh_from(
    earlier: Option<Earlier>,
    subscription: &Subscription,
    provider: &mut Provider,
    copy_data: bool,
    problems: &mut Problems,
) -> Result<()> {
    // New tables and columns take their bounds and defaults from the provider's text.
    let _exact = LocalSettings::exact_text();
    let state = if copy_data {
        TableState::Pending
    } else {
        TableState::Ready
    };
    let picture = mapping::picture(subscription, provider)?;
    let published = &picture.tables;
    let mut known = tables::load(subscription.id)?;
    let follows_schema = subscription.options.follow_schema;
    let has_new_publications = earlier.is_some();
    let mut moved = match earlier {
        Some(earlier) => have_left(&known, &earlier, published, provider)?,
        None => Vec::new(),
    };
    warn_of_moved(&moved);
    let fed_with_gaps = FedBefore::new(&moved, &moved);
    if follows_schema && !moved.is_empty() {
        heal_moved(subscription, &std::mem::take(&mut moved), published)?;
        known = tables::load(subscription.id)?;
    }
    let moved: FxHashSet<i64> = moved.iter().map(|table| table.id).collect();
    if follows_schema && is_left_to_worker(subscription, &known, published)? {
        return Ok(());
    }
    let followed: FxHashSet<u32> = known.iter().map(|table| table.remote_oid).collect();
    let (pairs, gone) = pair_by_local_name(known.clone(), published)?;
    let fed_before = FedBefore::new(&known, &gone);
    let holds_changes = held::count_quarantined(subscription.id)? > 0;
    for table in &gone {
        if follows_schema || holds_changes || is_ahead_of_stream(subscription, table)? {
            owed::retire(subscription, table)?;
        } else {
            table.delete(subscription.id)?;
        }
    }
    // Rows are added last, since one may take an OID that another gives up.
    let mut added = Vec::new();
    for (known, remote) in pairs.into_iter().zip(published) {
        let Some(mut table) = known else {
            added.push((remote, None));
            continue;
        };

        if !table.is_remade_as(remote, follows_schema) {
            if !table.has_name_of(remote) {
                table = table.paired_with(remote.into());
                table.save_pairing()?;
            }
            if !follows_schema || has_new_publications {
                let has_moved = moved.contains(&table.id);
                fill_gap(subscription, &table, remote, copy_data, has_moved)?;
            }
        } else if has_traded_names(&table, remote, &followed) {
            if copy_data {
                problems.check(require_no_archive(subscription, &table, remote));
            }
            table.delete(subscription.id)?;
            added.push((remote, Some(table)));
        } else {
            follow_successor(subscription, table, remote, copy_data)?;
        }
    }
    for (remote, replaced) in added {
        let make = || {
            if subscription.options.create_tables {
                create::table(&picture, remote)?;
            }
            if follows_schema {
                columns::add_missing(subscription, &picture, remote)?;
            }
            Ok(())
        };
        let made = if subscription.options.create_tables || follows_schema {
            subtransaction(make)
        } else {
            Ok(())
        };
        if let Err(error) = &made
            && super::run::is_transient(error)
        {
            return made;
        }
        if let Some(mut table) =
            problems.check(made.and_then(|()| validate_table(subscription, remote, state)))
        {
            let is_heal = replaced.is_none() && copy_data && fed_before.has(&table);
            if holds_changes && copy_data && !is_heal {
                let makes_up_for_held = match replaced {
                    Some(_) => {
                        ExtraRows::of(&subscription.options, &table, remote, None)?
                            == ExtraRows::Remove
                    }
                    None => remote.publishes_deletes && !has_rows(subscription, table.local())?,
                };
                if !makes_up_for_held {
                    problems.check(require_none_held(subscription, &table));
                }
            }
            // The worker might as well have come first, and taken it in unasked.
            let is_latecomer = follows_schema && subscription.slot_state == SlotState::Ready;
            if is_latecomer && copy_data && !is_heal && replaced.is_none() {
                table.remote_layout.has_own_rows = has_rows(subscription, table.local())?;
            }
            let removes_rows = is_heal && fed_before.has_all_of(&table)?;
            if !removes_rows && fed_with_gaps.has(&table) {
                table.remote_layout.gap = Some(gaps::closed(subscription, &table)?);
            }
            Table {
                is_heal,
                replace_rows: replaced.is_some() || is_heal,
                delete_extra: (is_heal && !removes_rows).then_some(false),
                ..table
            }
            .insert(subscription.id)?;
        }
    }
    match published.first() {
        Some(remote) if !follows_schema && !gone.is_empty() => {
            bequeath_partners(subscription, &gone, remote.seen_at)
        }
        _ => Ok(()),
    }
}

/// Whether ours has the rows of one table and the name of another, which went elsewhere until now.
fn has_traded_names(table: &Table, remote: &PublishedTable, followed: &FxHashSet<u32>) -> bool {
    table.remote_oid != remote.oid && followed.contains(&remote.oid)
}

/// A copy into an archive would keep the rows of the one table, and overwrite them with those of the
/// other that have their key.
fn require_no_archive(
    subscription: &Subscription,
    table: &Table,
    remote: &PublishedTable,
) -> Result<()> {
    if remote.publishes_deletes || !has_rows(subscription, table.local())? {
        return Ok(());
    }
    Err(failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "Rename the local tables as the provider's were renamed, or empty this one. To keep its \
         rows beside the new changes, give copy_data => false.",
        "table \"{}\" archives another table than the one that now has its name on the provider",
        table.label()
    ))
}

/// Fails if an archive's name now belongs to another of the provider's tables that we follow. It is
/// for a restart, whose refresh no longer knows the tables.
pub fn require_archives_in_place(
    subscription: &Subscription,
    known: &[Table],
    published: &[PublishedTable],
) -> Result<()> {
    let followed: FxHashSet<u32> = known.iter().map(|table| table.remote_oid).collect();
    let (pairs, _) = pair_by_local_name(known.to_vec(), published)?;
    for (table, remote) in pairs.iter().zip(published) {
        if let Some(table) = table
            && has_traded_names(table, remote, &followed)
        {
            require_no_archive(subscription, table, remote)?;
        }
    }
    Ok(())
}

/// Whether the table's copy holds changes that the stream has yet to bring.
fn is_ahead_of_stream(subscription: &Subscription, table: &Table) -> Result<bool> {
    match subscription.origin()? {
        Some(origin) => Ok(origin.progress(false)? < table.copied_at_lsn),
        None => Ok(false),
    }
}

/// A partition that is now published through its parent, or the other way round, may have changes
/// under its old name that we have yet to apply.
fn bequeath_partners(subscription: &Subscription, gone: &[Table], until: Lsn) -> Result<()> {
    let mut tables = tables::load(subscription.id)?;
    let kin = Kin::among(&tables);
    let mut heirs = FxHashSet::default();
    for table in gone {
        if let Some(place) = kin.place_of(table.local()) {
            let partners = table.partners_until(until);
            tables[place].earlier_partners.extend(partners);
            heirs.insert(place);
        }
    }
    let save = |place: usize| tables[place].save_pairing().map(drop);
    heirs.into_iter().try_for_each(save)
}

/// With `follow_schema` the worker renames, alters, detaches and heals. Until it has, our tables
/// would mislead a refresh, so where it has such work it takes in the new tables too.
fn is_left_to_worker(
    subscription: &Subscription,
    known: &[Table],
    published: &[PublishedTable],
) -> Result<bool> {
    // Only a refresh makes up for a table that was dropped here.
    let mut present = Vec::new();
    for table in known {
        match super::local::name(table.local())? {
            Some(_) => present.push(table),
            None => table.delete(subscription.id)?,
        }
    }
    let by_oid: FxHashMap<u32, &PublishedTable> = published.iter().map(|it| (it.oid, it)).collect();
    let names: FxHashSet<_> = published.iter().map(|it| (&it.schema, &it.name)).collect();
    let is_name_published = |it: &Table| names.contains(&(&it.remote_schema, &it.remote_name));
    let is_partition = |it: &Table| {
        it.remote_layout
            .member(it.remote_oid)
            .is_some_and(|it| it.link.is_some())
    };
    let has_work = |table: &Table| match by_oid.get(&table.remote_oid) {
        Some(remote) => !table.has_name_of(remote) || !table.remote_layout.has_columns_of(remote),
        None => is_name_published(table) || is_partition(table),
    };
    let subscribed: FxHashSet<u32> = present.iter().map(|it| it.remote_oid).collect();
    let roots: FxHashSet<u32> = present
        .iter()
        .filter_map(|it| Some(it.remote_layout.shape.as_ref()?.family.first()?.oid))
        .collect();
    let is_new_partition = |it: &PublishedTable| {
        subscription.slot_state == SlotState::Ready
            && !subscribed.contains(&it.oid)
            && it
                .shape
                .family
                .first()
                .is_some_and(|root| roots.contains(&root.oid))
    };
    let is_back = |it: &Table| {
        is_name_published(it)
            || (by_oid.contains_key(&it.remote_oid) && !subscribed.contains(&it.remote_oid))
    };
    Ok(present.into_iter().any(has_work)
        || published.iter().any(is_new_partition)
        || former_tables::load(subscription.id)?.iter().any(is_back))
}
