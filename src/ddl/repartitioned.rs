//! A table whose name has passed to one that is partitioned in another way.
//!
//! No statement changes how ours is partitioned. If it kept the name, the new partitions would stand
//! beside it, and it would go stale or lose its rows. A new one would not have its views, grants and
//! inbox, so the user is asked to set it aside.

use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::follow::Round;
use super::plan::{Stop, name_aside};
use super::{create, local, owed, run};
use crate::catalog::tables::Table;
use crate::catalog::{self, former_tables};
use crate::error::Result;
use crate::pg::transaction::transaction;
use crate::provider::definitions::FIRST_USER_OID;
use crate::provider::publications::PublishedTable;
use crate::provider::shape::Member;
use crate::quote::{self, identifier};

fn partition_by(member: &Member) -> Option<&String> {
    member.partitioning.as_ref().map(|it| &it.text)
}

/// The members of a table's last picture. Where that is kept for a relative, only the row has the right name.
fn names_in(table: &Table) -> impl Iterator<Item = ((&String, &String), &Member)> {
    let family = table.remote_layout.shape.iter().flat_map(|it| &it.family);
    family.map(|it| match it.oid == table.remote_oid {
        true => ((&table.remote_schema, &table.remote_name), it),
        false => ((&it.schema, &it.name), it),
    })
}

/// A name whose table is gone, and what has it now.
struct Succession<'a> {
    before: &'a Member,
    now: &'a Member,
    /// Its partitions are published by themselves, so it must be their parent here.
    is_above: bool,
    /// No statement changes the type of a partition key either.
    is_key_retyped: bool,
}

impl<'a> Succession<'a> {
    /// `None` unless the partitioning differs. `before` is in the picture of `table`, and `now` in that of `remote`.
    fn new(
        (table, before): (&Table, &'a Member),
        (remote, now): (&PublishedTable, &'a Member),
    ) -> Option<Self> {
        let is_retyped = |name: &String| {
            let old = table
                .remote_layout
                .live_columns()
                .find(|it| it.name == *name);
            let new = remote.columns.iter().find(|it| it.name == *name);
            // A type of the user's may have been made again under its name.
            old.zip(new).is_some_and(|(old, new)| {
                (old.type_oid, old.typmod) != (new.type_oid, new.typmod)
                    && old.type_oid.min(new.type_oid) < FIRST_USER_OID
            })
        };
        let mut key = now.partitioning.iter().flat_map(|it| &it.key);
        let is_key_retyped = key.any(|it| is_retyped(&it.name));
        let mut above = remote
            .shape
            .family
            .iter()
            .take_while(|it| it.oid != remote.oid);
        (is_key_retyped || partition_by(before) != partition_by(now)).then(|| Succession {
            before,
            now,
            is_above: above.any(|it| it.oid == now.oid),
            is_key_retyped,
        })
    }

    /// A table that the user has partitioned in a way of their own takes the rows of any successor.
    fn outdates(&self, table: Oid) -> Result<bool> {
        let ours = create::place_of(table)?.partition_by;
        let is_as_before = ours.is_some() && ours.as_ref() == partition_by(self.before);
        let is_as_now = ours.as_ref() == partition_by(self.now) && !self.is_key_retyped;
        Ok(is_as_before || (self.is_above && !is_as_now))
    }
}

pub(super) fn follow(round: &mut Round) -> Result<()> {
    let mut tables = transaction(|| former_tables::load(round.subscription.id))?;
    tables.extend(round.tables.iter().cloned());
    let mut known = FxHashMap::default();
    for table in &tables {
        known.extend(names_in(table).map(|(name, member)| (name, (table, member))));
    }
    let published = round.picture.tables.iter();
    let members =
        published.flat_map(|remote| remote.shape.family.iter().map(move |it| (remote, it)));
    let alive: FxHashSet<u32> = members.clone().map(|it| it.1.oid).collect();
    for (remote, now) in members {
        if let Some(before) = known.remove(&(&now.schema, &now.name))
            && !alive.contains(&before.1.oid)
            && let Some(succession) = Succession::new(before, (remote, now))
        {
            settle(round, &tables, &succession)?;
        }
    }
    Ok(())
}

fn settle(round: &mut Round, known: &[Table], succession: &Succession) -> Result<()> {
    let now = succession.now;
    let is_related = |table: &&Table| names_in(table).any(|it| it.0 == (&now.schema, &now.name));
    let mut tables: Vec<Table> = known.iter().filter(is_related).cloned().collect();
    let Some(namesake) = transaction(|| local::find(&now.schema, &now.name))? else {
        tables.retain(|it| !it.is_former());
        return round.attempt(&tables, |round| {
            tables
                .iter()
                .try_for_each(|table| retire_if_aside(round, table, succession))
        });
    };
    if !transaction(|| succession.outdates(namesake))? {
        return Ok(());
    }
    // New tables wait while one of their name is unsettled.
    tables.push(Table {
        local_oid: namesake.into(),
        ..tables[0].clone()
    });
    round.attempt(&tables, |_| {
        let problem = format!("another table has taken the name of \"{}.{}\", and is partitioned differently", now.schema, now.name);
        let stop = run::stop(Stop { problem, fix: setting_aside(namesake)? }, &[]);
        let detail = "A new table is then made and copied. Views, grants and an inbox stay with the old one.";
        Err(stop.into_report().detail(detail).into())
    })
}

/// It would otherwise be paired with the successor, under its new name.
fn retire_if_aside(round: &Round, table: &Table, succession: &Succession) -> Result<()> {
    let name = (table.remote_schema.clone(), table.remote_name.clone());
    if local::name(table.local())?.is_some_and(|ours| ours != name)
        && (table.remote_oid != succession.before.oid || succession.outdates(table.local())?)
    {
        owed::retire(round.subscription, &round.lock(table)?)?;
    }
    Ok(())
}

/// The statements that take a table out of its parent, and rename it.
fn setting_aside(table: Oid) -> Result<Vec<String>> {
    let mut fix = Vec::new();
    if let Some(parent) = create::place_of(table)?.parent
        && local::table(table)?.is_partition
    {
        let (parent, name) = (
            catalog::table_name(parent.into())?,
            catalog::table_name(table)?,
        );
        fix.push(format!("ALTER TABLE {parent} DETACH PARTITION {name}"));
    }
    fix.extend(renaming_aside(table)?);
    Ok(fix)
}

/// The statements that free a table's name and its partitions' names.
pub(super) fn renaming_aside(table: Oid) -> Result<Vec<String>> {
    let mut fix = Vec::new();
    let sql = "WITH RECURSIVE tree (oid) AS (SELECT $1::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid)
               SELECT json_build_array(nspname, relname) FROM tree JOIN pg_class USING (oid)
               JOIN pg_namespace AS n ON n.oid = relnamespace ORDER BY tree.oid";
    for (schema, name) in catalog::query::<(String, String)>(sql, &[&table])? {
        let aside = name_aside(&name, |it| !matches!(local::find(&schema, it), Ok(None)));
        fix.push(format!(
            "ALTER TABLE {} RENAME TO {}",
            quote::qualified(&schema, &name),
            identifier(&aside)
        ));
    }
    Ok(fix)
}
