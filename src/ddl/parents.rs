//! Following a partitioned table while nothing in its tree is subscribed.
//!
//! It is altered through the tables of its tree that are subscribed. All of those are new when it
//! is made again, or when the publications go from the root to the partitions or back. The last
//! picture of one of their forerunners then tells what has changed.

use std::cell::RefCell;
use std::collections::BTreeSet;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::follow::{Round, owns_rows};
use super::plan::table::{Situation, plan, rebase, restate};
use super::plan::{Stage, Step, indexes};
use super::types::Types;
use super::{columns, create, local, run};
use crate::catalog::former_tables;
use crate::catalog::layout::KnownColumn;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::error::Result;
use crate::pg::transaction::transaction;
use crate::provider::picture::ColumnNames;
use crate::provider::publications::{PublishedColumn, PublishedTable};

/// The local table that has the name of the root of its partition tree, if it is in one.
fn local_root(remote: &PublishedTable) -> Result<Option<Oid>> {
    match remote.shape.family.first() {
        Some(root) if root.partitioning.is_some() => local::find(&root.schema, &root.name),
        _ => Ok(None),
    }
}

pub(super) fn follow(round: &mut Round) -> Result<()> {
    for (formers, remote, root) in transaction(|| unattended(round))? {
        let tables = [Table {
            local_oid: root.into(),
            ..forerunner(round, &formers).clone()
        }];
        columns::attempt_plan(round, &tables, |round, typed| {
            bring_up(round, &tables[0], remote, typed)?;
            note_brought_up(round, &formers, remote)
        })?;
    }
    Ok(())
}

/// For each such tree: its former tables, one of its published tables, and its local root.
fn unattended<'a>(round: &Round<'a>) -> Result<Vec<(Vec<Table>, &'a PublishedTable, Oid)>> {
    let mut formers: FxHashMap<Oid, Vec<Table>> = FxHashMap::default();
    for former in former_tables::load(round.subscription.id)? {
        let root = local::root(former.local())?.into();
        formers.entry(root).or_default().push(former);
    }
    // One that is yet to get its last changes may be the only one that can tell of a rename.
    for table in round
        .tables
        .iter()
        .filter(|it| it.remote_layout.left_at.is_some())
    {
        let is_renamed = |remote: &PublishedTable| {
            let names = names_now(round, table, remote).unwrap_or_default();
            let mut columns = table.remote_layout.live_columns();
            columns.any(|it| names.get(&it.number).is_some_and(|name| *name != it.name))
        };
        if round.picture.tables.iter().any(is_renamed) {
            formers
                .entry(local::root(table.local())?.into())
                .or_default()
                .push(table.clone());
        }
    }
    if formers.is_empty() {
        return Ok(Vec::new());
    }
    for table in &round.tables {
        if table.remote_layout.left_at.is_none() {
            formers.remove(&local::root(table.local())?.into());
        }
    }
    let mut found = Vec::new();
    for remote in &round.picture.tables {
        if let Some(root) = local_root(remote)? {
            found.extend(formers.remove(&root).map(|formers| (formers, remote, root)));
        }
    }
    Ok(found)
}

/// What a former table's columns are called by now. One that has left the tree goes by its root's.
fn names_now(round: &Round, former: &Table, remote: &PublishedTable) -> Option<ColumnNames> {
    if let Some(names) = round.picture.columns_of_relatives.get(&former.remote_oid) {
        return Some(names.clone());
    }
    let (root, then) = former.remote_layout.shape.as_ref()?.root.as_ref()?;
    let (present_root, now) = root_columns(remote);
    let rename = |column: &KnownColumn| {
        let (number, _) = then.iter().find(|it| it.1 == column.name)?;
        let (_, name) = now.iter().find(|it| it.0 == *number)?;
        Some((column.number, name.clone()))
    };
    let columns = former.remote_layout.live_columns();
    (*root == present_root).then(|| columns.filter_map(rename).collect())
}

fn root_columns(remote: &PublishedTable) -> (u32, Vec<(i16, String)>) {
    let own = remote.columns.iter().map(|it| (it.number, it.name.clone()));
    let root = remote.shape.root.clone();
    root.unwrap_or_else(|| (remote.oid, own.collect()))
}

/// One with the latest columns, and if possible one that is still in the tree.
fn forerunner<'a>(round: &Round, formers: &'a [Table]) -> &'a Table {
    let latest = formers.iter().max_by_key(|it| it.remote_layout.changed_at);
    let latest = latest.expect("a tree is listed for having one");
    let columns = |table: &'a Table| {
        let columns = table.remote_layout.live_columns();
        BTreeSet::from_iter(columns.map(|it| (&it.name, it.type_oid, it.typmod)))
    };
    let is_in_tree = |it: &Table| {
        let relatives = &round.picture.columns_of_relatives;
        relatives.contains_key(&it.remote_oid)
    };
    // One above or below it has had its last picture at another time.
    let is_peer = |it: &'a Table| {
        it.remote_oid == latest.remote_oid
            || (latest.remote_layout.member(it.remote_oid).is_none()
                && it.remote_layout.member(latest.remote_oid).is_none()
                && columns(it) == columns(latest))
    };
    let peers = formers.iter().filter(|it| is_in_tree(it) && is_peer(it));
    let peer = peers.max_by_key(|it| it.remote_layout.changed_at);
    peer.unwrap_or(latest)
}

/// A crash may come before a table is taken in, and names must not be traded a second time.
fn note_brought_up(round: &Round, formers: &[Table], remote: &PublishedTable) -> Result<()> {
    for former in formers {
        if let Some(names) = names_now(round, former, remote) {
            let mut former = former.clone();
            if let Some(shape) = &mut former.remote_layout.shape {
                shape.root = shape.root.take().map(|_| root_columns(remote));
            }
            if former.is_former() {
                restate(&mut former.remote_layout, &names, remote);
                former_tables::remember(round.subscription.id, &former)?;
                continue;
            }
            // Its last changes have the columns that it had.
            for column in &mut former.remote_layout.columns {
                if let Some(name) = names.get(&column.number).filter(|it| **it != column.name) {
                    column
                        .former_names
                        .push(std::mem::replace(&mut column.name, name.clone()));
                }
            }
            former.save_layout()?;
        }
    }
    Ok(())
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
    let names_now = names_now(round, root, remote);
    let mut plan = plan(&Situation {
        old: &rebase(
            &root.remote_layout,
            root.remote_oid,
            names_now.as_ref(),
            remote,
        ),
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
