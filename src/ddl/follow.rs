//! `follow_schema`: bringing local tables up to the provider's present ones.
//!
//! The provider's catalog is ahead of the stream. That does no harm: a change from before a column
//! was added gets that column's value for older rows as its default, and [`align`] finds a column
//! under its former name.

use pgrx::PgLogLevel;

use super::create;
use super::local::{Local, cannot_follow, run, run_as_user_or_explain};
use super::types::{self, Types};
use crate::catalog;
use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::tables::{self, KnownColumn, Table, TableState};

use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::pg::modify::find_by_name;
use crate::pg::report;
use crate::pg::transaction::{subtransaction, transaction};
use crate::provider::Provider;
use crate::provider::publications::PublishedTable;
use crate::quote::{self, identifier};
use crate::relmap::{self, align};

/// Returns a position before which every change to the provider's schema has been seen.
pub fn catch_up(subscription: &Subscription) -> Result<Lsn> {
    let mut provider = subscription.connect(Purpose::Schema)?;
    let position = provider.status()?.position;
    let published = provider.published_tables(&subscription.publications)?;
    let types = Types::fetch(
        &mut provider,
        published
            .iter()
            .flat_map(|table| &table.columns)
            .map(|column| column.type_oid),
    )?;
    let (pairs, _no_longer_published) = transaction(|| {
        types.add_enum_labels()?;
        relmap::pair(tables::load(subscription.id)?, &published)
    })?;
    // A transaction for each table holds few locks, and keeps what has been done if a later table
    // cannot be followed.
    // New tables come last, since one may take a name that another gives up.
    let mut pairs: Vec<_> = pairs.into_iter().zip(&published).collect();
    pairs.sort_by_key(|(known, _)| known.is_none());
    for (known, remote) in pairs {
        let unchanged = known.as_ref().is_some_and(|table| {
            let live = table
                .remote_layout
                .columns
                .iter()
                .filter(|column| !column.vanished);
            let now = align::first_sight(remote);
            (table.remote_oid, table.label()) == (remote.oid, remote.label())
                && (
                    table.remote_layout.last_number,
                    &table.remote_layout.storage,
                ) == (now.last_number, &now.storage)
                && live
                    .map(|column| KnownColumn {
                        former_names: Vec::new(),
                        ..column.clone()
                    })
                    .eq(now.columns)
        });
        if unchanged {
            continue;
        }
        transaction(|| {
            Subscription::lock(subscription.id)?;
            match known {
                Some(table) => follow_table(subscription, &mut provider, &types, table, remote),
                None if tables::load_one(subscription.id, remote.oid)?.is_some() => Ok(()),
                None => {
                    create::table(&mut provider, remote)?;
                    add_missing_columns(&mut provider, remote)?;
                    relmap::validate_table(subscription, remote, TableState::Pending)?
                        .insert(subscription.id)
                }
            }
        })?;
    }
    Ok(position)
}

/// For a table that is new to the subscription, and exists here already.
pub fn add_missing_columns(provider: &mut Provider, remote: &PublishedTable) -> Result<()> {
    let Ok(local) = find_by_name(&remote.schema, &remote.name).and_then(Local::of) else {
        return Ok(());
    };
    for column in &remote.columns {
        if local.column(&column.name)?.is_none() {
            local.add_column(&Types::fetch(provider, [column.type_oid])?, column)?;
        }
    }
    Ok(())
}

fn follow_table(
    subscription: &Subscription,
    provider: &mut Provider,
    types: &Types,
    table: Table,
    remote: &PublishedTable,
) -> Result<()> {
    let local = Local::of(table.local())?;
    if table.remote_oid != remote.oid {
        add_missing_columns(provider, remote)?;
        return Table {
            remote_layout: align::first_sight(remote),
            ..table.paired_with(remote.into())
        }
        .save_remote();
    }
    follow_name(&table, remote)?;
    let mut known = table.remote_layout.clone();
    let now = |number| remote.columns.iter().find(|column| column.number == number);
    for column in known
        .columns
        .iter_mut()
        .filter(|column| !column.vanished && now(column.number).is_none())
    {
        local.allow_nulls(&column.name)?;
        column.vanished = true;
    }
    follow_renames(&local, &mut known.columns, remote)?;

    let mut needs_copy = false;
    for column in &remote.columns {
        let place = known
            .columns
            .iter()
            .position(|known| known.number == column.number);
        let before = place.map(|place| known.columns.remove(place));
        match &before {
            Some(before) if !before.vanished => {
                if (before.type_oid, before.typmod) != (column.type_oid, column.typmod) {
                    local.follow_type(types, column)?;
                }
                if before.not_null && !column.not_null {
                    local.allow_nulls(&column.name)?;
                }
            }
            _ => {
                if local.column(&column.name)?.is_none() {
                    local.add_column(types, column)?;
                } else if let Some(old) = known.columns.iter().find(|old| old.name == column.name) {
                    return Err(name_is_taken(&local, old));
                }
                // The catalog has the older rows' value only for a new column, and only until the
                // table is rewritten.
                let rewritten =
                    column.value_in_older_rows.is_none() && known.storage != remote.storage;
                if column.number <= known.last_number || rewritten {
                    let sql = format!(
                        "SELECT EXISTS (SELECT FROM {} AND {} IS DISTINCT FROM NULL)",
                        remote.source(),
                        identifier(&column.name)
                    );
                    needs_copy |= provider.value::<bool>(&sql)?;
                }
                // The old column of this name has been renamed by hand, and takes nothing more.
                give_up_name(known.columns.iter_mut(), &column.name);
            }
        }
        let former_names = before.map(|before| before.former_names).unwrap_or_default();
        known.columns.push(KnownColumn {
            former_names,
            ..align::known_column(column)
        });
    }
    let fleeting = remote
        .dropped_numbers
        .iter()
        .filter(|&&number| number > known.last_number);
    known.columns.extend(fleeting.map(|&number| KnownColumn {
        number,
        vanished: true,
        ..KnownColumn::default()
    }));
    known.columns.sort_by_key(|column| column.number);
    (known.last_number, known.storage) = (remote.last_number, remote.storage.clone());

    if remote.partitioned {
        // The user may partition differently on purpose, so a partition that does not fit is no
        // error.
        if let Err(error) = subtransaction(|| create::table(provider, remote)) {
            report::ereport(PgLogLevel::WARNING, error);
        }
    }
    let table = Table {
        remote_layout: known,
        ..table.paired_with(remote.into())
    };
    table.save_remote()?;
    // A copy that is under way has the old columns.
    let is_outdated = needs_copy && table.state != TableState::Pending;
    if is_outdated
        && tables::load_one(subscription.id, remote.oid)?
            .is_some_and(|present| present.id == table.id)
    {
        table.copy_again(subscription.id, None)?;
    }
    Ok(())
}

fn give_up_name<'a>(columns: impl Iterator<Item = &'a mut KnownColumn>, name: &str) {
    columns
        .filter(|old| old.name == name)
        .for_each(|old| old.former_names.push(std::mem::take(&mut old.name)));
}

fn name_is_taken(local: &Local, old: &KnownColumn) -> Error {
    let (name, aside) = (
        identifier(&old.name),
        identifier(&format!("{}_old", old.name)),
    );
    cannot_follow(
        &format!(
            "column {name} of {} was dropped there, and its name now belongs to another",
            local.root
        ),
        &format!("ALTER TABLE {} RENAME COLUMN {name} TO {aside}", local.root),
    )
}

/// A table that the user has renamed here already is left alone.
fn follow_name(table: &Table, remote: &PublishedTable) -> Result<()> {
    if table.label() == remote.label()
        || find_by_name(&table.remote_schema, &table.remote_name).ok() != Some(table.local())
    {
        return Ok(());
    }
    if table.remote_name != remote.name {
        run(&format!(
            "ALTER TABLE {} RENAME TO {}",
            catalog::table_name(table.local())?,
            identifier(&remote.name)
        ))?;
    }
    if table.remote_schema != remote.schema {
        types::ensure_schema(&remote.schema)?;
        run(&format!(
            "ALTER TABLE {} SET SCHEMA {}",
            quote::qualified(&table.remote_schema, &remote.name),
            identifier(&remote.schema)
        ))?;
    }
    Ok(())
}

/// Columns may have swapped names, so each first moves out of the way.
fn follow_renames(local: &Local, known: &mut [KnownColumn], remote: &PublishedTable) -> Result<()> {
    let mut moved = Vec::new();
    for column in known.iter_mut().filter(|column| !column.vanished) {
        let Some(now) = remote
            .columns
            .iter()
            .find(|now| now.number == column.number && now.name != column.name)
        else {
            continue;
        };
        if local.column(&column.name)?.is_some() {
            let interim = format!("inflow_renaming_{}", column.number);
            run_as_user_or_explain(&format!(
                "ALTER TABLE {} RENAME COLUMN {} TO {interim}",
                local.root,
                identifier(&column.name)
            ))?;
            moved.push((interim, &now.name));
        }
        column
            .former_names
            .push(std::mem::replace(&mut column.name, now.name.clone()));
    }
    for (interim, name) in moved {
        if let Some(old) = known.iter().find(|old| old.vanished && old.name == *name)
            && local.column(name)?.is_some()
        {
            return Err(name_is_taken(local, old));
        }
        give_up_name(known.iter_mut().filter(|old| old.vanished), name);
        local.alter(&format!("RENAME COLUMN {interim} TO {}", identifier(name)))?;
    }
    Ok(())
}
