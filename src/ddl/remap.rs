//! Changing a subscription's mapping. Its workers must be stopped.

use std::collections::BTreeMap;

use super::own_rows::has_rows;
use super::plan::remapped;
use super::remapped_table::{rename_columns, update_rows};
use super::{columns, create, gaps, local, owed};
use crate::catalog::layout::Gap;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::catalog::{self, former_tables};
use crate::error::{Result, failure};
use crate::mapping;
use crate::pg::transaction::subtransaction;
use crate::pg::user::LocalSettings;
use crate::problems::Problems;
use crate::provider::Provider;
use crate::provider::mapped::Binding;
use crate::provider::publications::PublishedTable;
use crate::quote::identifier;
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
        let is_namesake = |it: &&Table| name_there(it) == (raw.schema.clone(), raw.name.clone());
        let is_remade_as_it = |it: &&Table| is_namesake(it) && !published.contains(&it.remote_oid);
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
                    Some(it.local()) == existing && (it.remote_oid == remote.oid || is_namesake(it))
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
        outdated.map_or(Ok(()), |it| it.delete(after.id))?;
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
            let had_gap = earlier.remote_layout.gap == Some(Gap::Closed);
            if had_gap || earlier.is_former() || earlier.remote_oid != remote.oid {
                gaps::note_unsent(after, &mut table, Some(remote))?;
            }
        } else if has_rows(after, table.local())? {
            table.remote_layout.has_own_rows = after.options.follow_schema;
            // They may be stale ones from an earlier mapping.
            if ExtraRows::other_feeder(&after.options, &table)?.is_none() {
                table.remote_layout.gap = Some(Gap::Kept);
            }
        }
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
