//! Following a partitioned table while nothing in its tree is subscribed.
//!
//! It is altered through the tables of its tree that are subscribed. All of those are new when it
//! is made again, or when the publications go from the root to the partitions or back. The last
//! picture of one of their forerunners then tells what has changed.

use std::cell::RefCell;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashSet;

use super::follow::{Round, owns_rows};
use super::plan::table::{Situation, plan, rebase};
use super::plan::{Stage, Step, indexes};
use super::types::Types;
use super::{columns, create, local, run};
use crate::catalog::former_tables;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::error::Result;
use crate::pg::transaction::transaction;
use crate::provider::publications::{PublishedColumn, PublishedTable};

/// The local table that has the name of the root of its partition tree, if it is in one.
pub(super) fn local_root(remote: &PublishedTable) -> Result<Option<Oid>> {
    match remote.shape.family.first() {
        Some(root) if root.partitioning.is_some() => local::find(&root.schema, &root.name),
        _ => Ok(None),
    }
}

pub(super) fn follow(round: &mut Round) -> Result<()> {
    for (former, remote, root) in transaction(|| unattended(round))? {
        let tables = [Table {
            local_oid: root.into(),
            ..former
        }];
        columns::attempt_plan(round, &tables, |round, typed| {
            bring_up(round, &tables[0], remote, typed)
        })?;
    }
    Ok(())
}

/// For each such tree: a forerunner, one of its published tables, and its local root.
fn unattended<'a>(round: &Round<'a>) -> Result<Vec<(Table, &'a PublishedTable, Oid)>> {
    let formers = former_tables::load(round.subscription.id)?;
    if formers.is_empty() {
        return Ok(Vec::new());
    }
    let mut attended = FxHashSet::default();
    for table in &round.tables {
        if table.remote_layout.left_at.is_none() {
            attended.insert(Oid::from(local::root(table.local())?));
        }
    }
    let mut found = Vec::new();
    for remote in &round.picture.tables {
        let Some(root) = local_root(remote)?.filter(|&root| attended.insert(root)) else {
            continue;
        };
        let mut latest: Option<&Table> = None;
        for former in &formers {
            let changed_at = |it: &Table| it.remote_layout.changed_at;
            if Oid::from(local::root(former.local())?) == root
                && latest.is_none_or(|it| changed_at(it) < changed_at(former))
            {
                latest = Some(former);
            }
        }
        found.extend(latest.map(|former| (former.clone(), remote, root)));
    }
    Ok(found)
}

/// The tables that are taken in afterwards are healed, so only the plan's statements count.
fn bring_up(
    round: &Round,
    root: &Table,
    remote: &PublishedTable,
    typed: &RefCell<Vec<PublishedColumn>>,
) -> Result<()> {
    let mut ours = local::table(root.local())?;
    ours.owns_rows = owns_rows(round.subscription, root, Some(remote))?;
    let mut plan = plan(&Situation {
        old: &rebase(&root.remote_layout, root.remote_oid, remote),
        new: remote,
        ours: &ours,
        create_indexes: false,
        type_of: &|column| columns::provide(Types::of(round.picture), column, typed),
    })?;
    plan.steps.retain(|step| step.stage != Stage::Index);
    if let Some(stop) = plan.stop {
        return Err(run::stop(stop, &plan.steps));
    }
    run::steps(round.subscription, Some(ours.owner.into()), plan.steps)?;
    // With no partitions, it has no rows that could refuse its key.
    let key = remote.shape.family.first().and_then(|it| it.primary_key());
    if let Some(key) = key.filter(|_| ours.owns_rows)
        && !create::place_of(root.local())?.has_children
    {
        let step = indexes::make(&local::table(root.local())?, key).map(Step::optional);
        run::steps(round.subscription, None, Vec::from_iter(step))?;
    }
    Ok(())
}

/// Keeps the picture of a subscribed partition for the tree that it has left.
pub(super) fn remember(subscription: &Subscription, partition: &Table, parent: Oid) -> Result<()> {
    let root = Oid::from(local::root(parent)?);
    let Some((schema, name)) = local::name(root)? else {
        return Ok(());
    };
    let mut layout = partition.remote_layout.clone();
    if let Some(shape) = &mut layout.shape {
        let partitioning = shape.family.first().and_then(|it| it.partitioning.clone());
        shape.family.retain(|it| it.oid == partition.remote_oid);
        for member in &mut shape.family {
            (member.oid, member.link, member.partitioning) = (0, None, partitioning.clone());
        }
    }
    let former = Table {
        local_oid: root.into(),
        remote_oid: 0,
        remote_schema: schema,
        remote_name: name,
        remote_layout: layout,
        ..partition.clone()
    };
    former_tables::remember(subscription.id, &former)
}
