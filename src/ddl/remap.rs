//! Changing a subscription's mapping. Its workers must be stopped.

use std::collections::BTreeMap;

use super::own_rows::has_rows;
use super::plan::remapped;
use super::{columns, create, gaps, local, owed};
use crate::catalog::layout::{Gap, KnownColumn};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::catalog::{self, conflicts, former_tables, run_as_user};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::mapping;
use crate::pg::backend::server;
use crate::pg::transaction::subtransaction;
use crate::pg::user::LocalSettings;
use crate::problems::Problems;
use crate::provider::Provider;
use crate::provider::mapped::{Binding, Origin};
use crate::provider::publications::PublishedTable;
use crate::quote::{self, identifier, literal};
use crate::receive::timestamp;
use crate::relmap::{self, ExtraRows};
use crate::rules::{Name, Rule, Rules, invalid};

/// All that decides what a table's rows are here.
fn effect(
    rules: &Rules,
    name: &Name,
    binding: Option<&Binding>,
) -> (Name, Rule, BTreeMap<String, String>) {
    let rule = Rule {
        path: String::new(),
        into: None,
        on_conflict: None,
        ..rules.rule(binding.and_then(|it| it.rule.as_ref()))
    };
    (
        rules.local_name(&name.0, &name.1),
        rule,
        rules.source.clone(),
    )
}

/// Whether the table's rows are the same under `new`, which binds it by `binding`.
fn is_unaffected(table: &Table, old: &Rules, new: &Rules, binding: Option<&Binding>) -> bool {
    let name = name_there(table);
    effect(old, &name, table.remote_layout.binding.as_ref()) == effect(new, &name, binding)
}

fn name_there(table: &Table) -> Name {
    let own = || (table.remote_schema.clone(), table.remote_name.clone());
    table
        .remote_layout
        .binding
        .as_ref()
        .map_or_else(own, |it| it.table.clone())
}

/// Heals the tables whose rows are to be different, takes in those that are no longer excluded, and
/// lets go of those that now are.
pub fn run(
    before: &Subscription,
    after: &Subscription,
    provider: &mut Provider,
    problems: &mut Problems,
) -> Result<()> {
    let _exact = LocalSettings::exact_text();
    let (old, new) = (&before.options.mapping, &after.options.mapping);
    let mut known: BTreeMap<u32, Table> = tables::load(after.id)?
        .into_iter()
        .map(|it| (it.remote_oid, it))
        .collect();
    let raw = provider.picture(&after.publications)?;
    mapping::check(new, &raw)?;
    let published: Vec<u32> = raw.tables.iter().map(|it| it.oid).collect();
    let picture = mapping::restate(after, raw)?;
    // The picture of a former table is in the terms of the rule that it had. The worker could not
    // restate it, but an excluded one comes back through here.
    let formers = former_tables::load(after.id)?;
    former_tables::forget_all(after.id)?;
    for former in &formers {
        if published.contains(&former.remote_oid)
            || is_unaffected(former, old, new, former.remote_layout.binding.as_ref())
        {
            former_tables::remember(after.id, former)?;
        }
    }
    let mut affected = Vec::new();
    for remote in &picture.tables {
        let (raw, binding) = (remote.raw(), remote.binding());
        let is_remade_as_it = |it: &&Table| {
            !published.contains(&it.remote_oid)
                && name_there(it) == (raw.schema.clone(), raw.name.clone())
        };
        let oid = match known.contains_key(&remote.oid) {
            true => Some(remote.oid),
            false => known.values().find(is_remade_as_it).map(|it| it.remote_oid),
        };
        match oid.and_then(|oid| known.remove(&oid)) {
            Some(mut table) if is_unaffected(&table, old, new, binding) => {
                if table.remote_oid != remote.oid {
                    continue;
                }
                table.remote_layout.binding = binding.cloned();
                table.save_layout()?;
            }
            Some(table) => {
                require_nothing_stored(before, &table, remote)?;
                require_rename_followed(after, &table, remote)?;
                affected.push((remote, Some(table)));
            }
            None if raw
                .shape
                .family
                .iter()
                .any(|it| old.excludes(&it.schema, &it.name)) =>
            {
                let existing = local::find(&remote.schema, &remote.name)?;
                let former = formers.iter().find(|it| {
                    Some(it.local()) == existing
                        && (it.remote_oid == remote.oid || is_remade_as_it(it))
                });
                affected.push((remote, former.cloned()))
            }
            None => {}
        }
    }
    for excluded in known
        .values()
        .filter(|it| published.contains(&it.remote_oid))
    {
        match excluded.has_had_copy() || excluded.replace_rows {
            true => owed::retire(after, excluded)?,
            false => excluded.delete(after.id)?,
        }
    }
    let mut renewed = Vec::new();
    for (remote, earlier) in affected {
        let existing = local::find(&remote.schema, &remote.name)?;
        let is_newcomer = earlier.is_none();
        let (outdated, earlier) = (
            earlier.clone().filter(|it| !it.is_former()),
            earlier.filter(|it| Some(it.local()) == existing),
        );
        let renew = || {
            if let Some(earlier) = &earlier {
                require_fitting_key(old, new, earlier)?;
            }
            let stale = earlier
                .as_ref()
                .map(|it| rename_columns(old, after, it, remote))
                .transpose()?;
            if after.options.create_tables || after.options.follow_schema {
                create::table(&picture, remote)?;
                columns::add_missing(after, &picture, remote)?;
            }
            let table = relmap::validate_table(after, remote, TableState::Pending)?;
            if let Some((earlier, stale)) = earlier.as_ref().zip(stale) {
                update_rows(before, after, earlier, remote, stale)?;
            }
            Ok(table)
        };
        let Some(mut table) = problems.check(subtransaction(renew)) else {
            continue;
        };
        table.remote_layout.changed_at = provider.position_after_commits()?;
        // Changes from before the heal may be what the old mapping has failed on.
        table.replace_rows = earlier.is_some();
        if let Some(earlier) = earlier {
            table.is_heal = earlier.is_heal || earlier.has_had_copy();
            table.copied_at_lsn = earlier.copied_at_lsn;
            let ours = local::table(table.local())?;
            let then = remapped::Earlier {
                table: &earlier,
                rule: &old.rule(earlier.remote_layout.rule()),
                ours: after.options.follow_schema.then_some(&ours),
            };
            table.remote_layout = remapped::picture(&then, table.remote_layout, remote);
            after.log(format_args!(
                "will heal table \"{}\", because its mapping has changed",
                table.label()
            ));
            if earlier.is_former() || earlier.remote_oid != remote.oid {
                gaps::note_unsent(after, &mut table, Some(remote))?;
            }
        } else if has_rows(after, table.local())? {
            table.remote_layout.has_own_rows = is_newcomer && after.options.follow_schema;
            // They may be stale ones from an earlier mapping.
            if ExtraRows::other_feeder(&after.options, &table)?.is_none() {
                table.remote_layout.gap = Some(Gap::Kept);
            }
        }
        outdated.map_or(Ok(()), |it| it.delete(after.id))?;
        renewed.push(table);
    }
    // Two may have traded their local tables.
    renewed.iter().try_for_each(|table| table.insert(after.id))
}

/// A table that takes another's name comes under that one's rule. Returns whether it has, and so needs a heal.
pub(super) fn follow_new_rule(
    subscription: &Subscription,
    table: &Table,
    remote: &PublishedTable,
) -> Result<bool> {
    let (rules, name) = (&subscription.options.mapping, name_there(table));
    let (Some(before), Some(now)) = (&table.remote_layout.binding, remote.binding()) else {
        return Ok(false);
    };
    if effect(rules, &name, Some(before)) == effect(rules, &name, Some(now)) {
        return Ok(false);
    }
    let is_omitted = |name: &String| {
        now.hidden.iter().any(|it| it.0 == *name)
            && remote.columns.iter().all(|it| it.name != *name)
    };
    let stale = table
        .remote_layout
        .live_columns()
        .filter(|it| is_omitted(&it.name));
    update_rows(
        subscription,
        subscription,
        table,
        remote,
        stale.map(|it| identifier(&it.name)).collect(),
    )?;
    Ok(true)
}

/// Stored changes are in the terms of the old mapping.
fn require_nothing_stored(
    before: &Subscription,
    table: &Table,
    remote: &PublishedTable,
) -> Result<()> {
    relmap::require_none_held(before, table)?;
    let sql = "SELECT EXISTS (SELECT FROM inflow.held_transaction WHERE subscription_id = $1 AND prepared_xid IS NOT NULL)";
    let keeps_rows =
        ExtraRows::unasked(&before.options, table, remote.publishes_deletes)? != ExtraRows::Remove;
    if (table.has_backlog() && keeps_rows) || catalog::value(sql, &[&before.id])? {
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Try again once it is ready, or give those changes up with inflow.resync_table.",
            "cannot change the mapping of table \"{}\" while changes wait for its copy or for their commit",
            table.label()
        ));
    }
    Ok(())
}

/// We would make a table of the new name, and leave ours behind with its views and plain values.
fn require_rename_followed(
    after: &Subscription,
    table: &Table,
    remote: &PublishedTable,
) -> Result<()> {
    let (before, raw) = (name_there(table), remote.raw());
    let is_renamed =
        (&before.0, &before.1) != (&raw.schema, &raw.name) && !table.has_name_of(remote);
    let would_stay = after.options.mapping.local_name(&before.0, &before.1)
        == (table.remote_schema.clone(), table.remote_name.clone());
    if after.options.follow_schema && is_renamed && would_stay {
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "With the subscription enabled, call inflow.wait_until_current, and try again. If the stream has \
             stopped, give the table's rule an \"into\" with the name that it has here.",
            "cannot change the mapping of table \"{}\" before it has the provider's new name, \"{}\"",
            table.label(),
            raw.label()
        ));
    }
    Ok(())
}

/// The columns of `source` are part of the primary key, which is not ours to change.
fn require_fitting_key(old: &Rules, new: &Rules, table: &Table) -> Result<()> {
    let sql = "SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
               WHERE indrelid = $1 AND indisprimary";
    let key: Vec<String> = catalog::query(sql, &[&table.local()])?;
    let is_misplaced = |name: &&String| {
        let is_wanted = new.source.contains_key(*name);
        is_wanted != old.source.contains_key(*name) && is_wanted != key.contains(name)
    };
    match old
        .source
        .keys()
        .chain(new.source.keys())
        .find(is_misplaced)
    {
        Some(name) if !key.is_empty() => Err(invalid(
            &format!("$.source.{name}"),
            format!(
                "the primary key of table {} does not fit",
                catalog::table_name(table.local())?
            ),
            "In one transaction, disable the subscription, make the key hold the new columns of source and not the old, \
             change the mapping, and enable it.",
        )),
        _ => Ok(()),
    }
}

/// Returns the columns that are no longer filled, as SQL.
fn rename_columns(
    old: &Rules,
    after: &Subscription,
    table: &Table,
    remote: &PublishedTable,
) -> Result<Vec<String>> {
    let may_alter = after.options.create_tables || after.options.follow_schema;
    let is_filled = |name: &String| remote.columns.iter().any(|it| it.name == *name);
    let sql = "SELECT count(*) > 1 FROM inflow.subscription_table WHERE relation = $1";
    let is_shared: bool = catalog::value(sql, &[&table.local()])?;
    let is_same_table = table.remote_oid == remote.oid;
    // What the provider has dropped stays, as it would with no change of the mapping, unless the new
    // rule hides its name.
    let renames = old.rule(table.remote_layout.rule()).rename;
    let stays = |column: &KnownColumn| {
        let mut hidden = remote.binding().into_iter().flat_map(|it| &it.hidden);
        let is_hidden = hidden.any(|it| *renames.get(&it.0).unwrap_or(&it.0) == column.name);
        !is_hidden && (!is_same_table || remote.dropped_numbers.contains(&column.number))
    };
    let mut stale = Vec::new();
    for column in table
        .remote_layout
        .live_columns()
        .filter(|it| !is_filled(&it.name))
    {
        let ours = local::table(table.local())?;
        let Some(local) = ours.column(&column.name) else {
            continue;
        };
        let successor = remote
            .columns
            .iter()
            .find(|it| it.number == column.number && ours.column(&it.name).is_none());
        let own = identifier(&column.name);
        match successor.filter(|_| may_alter && is_same_table && !is_shared) {
            Some(now) => {
                _ = run_as_user(&format!(
                    "ALTER TABLE {} RENAME {own} TO {}",
                    local.table,
                    identifier(&now.name)
                ))?
            }
            None => {
                if let Some(table) = local
                    .not_null_in
                    .as_ref()
                    .filter(|_| may_alter && !local.has_default)
                {
                    run_as_user(&format!("ALTER TABLE {table} ALTER {own} DROP NOT NULL"))?;
                }
                if !stays(column) {
                    stale.push(own);
                }
            }
        }
    }
    Ok(stale)
}

/// Does what a heal could not: empties the `stale` columns, and gives our rows their new source.
fn update_rows(
    before: &Subscription,
    after: &Subscription,
    table: &Table,
    remote: &PublishedTable,
    stale: Vec<String>,
) -> Result<()> {
    let (name, source) = (
        catalog::table_name(table.local())?,
        &before.options.mapping.source,
    );
    let mut assignments = Vec::from_iter(stale.iter().map(|column| format!("{column} = DEFAULT")));
    for (column, value) in after
        .options
        .mapping
        .source
        .iter()
        .filter(|it| source.get(it.0) != Some(it.1))
    {
        assignments.push(format!("{} = {}", identifier(column), literal(value)));
    }
    if let Some(other) =
        ExtraRows::other_feeder(&before.options, table)?.filter(|_| !assignments.is_empty())
    {
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Its rows cannot be told from this subscription's. Map this one into a new table.",
            "cannot empty a column of table {name}, or give its rows a source, because {other}"
        ));
    }
    let outputs = remote.mapped.iter().flat_map(|it| &it.outputs);
    if !assignments.is_empty()
        || outputs
            .into_iter()
            .any(|it| matches!(it.1, Origin::Computed(_)))
    {
        conflicts::forget_rows(after.id, table.local())?;
    }
    if assignments.is_empty() {
        return Ok(());
    }
    conflicts::mark_transaction_as_own(after.id)?;
    let only = if local::table(table.local())?.is_partitioned {
        ""
    } else {
        "ONLY "
    };
    let (assignments, rows) = (
        quote::list(assignments, |it| it),
        relmap::source_condition(&before.options),
    );
    let sql = format!("UPDATE {only}{name} SET {assignments} WHERE {rows}");
    let update = || {
        relmap::as_replica(after, || {
            let _role = relmap::as_writer_of(after, table.local())?;
            run_as_user(&sql).map(drop)
        })
    };
    // With no origin, it would travel back to a provider that follows us, and erase the values there.
    match after.origin()? {
        Some(origin) => origin.attribute(Lsn::ZERO, timestamp(server::now())?, update),
        None => update(),
    }
}
