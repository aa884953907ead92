//! Following partitions as they come and go, and taking in new tables.

use pgrx::PgLogLevel;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashSet;

use super::attachment::{Attachment, empty, has_inbox};
use super::follow::{Round, owns_rows, start_heal};
use super::own_rows::{has_own_rows, has_rows};
use super::{columns, create, default_partition, gaps, local, parents, plan, run};
use crate::catalog::layout::{KnownLayout, Owed};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::catalog::{self, former_tables};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::report;
use crate::pg::transaction::{subtransaction, transaction};
use crate::provider::publications::PublishedTable;
use crate::provider::shape::{Link, Member, Shape};
use crate::relmap;

/// Detaches what the provider has detached or dropped, if its rows are ours to take away. The
/// table itself stays.
pub(super) fn detach(round: &mut Round) -> Result<()> {
    let is_bound_alike = |before: &Member, now: Option<&Link>| {
        let before = before.link.as_ref();
        before.map(|it| (it.parent, &it.bound)) == now.map(|it| (it.parent, &it.bound))
    };
    let links = &round.picture.links;
    let with_moved = |table: &Table| {
        let family = table.remote_layout.shape.iter().flat_map(|it| &it.family);
        let moved =
            family.filter(|it| it.link.is_some() && !is_bound_alike(it, links.get(&it.oid)));
        let moved: Vec<Member> = moved.cloned().collect();
        (table.remote_layout.left_at.is_none() && !moved.is_empty()).then(|| (table.clone(), moved))
    };
    for (table, moved) in Vec::from_iter(round.tables.iter().filter_map(with_moved)) {
        round.attempt(std::slice::from_ref(&table), |round| {
            detach_members(round, &table, &moved)
        })?;
    }
    Ok(())
}

fn detach_members(round: &Round, table: &Table, moved: &[Member]) -> Result<()> {
    let (subscription, table) = (round.subscription, round.lock(table)?);
    let layout = &table.remote_layout;
    if local::name(table.local())?.is_none()
        || !owns_rows(subscription, &table, round.published(table.remote_oid))?
    {
        return Ok(());
    }
    let local_of = |member: &Member| match member.oid == table.remote_oid {
        true => Ok(Some(table.local())),
        false => local::find(&member.schema, &member.name),
    };
    let below = layout
        .shape
        .as_ref()
        .map_or(&[][..], |it| it.below(table.remote_oid));
    for member in moved {
        let parent = member
            .link
            .as_ref()
            .and_then(|link| layout.member(link.parent));
        let Some((child, parent)) =
            local_of(member)?.zip(parent.map(local_of).transpose()?.flatten())
        else {
            continue;
        };
        if create::place_of(child)?.parent != Some(parent.into()) {
            continue;
        }
        let is_below = below.iter().any(|it| it.oid == member.oid);
        // Its rows leave the parent, and only a delete tells the inbox so.
        if has_inbox(parent)? && (is_below || child == table.local()) {
            empty(subscription, child)?;
            if !is_below {
                start_heal(subscription, &table, "it has left its parent")?;
            }
        }
        if child == table.local() {
            parents::remember(subscription, &table, parent)?;
        }
        let (name, parent) = (catalog::table_name(child)?, catalog::table_name(parent)?);
        let sql = match local::table(child)?.is_partition {
            true => format!("ALTER TABLE {parent} DETACH PARTITION {name}"),
            false => format!("ALTER TABLE {name} NO INHERIT {parent}"),
        };
        run::statement(subscription, sql)?;
        if is_below {
            remember(subscription, &table, member, child)?;
        }
    }
    Ok(())
}

/// The partition has the root's columns under other numbers, so it is remembered by name alone.
fn remember(subscription: &Subscription, root: &Table, member: &Member, local: Oid) -> Result<()> {
    // It has the root's indexes and checks too, which a table that takes its name may lack.
    let above = root.remote_layout.member(root.remote_oid);
    let inherited = above.into_iter().flat_map(|it| &it.indexes);
    let mut alone = Member {
        oid: 0,
        link: None,
        ..member.clone()
    };
    alone
        .indexes
        .extend(inherited.filter(|it| !it.is_primary).cloned());
    let keys = alone.indexes.iter().filter(|it| it.is_primary);
    let owed = root.remote_layout.owed.as_ref().map(|_| Owed {
        indexes: keys.map(|it| it.oid).collect(),
        identity: false,
    });
    let shape = root.remote_layout.shape.clone();
    let former = Table {
        local_oid: local.into(),
        remote_oid: 0,
        remote_schema: member.schema.clone(),
        remote_name: member.name.clone(),
        remote_layout: KnownLayout {
            shape: shape.map(|shape| Shape {
                family: vec![alone],
                ..shape
            }),
            owed,
            ..root.remote_layout.clone()
        },
        ..root.clone()
    };
    former_tables::remember(subscription.id, &former)
}

/// Attaches and creates partitions, and subscribes the tables that are new.
pub(super) fn place(round: &mut Round) -> Result<()> {
    for table in round.tables.clone() {
        if let Some(remote) = round
            .published(table.remote_oid)
            .filter(|_| table.remote_layout.is_unplaced)
            && !is_namesake_unsettled(round, remote)?
        {
            round.attempt(std::slice::from_ref(&table), |round| {
                place_known(round, &table, remote)
            })?;
        }
    }
    let known: FxHashSet<u32> = round.tables.iter().map(|it| it.remote_oid).collect();
    // A new table may have the name, or the parent, of one that is not as it should be yet.
    let unsettled: Vec<Table> = round
        .tables
        .iter()
        .filter(|it| round.is_unsettled(it))
        .cloned()
        .collect();
    for remote in round
        .picture
        .tables
        .iter()
        .filter(|it| !known.contains(&it.oid))
    {
        let root = remote.shape.family.first().map_or(0, |it| it.oid);
        let is_related =
            |it: &Table| it.has_name_of(remote) || it.remote_layout.member(root).is_some();
        if !round.dropped_here.contains(&remote.oid)
            && !unsettled.iter().any(is_related)
            && !is_namesake_unsettled(round, remote)?
        {
            round.attempt(&[], |round| take_in(round, remote))?;
        }
    }
    Ok(())
}

/// Whether our table of its name is unsettled, or one with the name of a table above it.
fn is_namesake_unsettled(round: &Round, remote: &PublishedTable) -> Result<bool> {
    if round.is_all_settled() {
        return Ok(false);
    }
    for member in remote.shape.down_to(remote.oid) {
        let namesake = transaction(|| local::find(&member.schema, &member.name))?;
        if namesake.is_some_and(|it| round.is_local_unsettled(it)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn place_known(round: &mut Round, table: &Table, remote: &PublishedTable) -> Result<()> {
    let subscription = round.subscription;
    let mut table = round.lock(table)?;
    let attach_at = table.remote_layout.attach_at;
    if attach_at.is_some_and(|position| round.applied < position) {
        return Ok(());
    }
    let mut placement = Placement::default();
    if local::name(table.local())? == Some((remote.schema.clone(), remote.name.clone())) {
        let is_ours = owns_rows(subscription, &table, Some(remote))?;
        let newcomer = Newcomer {
            owned: is_ours.then_some(&table),
            keeps_rows: !is_ours,
            has_waited: attach_at.is_some(),
        };
        let to_make = without_covered(&table, remote)?;
        match subtransaction(|| make_family(round, &to_make, newcomer)) {
            Ok(made) => placement = made,
            // Rows find their way through the root, which the user may partition differently.
            Err(error) if remote.partitioned && !is_ours && !run::is_transient(&error) => {
                report::ereport(PgLogLevel::WARNING, error);
            }
            Err(error) => return Err(error),
        }
    }
    if attach_at.is_some() && placement.attach_at.is_some() {
        return Ok(());
    }
    // What is left in the default partition once the stream has passed is not the provider's.
    placement.may_bring_own_rows |= attach_at.is_some();
    placement.note_in(subscription, &mut table)?;
    // It may now have rows from the default partition, which a first copy would only add to.
    if placement.is_disturbed {
        (table.is_heal, table.replace_rows) = (true, true);
    }
    let reason = "a table was attached with its rows";
    round.save(&table, placement.is_disturbed.then(|| reason.to_owned()))
}

/// Leaves out the partitions whose rows go to one of ours that has their bounds and another name.
fn without_covered(table: &Table, remote: &PublishedTable) -> Result<PublishedTable> {
    let mut rest = remote.clone();
    for kept in &table.remote_layout.kept_partitions {
        let is_covered = |it: &Member| {
            kept.has_place_of(it) && (&it.schema, &it.name) != (&kept.schema, &kept.name)
        };
        if rest.shape.family.iter().any(is_covered)
            && let Some(ours) = local::find(&kept.schema, &kept.name)?
            && local::root(ours)? == local::root(table.local())?
        {
            rest.shape.family.retain(|it| !is_covered(it));
        }
    }
    Ok(rest)
}

fn take_in(round: &mut Round, remote: &PublishedTable) -> Result<()> {
    let subscription = round.subscription;
    if tables::load_one(subscription.id, remote.oid)?.is_some() {
        return Ok(());
    }
    // The publications may have gone from the root to the partitions, or back.
    let formers = former_tables::load(subscription.id)?;
    let existing = local::find(&remote.schema, &remote.name)?;
    let root = existing.map(local::root).transpose()?;
    let is_forerunner = |former: &&Table| {
        let is_namesake =
            |it: &Member| (&it.schema, &it.name) == (&former.remote_schema, &former.remote_name);
        remote.shape.member(former.remote_oid).is_some()
            || remote.shape.below(remote.oid).iter().any(is_namesake)
            || (former.remote_oid != 0 && root == Some(former.local_oid))
    };
    let forerunner = formers.iter().find(is_forerunner);
    let has_our_rows = forerunner.is_some();
    let is_strangers = !has_our_rows && existing.is_some();
    let owned = match forerunner {
        Some(former) if owns_rows(subscription, former, Some(remote))? => Some(former),
        _ => None,
    };
    let had_rows = match (forerunner, existing) {
        (Some(_), Some(table)) => has_own_rows(subscription, table)?,
        (None, Some(table)) => has_rows(subscription, table)?,
        (_, None) => false,
    };
    let newcomer = Newcomer {
        owned: owned.filter(|_| !had_rows),
        keeps_rows: had_rows || is_strangers,
        has_waited: false,
    };
    columns::add_missing(subscription, round.picture, remote)?;
    let placement = make_family(round, remote, newcomer)?;
    columns::add_missing(subscription, round.picture, remote)?;
    let mut table = relmap::validate_table(subscription, remote, TableState::Pending)?;
    table.remote_layout.changed_at = round.position_after()?;
    table.remote_layout.has_own_rows = had_rows;
    placement.note_in(subscription, &mut table)?;
    // A partition's first rows are new rows of a table that has had its copy.
    let is_partition =
        placement.attach_at.is_some() || create::place_of(table.local())?.parent.is_some();
    if has_our_rows || is_partition {
        (table.is_heal, table.replace_rows) = (true, true);
        table.delete_extra = is_strangers.then_some(false);
    }
    // The changes that its forerunner had yet to get are given up. A partition that is new has had none.
    let was_pictured = |former: &Table| former.remote_layout.member(remote.oid).is_some();
    if has_our_rows && (formers.iter().any(was_pictured) || has_rows(subscription, table.local())?)
    {
        gaps::note_unsent(subscription, &mut table, Some(remote))?;
    }
    // Its forerunner's key may have been dropped for this one.
    let key = remote
        .shape
        .member(remote.oid)
        .and_then(Member::primary_key);
    if let Some(key) = key.filter(|_| has_our_rows)
        && owns_rows(subscription, &table, Some(remote))?
    {
        let owed = table.remote_layout.owed.get_or_insert_default();
        owed.indexes.push(key.oid);
    }
    round.add(&table)
}

/// The subscribed table whose family is to be made.
#[derive(Clone, Copy)]
struct Newcomer<'a> {
    /// The table or its forerunner, if its rows are ours.
    owned: Option<&'a Table>,
    /// Its heal will remove no row.
    keeps_rows: bool,
    /// The stream has passed its `attach_at`.
    has_waited: bool,
}

/// What making a table's family has come to.
#[derive(Default)]
struct Placement {
    /// A table that exists was attached, or is yet to be.
    is_disturbed: bool,
    /// Rows that are not ours may have come with one, or out of the default partition.
    may_bring_own_rows: bool,
    attach_at: Option<Lsn>,
}

impl Placement {
    fn note_in(&self, subscription: &Subscription, table: &mut Table) -> Result<()> {
        let has_own_rows = self.may_bring_own_rows && has_rows(subscription, table.local())?;
        let layout = &mut table.remote_layout;
        layout.has_own_rows |= has_own_rows;
        layout.is_unplaced = self.attach_at.is_some();
        layout.attach_at = self.attach_at;
        Ok(())
    }
}

fn make_family(
    round: &mut Round,
    remote: &PublishedTable,
    newcomer: Newcomer,
) -> Result<Placement> {
    let subscription = round.subscription;
    let (mut placement, mut defaults) = (Placement::default(), Vec::new());
    create::family(round.picture, remote, &mut |parent, table, link, is_new| {
        placement.is_disturbed |= !is_new;
        let mut may_split = true;
        if let Some(default) = default_partition::of(parent.oid)? {
            let subscribed = default_partition::subscribed(subscription, default)?;
            if must_wait(round, newcomer, &subscribed)? {
                placement.attach_at = Some(round.position_after()?);
                return Ok(());
            }
            let root = |of: &PublishedTable| of.shape.family.first().map(|it| it.oid);
            let mut there = subscribed
                .iter()
                .filter_map(|it| round.published(it.remote_oid));
            may_split = there.all(|it| root(it) == root(remote));
            defaults.extend(subscribed.into_iter().filter(|_| !newcomer.has_waited));
            placement.may_bring_own_rows |= has_own_rows(subscription, default)?;
        }
        let brings_own_rows = !is_new && has_own_rows(subscription, table)?;
        placement.may_bring_own_rows |= brings_own_rows;
        let mut may_empty = false;
        if let Some(owned) = newcomer.owned.filter(|_| !is_new && !brings_own_rows) {
            let formers = former_tables::load(subscription.id)?;
            let former = formers.iter().find(|it| it.local() == table);
            may_empty = owned.local() == table || former.is_some();
            if let Some(former) = former {
                let steps =
                    plan::former::loosen(&former.remote_layout, &local::table(table)?, remote);
                run::steps(subscription, None, steps)?;
            }
        }
        Attachment {
            subscription,
            parent,
            table,
            link,
            may_split,
        }
        .run(may_empty)
    })?;
    // Earlier changes may put rows in a default partition that no longer takes them.
    for mut table in defaults {
        table.remote_layout.changed_at = round.position_after()?;
        table.save_layout()?;
    }
    Ok(placement)
}

/// Whether the default partition must have had its earlier changes before it gives up rows.
fn must_wait(round: &Round, newcomer: Newcomer, defaults: &[Table]) -> Result<bool> {
    let subscription = round.subscription;
    for default in defaults {
        let remote = round.published(default.remote_oid);
        let keeps_rows = newcomer.keeps_rows || !owns_rows(subscription, default, remote)?;
        let held = relmap::first_held(subscription, default)?;
        if !keeps_rows && held.is_none() {
            continue;
        }
        if !newcomer.has_waited
            || default.state != TableState::Ready
            || round.applied < default.remote_layout.changed_at
        {
            return Ok(true);
        }
        if let Some(id) = held {
            return Err(failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "Mend the cause and call inflow.replay_quarantined, or inflow.discard_quarantined.",
                "cannot attach a partition beside \"{}\" while quarantined transaction {id} has changes for it",
                default.label()
            ));
        }
    }
    Ok(false)
}

/// A partition may be dropped while it waits to be attached. The rows that it keeps belong in its
/// parent all the same.
pub(super) fn attach_departed(subscription: &Subscription, table: &Table) -> Result<()> {
    let layout = &table.remote_layout;
    let own = layout.attach_at.and(layout.member(table.remote_oid));
    let Some(link) = own.and_then(|it| it.link.as_ref()) else {
        return Ok(());
    };
    let attach = || {
        let above = layout.member(link.parent);
        let found = above.map(|it| local::find(&it.schema, &it.name));
        let Some(oid) = found.transpose()?.flatten() else {
            return Ok(());
        };
        let parent = create::Parent {
            oid,
            name: catalog::table_name(oid)?,
            by_inheritance: false,
        };
        Attachment {
            subscription,
            parent: &parent,
            table: table.local(),
            link,
            // The provider puts the rows of its range in the default partition again.
            may_split: false,
        }
        .run(false)
    };
    match subtransaction(attach) {
        Err(error) if !run::is_transient(&error) => {
            let warning = failure!(
                ERRCODE_WARNING,
                "Its rows are in the local table of that name.",
                "partition \"{}\" was dropped on the provider, and stays unattached here: {error}",
                table.label()
            );
            report::ereport(PgLogLevel::WARNING, warning);
            Ok(())
        }
        outcome => outcome,
    }
}
