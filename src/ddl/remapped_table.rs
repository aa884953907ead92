//! Bringing a local table's columns and values in line with a new mapping, before its heal.

use super::local;
use crate::catalog::layout::KnownColumn;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::catalog::{self, conflicts, run_as_user};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::provider::mapped::Origin;
use crate::provider::publications::{PublishedColumn, PublishedTable};
use crate::quote::{self, identifier, literal};
use crate::receive::timestamp;
use crate::relmap::{self, ExtraRows};
use crate::rules::Rules;

/// Returns the columns that are no longer filled, as SQL.
pub(super) fn rename_columns(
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
    let rule = old.rule(table.remote_layout.rule());
    let name_there = |column: &KnownColumn| {
        let renamed = rule.rename.iter().find(|it| *it.1 == column.name);
        renamed.map_or(&column.name, |it| it.0).clone()
    };
    // A table that was made again has other numbers.
    let is_successor = |column: &KnownColumn, now: &PublishedColumn| match is_same_table {
        true => now.number == column.number,
        false => remote.stored_as(&name_there(column)) == Some(&now.name),
    };
    // What the provider has dropped stays, as it would with no change of the mapping, unless the new
    // rule hides its name.
    let stays = |column: &KnownColumn| {
        let mut hidden = remote.binding().into_iter().flat_map(|it| &it.hidden);
        let is_dropped = match is_same_table {
            true => remote.dropped_numbers.contains(&column.number),
            false => !rule.set.contains_key(&column.name),
        };
        is_dropped && !hidden.any(|it| it.0 == name_there(column))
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
            .find(|it| is_successor(column, it) && ours.column(&it.name).is_none());
        let own = identifier(&column.name);
        match successor.filter(|_| may_alter && !is_shared) {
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
pub(super) fn update_rows(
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
