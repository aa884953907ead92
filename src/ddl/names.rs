//! Following tables that were renamed, moved, replaced, taken out of the publications or put back.

use pgrx::PgLogLevel;
use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::follow::{Round, owns_rows};
use super::plan::table::rebase;
use super::plan::{Stop, interim_name, name_aside, pairing};
use super::{gaps, local, owed, run, types};
use crate::catalog::former_tables;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{Table, TableState};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::report;
use crate::pg::transaction::transaction;
use crate::provider::publications::PublishedTable;
use crate::provider::shape::Member;
use crate::quote::{self, identifier};

/// A schema, and a name in it.
type Name = (String, String);

/// The published tables and all of their partition trees, by OID.
type Members<'a> = FxHashMap<u32, &'a Member>;

/// A local table whose pairing changes, and its partner from now on.
struct Change<'a> {
    table: Table,
    remote: Option<&'a PublishedTable>,
}

fn name_of(member: &Member) -> Name {
    (member.schema.clone(), member.name.clone())
}

/// The old and new names of the partitioned tables above it and the partitions below it.
fn renamed_relatives<'a>(
    table: &'a Table,
    remote: &'a PublishedTable,
) -> impl Iterator<Item = (Name, Name)> {
    let family = table.remote_layout.shape.iter().flat_map(|it| &it.family);
    family
        .filter(|it| it.oid != table.remote_oid)
        .filter_map(|before| {
            let now = remote.shape.member(before.oid)?;
            Some((name_of(before), name_of(now))).filter(|(from, to)| from != to)
        })
}

/// Names may be traded among any of the tables, so all of this is one transaction.
pub(super) fn follow(round: &mut Round) -> Result<()> {
    let (subscription, published) = (round.subscription, &round.picture.tables);
    let mut candidates = round.tables.clone();
    // One that has been followed through a relative since has changed without its picture.
    let relatives = round.tables.iter().flat_map(|it| &it.remote_layout.shape);
    let relatives = relatives.flat_map(|it| &it.family);
    let (oids, names): (FxHashSet<u32>, FxHashSet<Name>) = relatives
        .filter(|it| it.link.is_some() || it.partitioning.is_some())
        .map(|it| (it.oid, name_of(it)))
        .unzip();
    let is_relative = |it: &Table| match it.remote_oid {
        0 => {
            names.contains(&(it.remote_schema.clone(), it.remote_name.clone()))
                && it
                    .remote_layout
                    .member(0)
                    .is_some_and(|it| it.partitioning.is_some())
        }
        oid => oids.contains(&oid),
    };
    let formers = transaction(|| former_tables::load(subscription.id))?;
    let is_superseded = |former: &Table| {
        formers.iter().map(|it| &it.remote_layout).any(|later| {
            later.changed_at > former.remote_layout.changed_at
                && former.remote_oid != 0
                && later.member(former.remote_oid).is_some()
        })
    };
    let is_current = |it: &&Table| !is_relative(it) && !is_superseded(it);
    candidates.extend(formers.iter().filter(is_current).cloned());
    let mut partners = vec![None; candidates.len()];
    for (place, remote) in pairing::pair(&candidates, published)
        .into_iter()
        .zip(published)
    {
        if let Some(place) = place.filter(|_| !round.dropped_here.contains(&remote.oid)) {
            partners[place] = Some(remote);
        }
    }
    let unpaired = candidates
        .iter()
        .zip(&partners)
        .filter(|(_, it)| it.is_none());
    let spare: FxHashSet<Oid> = unpaired.map(|(table, _)| table.local()).collect();
    let families = published.iter().flat_map(|it| &it.shape.family);
    let members: Members = families.map(|it| (it.oid, it)).collect();
    let changes = candidates.into_iter().zip(partners);
    let changes = changes.map(|(table, remote)| Change { table, remote });
    let changes: Vec<Change> = changes.filter(|change| change.is_due(&members)).collect();
    if changes.is_empty() {
        return Ok(());
    }
    let tables: Vec<Table> = changes.iter().map(|it| it.table.clone()).collect();
    round.attempt(&tables, |round| {
        rename(round, &changes, &members, &spare)?;
        // Rows are added last, since one may take an OID that another gives up.
        let mut added = Vec::new();
        for change in &changes {
            added.extend(change.store(round, &members)?);
        }
        added.iter().try_for_each(|table| round.add(table))
    })
}

impl Change<'_> {
    /// Whether its rows are now published through a relative, or one of a table with its name. Its last
    /// changes would meet that table's heal, which would also take it for another source of rows.
    fn has_heir(&self, members: &Members) -> bool {
        let table = &self.table;
        let is_namesake =
            |it: &&Member| (&it.schema, &it.name) == (&table.remote_schema, &table.remote_name);
        members.contains_key(&table.remote_oid)
            || members
                .values()
                .copied()
                .filter(is_namesake)
                .any(|it| it.link.is_some() || it.partitioning.is_some())
    }

    fn is_due(&self, members: &Members) -> bool {
        let table = &self.table;
        let has_left = table.is_former() || table.remote_layout.left_at.is_some();
        match self.remote {
            // One that was asked to heal after it had left would wait for that copy for ever.
            None if !table.has_had_copy() => true,
            None => !has_left || (!table.is_former() && self.has_heir(members)),
            Some(remote) => {
                has_left
                    || table.remote_oid != remote.oid
                    || !table.has_name_of(remote)
                    || renamed_relatives(table, remote).next().is_some()
            }
        }
    }

    /// Returns the row to add, if it takes a new one.
    fn store(&self, round: &mut Round, members: &Members) -> Result<Option<Table>> {
        let subscription = round.subscription;
        let mut table = round.lock(&self.table)?;
        let Some(remote) = self.remote else {
            let is_displaced = round.published(table.remote_oid).is_some();
            let heir = members.get(&table.remote_oid);
            if let Some(heir) = heir.filter(|_| !is_displaced) {
                (table.remote_schema, table.remote_name) = name_of(heir);
            }
            if self.has_heir(members) || !end_copy(subscription, &table)? {
                table.remote_oid = if is_displaced { 0 } else { table.remote_oid };
                owed::retire(subscription, &table)?;
            } else {
                table.remote_layout.left_at = Some(round.position_after()?);
                table.save_layout()?;
            }
            return Ok(None);
        };
        let has_left = table.is_former() || table.remote_layout.left_at.take().is_some();
        let is_replaced = table.remote_oid != remote.oid;
        if is_replaced {
            table.remote_layout = rebase(&table.remote_layout, table.remote_oid, None, remote);
            if subscription.options.create_indexes {
                table.remote_layout.owe_all_indexes(remote.oid);
            }
        }
        for member in table
            .remote_layout
            .shape
            .iter_mut()
            .flat_map(|it| &mut it.family)
        {
            if let Some(now) = remote.shape.member(member.oid) {
                (member.schema, member.name) = name_of(now);
            }
        }
        let mut table = table.paired_with(remote.into());
        if !has_left && !is_replaced {
            table.save_remote()?;
            return Ok(None);
        }
        let reason = if is_replaced {
            "another has taken its place"
        } else {
            "it is published again"
        };
        subscription.log(format_args!(
            "will heal table \"{}\", because {reason}",
            table.label()
        ));
        // Rows that came and went while it waited for a heal are in its backlog alone.
        let keeps_backlog = table.has_backlog() && !owns_rows(subscription, &table, Some(remote))?;
        table.remote_layout.changed_at = round.position_after()?;
        table.remote_layout.is_unplaced = true;
        if is_replaced {
            table.oid_changed_at_lsn = table.remote_layout.changed_at;
        }
        match keeps_backlog {
            true => table.delete_row(subscription.id)?,
            false => table.delete(subscription.id)?,
        }
        let had_rows = table.has_had_copy();
        gaps::note_unsent(subscription, &mut table, Some(remote))?;
        Ok(Some(Table {
            state: TableState::Pending,
            is_heal: table.is_heal || had_rows,
            replace_rows: table.replace_rows || had_rows,
            delete_extra: table.delete_extra.filter(|_| !had_rows),
            copied_at_lsn: if is_replaced && !keeps_backlog {
                Lsn::ZERO
            } else {
                table.copied_at_lsn
            },
            ..table
        }))
    }
}

/// A table that is no longer published can have no copy. Returns whether it is to get its last
/// changes all the same, which it does if it has had its copy, or if it keeps its rows.
fn end_copy(subscription: &Subscription, table: &Table) -> Result<bool> {
    if table.has_had_copy() {
        return Ok(true);
    }
    let warning = failure!(
        ERRCODE_WARNING,
        "It may differ from what the provider last had. If it is published again, it is healed.",
        "subscription \"{}\" gives up the copy of table \"{}\", which is no longer published",
        subscription.name,
        table.label()
    );
    report::ereport(PgLogLevel::WARNING, warning);
    let goes_on = table.is_heal && !owns_rows(subscription, table, None)?;
    if goes_on {
        table.forgo_heal()?;
    }
    Ok(goes_on)
}

/// A table that has been given another name here is left alone. `spare` are those that we have
/// followed and no longer do, which give up their names when these are needed.
fn rename(
    round: &Round,
    changes: &[Change],
    members: &Members,
    spare: &FxHashSet<Oid>,
) -> Result<()> {
    let subscription = round.subscription;
    let mut moves: FxHashMap<Oid, (Name, Name)> = FxHashMap::default();
    for Change { table, remote } in changes {
        let Some(remote) = remote else {
            moves.extend(moves_for_heirs(round, table, members)?);
            continue;
        };
        let from = (table.remote_schema.clone(), table.remote_name.clone());
        if !table.has_name_of(remote) && local::name(table.local())?.as_ref() == Some(&from) {
            moves.insert(
                table.local(),
                (from, (remote.schema.clone(), remote.name.clone())),
            );
        }
        let root = local::root(table.local())?;
        for (from, to) in renamed_relatives(table, remote) {
            if let Some(relative) = local::find(&from.0, &from.1)?
                && local::root(relative)? == root
            {
                moves.insert(relative, (from, to));
            }
        }
    }
    let rename = |schema: &str, from: &str, to: &str| {
        format!(
            "ALTER TABLE {} RENAME TO {}",
            quote::qualified(schema, from),
            identifier(to)
        )
    };
    for (oid, (from, _)) in &moves {
        run::statement(subscription, rename(&from.0, &from.1, &interim_name(oid)))?;
    }
    for (oid, (from, (schema, name))) in &moves {
        if let Some(holder) = local::find(schema, name)? {
            let is_taken = |name: &str| !matches!(local::find(schema, name), Ok(None));
            let aside = rename(schema, name, &name_aside(name, is_taken));
            if !spare.contains(&holder) {
                let problem = format!(
                    "table \"{}\" is now called \"{schema}.{name}\", which is taken here",
                    from.1
                );
                return Err(run::stop(
                    Stop {
                        problem,
                        fix: vec![aside],
                    },
                    &[],
                ));
            }
            run::statement(subscription, aside)?;
        }
        let interim = interim_name(oid);
        if from.0 != *schema {
            types::ensure_schema(schema)?;
            free_index_names(subscription, *oid, schema)?;
            let (table, schema) = (quote::qualified(&from.0, &interim), identifier(schema));
            run::statement(
                subscription,
                format!("ALTER TABLE {table} SET SCHEMA {schema}"),
            )?;
        }
        run::statement(subscription, rename(schema, &interim, name))?;
    }
    Ok(())
}

/// The renames in the tree of a table that is no longer published itself, but through its relatives.
fn moves_for_heirs(
    round: &Round,
    table: &Table,
    members: &Members,
) -> Result<Vec<(Oid, (Name, Name))>> {
    let mut moves = Vec::new();
    if round.published(table.remote_oid).is_some() || !members.contains_key(&table.remote_oid) {
        return Ok(moves);
    }
    let root = local::root(table.local())?;
    for before in table.remote_layout.shape.iter().flat_map(|it| &it.family) {
        if let Some(now) = members.get(&before.oid)
            && name_of(now) != name_of(before)
            && let Some(relative) = local::find(&before.schema, &before.name)?
            && local::root(relative)? == root
        {
            moves.push((relative, (name_of(before), name_of(now))));
        }
    }
    Ok(moves)
}

/// A table takes its indexes along, and their names may be taken by those of a table that stayed.
fn free_index_names(subscription: &Subscription, table: Oid, schema: &str) -> Result<()> {
    for index in local::table(table)?.indexes {
        let is_taken = |name: &str| {
            [schema, &index.schema]
                .iter()
                .any(|it| !matches!(local::find(it, name), Ok(None)))
        };
        if local::find(schema, &index.name)?.is_some() {
            let (from, to) = (
                quote::qualified(&index.schema, &index.name),
                name_aside(&index.name, is_taken),
            );
            run::statement(
                subscription,
                format!("ALTER INDEX {from} RENAME TO {}", identifier(&to)),
            )?;
        }
    }
    Ok(())
}
