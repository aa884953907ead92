//! Following what has changed inside the tables.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::follow::{Round, owns_rows, removes_rows};
use super::plan::ours::ColumnType;
use super::plan::table::{Situation, TablePlan, plan};
use super::types::Types;
use super::{gaps, local, run};
use crate::catalog;
use crate::catalog::layout::KnownLayout;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{Table, TableState};
use crate::error::Result;
use crate::pg::modify::find_by_name;
use crate::pg::transaction::transaction;
use crate::provider::picture::Picture;
use crate::provider::publications::{PublishedColumn, PublishedTable};

/// A statement on a partitioned table alters all its partitions, so they are planned together.
pub(super) fn follow(round: &mut Round) -> Result<()> {
    let mut families: BTreeMap<u32, Vec<Table>> = BTreeMap::new();
    let is_outdated = |table: &&Table| {
        let remote = round.published(table.remote_oid);
        remote.is_some_and(|remote| !table.remote_layout.is_picture_of(remote))
    };
    transaction(|| {
        for table in round.tables.iter().filter(is_outdated) {
            families
                .entry(local::root(table.local())?)
                .or_default()
                .push(table.clone());
        }
        Ok(())
    })?;
    for tables in families.into_values() {
        attempt_plan(round, &tables, |round, typed| {
            follow_family(round, &tables, typed)
        })?;
    }
    Ok(())
}

/// Like [`Round::attempt`], for work that gets its types from [`provide`].
pub(super) fn attempt_plan(
    round: &mut Round,
    tables: &[Table],
    work: impl FnOnce(&mut Round, &RefCell<Vec<PublishedColumn>>) -> Result<()>,
) -> Result<()> {
    let typed = RefCell::default();
    round.attempt(tables, |round| work(round, &typed))?;
    // A stop's statements may name a type that was made for them, and has been rolled back.
    let (typed, types) = (typed.into_inner(), Types::of(round.picture));
    if !typed.is_empty() && tables.iter().any(|it| round.is_unsettled(it)) {
        round.attempt(&[], |_| {
            typed.iter().try_for_each(|it| types.provide(it).map(drop))
        })?;
    }
    Ok(())
}

/// The column's type, which is made if it is missing. The column is noted in `typed`.
pub(super) fn provide(
    types: Types,
    column: &PublishedColumn,
    typed: &RefCell<Vec<PublishedColumn>>,
) -> Result<ColumnType> {
    let found = types.provide(column)?;
    typed.borrow_mut().push(column.clone());
    Ok(found)
}

fn follow_family(
    round: &mut Round,
    tables: &[Table],
    typed: &RefCell<Vec<PublishedColumn>>,
) -> Result<()> {
    let (subscription, types) = (round.subscription, Types::of(round.picture));
    let mut plans: Vec<(Table, &PublishedTable, TablePlan)> = Vec::new();
    let mut owner = None;
    for table in tables {
        let table = round.lock(table)?;
        let remote = round
            .published(table.remote_oid)
            .expect("it was chosen for that");
        let mut ours = local::table(table.local())?;
        ours.owns_rows = owns_rows(subscription, &table, Some(remote))?;
        ours.owns_its_source = removes_rows(subscription, &table, Some(remote))?;
        ours.has_other_sources = !subscription.options.mapping.source.is_empty()
            && catalog::value(
                "SELECT EXISTS (SELECT FROM inflow.subscription_table WHERE relation = $1 AND subscription_id <> $2)",
                &[&table.local(), &subscription.id],
            )?;
        owner.get_or_insert(ours.owner.into());
        let plan = plan(&Situation {
            old: &table.remote_layout,
            new: remote,
            ours: &ours,
            create_indexes: subscription.options.create_indexes,
            type_of: &|column| provide(types, column, typed),
        })?;
        plans.push((table, remote, plan));
    }
    let steps: Vec<_> = plans.iter().flat_map(|it| it.2.steps.clone()).collect();
    if let Some(stop) = plans.iter().find_map(|it| it.2.stop.clone()) {
        return Err(run::stop(stop, &steps));
    }
    run::steps(subscription, owner, steps)?;
    for (mut table, remote, mut plan) in plans {
        let has_new_columns = !table.remote_layout.has_columns_of(remote);
        let owes_more = plan.layout.owed.is_some() && plan.layout.owed != table.remote_layout.owed;
        // A constraint that was dropped and made again did not hold for the changes between.
        let before = table.remote_layout.shape.as_ref();
        let has_new_constraints = before.is_some_and(|it| !it.has_constraints_of(&remote.shape));
        // A policy would settle such a change with no error, and lose one of the two rows.
        if subscription.options.has_policy()
            && before.is_some_and(|it| it.has_unique_index_remade_in(&remote.shape))
        {
            plan.heal
                .get_or_insert("a unique index was made again".to_owned());
        }
        if has_new_columns
            || has_new_constraints
            || owes_more
            || !plan.steps.is_empty()
            || plan.layout.is_unplaced
        {
            plan.layout.changed_at = round.position_after()?;
        }
        // The copier has checked its snapshot against the old picture.
        if has_new_columns && table.state == TableState::Copying {
            plan.heal
                .get_or_insert("its columns have changed".to_owned());
        }
        if super::remap::follow_new_rule(subscription, &table, remote)? {
            plan.heal
                .get_or_insert("another rule of the mapping now holds for it".to_owned());
        }
        // The column that had such a name has been moved aside, with the other subscriptions' values.
        let is_name_reused = table.remote_layout.columns.iter().any(|before| {
            remote.columns.iter().all(|it| it.number != before.number)
                && remote.columns.iter().any(|it| it.name == before.name)
        }) && has_new_columns;
        if !plan.renames.is_empty() || is_name_reused {
            round.tell_others(&table, &plan.renames, plan.heal.is_some(), is_name_reused)?;
        }
        table.remote_layout = plan.layout;
        if plan.may_miss_deletes {
            gaps::note_unsent(subscription, &mut table, Some(remote))?;
        }
        round.save(&table, plan.heal)?;
    }
    Ok(())
}

/// For a table that is new to the subscription, and exists here already.
pub(super) fn add_missing(
    subscription: &Subscription,
    picture: &Picture,
    remote: &PublishedTable,
) -> Result<()> {
    let Ok(ours) = find_by_name(&remote.schema, &remote.name) else {
        return Ok(());
    };
    let ours = local::table(ours)?;
    let plan = plan(&Situation {
        old: &KnownLayout::default(),
        new: remote,
        ours: &ours,
        create_indexes: false,
        type_of: &|column: &PublishedColumn| Types::of(picture).provide(column),
    })?;
    run::steps(subscription, Some(ours.owner.into()), plan.steps)
}
