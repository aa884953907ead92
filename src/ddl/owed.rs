//! The work that waits for the stream to pass a change of the schema: making keys and indexes, and
//! letting go of a table that is no longer published.

use pgrx::pg_sys::Oid;

use super::plan::{INTERIM_PREFIX, Stage, Step, indexes};
use super::{local, partitions, run};
use crate::catalog::former_tables;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table};
use crate::error::Result;
use crate::lsn::Lsn;

/// The position from which the table has work to be done, if it has any.
pub fn due_at(table: &Table) -> Option<Lsn> {
    let layout = &table.remote_layout;
    layout
        .left_at
        .or(layout.owed.as_ref().map(|_| layout.changed_at))
}

/// Call this once the stream is at [`due_at`], and every table is ready.
pub fn settle(subscription: &Subscription, table: &Table) -> Result<()> {
    run::politely(subscription, || {
        let Some(mut table) = table.lock_if_unchanged(subscription.id)? else {
            return Ok(());
        };
        if table.remote_layout.left_at.is_some() {
            partitions::attach_departed(subscription, &table)?;
            return retire(subscription, &table);
        }
        if local::name(table.local())?.is_some() {
            make_indexes(subscription, &table)?;
        }
        table.remote_layout.owed = None;
        table.save_layout()
    })
}

/// Rows that are not the provider's may refuse a unique index, and the table then does without.
fn make_indexes(subscription: &Subscription, table: &Table) -> Result<()> {
    let layout = &table.remote_layout;
    let Some((owed, member)) = layout.owed.as_ref().zip(layout.member(table.remote_oid)) else {
        return Ok(());
    };
    let run = |step: Option<Step>| {
        run::steps(subscription, None, Vec::from_iter(step.map(Step::optional)))
    };
    let is_published = |name: &String| layout.live_columns().any(|it| it.name == *name);
    let mut wanted: Vec<_> = member
        .indexes
        .iter()
        .filter(|it| owed.indexes.contains(&it.oid))
        .collect();
    wanted.retain(|index| index.names().iter().all(is_published));
    // A constraint keeps readers out until the commit, so it comes last.
    wanted.sort_by_key(|index| (index.is_constraint, !index.is_primary));
    for index in wanted {
        run(indexes::make(&local::table(table.local())?, index))?;
    }
    let ours = local::table(table.local())?;
    if owed.identity || (member.identity == 'i' && ours.identity == 'i') {
        run(indexes::set_identity(&ours, member))?;
    }
    let key = member
        .identity_index()
        .or(member.primary_key())
        .map(|it| it.names());
    let has_key = ours
        .indexes
        .iter()
        .any(|it| it.is_unique && Some(&it.key) == key.as_ref());
    for index in ours
        .indexes
        .iter()
        .filter(|it| it.name.starts_with(INTERIM_PREFIX))
    {
        if has_key || Some(&index.key) != key.as_ref() {
            run(Some(Step::new(Stage::Index, index.drop.clone())))?;
        }
    }
    Ok(())
}

/// Stops following a table, which stays as it is.
pub fn retire(subscription: &Subscription, table: &Table) -> Result<()> {
    subscription.log(format_args!(
        "no longer follows table \"{}\"",
        table.label()
    ));
    table.delete(subscription.id)?;
    // The pictures of its partitions are older than its own. Those of the tables above it are too,
    // but they vouch for the rows of any partition that has yet to be taken in.
    let shape = table.remote_layout.shape.iter();
    let below = shape.flat_map(|it| it.below(table.remote_oid));
    let oids: Vec<u32> = below.map(|it| it.oid).chain([table.remote_oid]).collect();
    let root = local::root(table.local())?;
    for former in former_tables::load(subscription.id)? {
        if oids.contains(&former.remote_oid) || (former.remote_oid == 0 && former.local_oid == root)
        {
            former_tables::forget(subscription.id, &former)?;
        }
    }
    let mut former = table.clone();
    former.remote_layout.left_at = None;
    former.remote_layout.attach_at = None;
    former_tables::remember(subscription.id, &former)
}

/// For a subscription that has just been given `create_indexes`. Its worker must be stopped.
pub fn owe_all_indexes(subscription: &Subscription) -> Result<()> {
    for mut table in tables::load(subscription.id)? {
        table.remote_layout.owe_all_indexes(table.remote_oid);
        table.save_layout()?;
    }
    Ok(())
}

/// Gives the planner statistics for a table that has just been copied, unless VACUUM has it.
pub fn analyze(table: Oid) -> Result<()> {
    let sql = format!(
        "ANALYZE (SKIP_LOCKED) {}",
        crate::catalog::table_name(table)?
    );
    crate::catalog::run_as_user(&sql).map(drop)
}
