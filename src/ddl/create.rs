//! Creating the tables that are missing. Defaults, checks and other expressions are never carried
//! over.

use pgrx::pg_sys::Oid;
use serde::Deserialize;

use super::plan::{Stop, indexes};
use super::types::{self, Types};
use super::{bound, local, repartitioned, run};
use crate::catalog::{self, run_as_user};
use crate::error::Result;
use crate::pg::backend::new_objects::{self, Standbys};
use crate::pg::transaction::subtransaction;
use crate::protocol::Malformed;
use crate::provider::picture::Picture;
use crate::provider::publications::{PublishedColumn, PublishedTable};
use crate::provider::shape::{Index, Link, Member};
use crate::quote::{self, identifier};

/// A local table that stands for one of the provider's partitioned tables.
#[derive(Clone)]
pub(super) struct Parent {
    pub oid: Oid,
    pub name: String,
    /// It could not be partitioned as the provider's is, so its children inherit from it.
    pub by_inheritance: bool,
}

/// What a table that exists is to partitioning.
#[derive(Deserialize)]
pub(super) struct Place {
    pub partition_by: Option<String>,
    pub has_children: bool,
    /// A subscription has followed it, or its children.
    pub is_former: bool,
    pub parent: Option<u32>,
}

/// Makes a table that has no parent here the child of one. It is told whether the table is new.
pub(super) type Attach<'a> = &'a mut dyn FnMut(&Parent, Oid, &Link, bool) -> Result<()>;

pub(super) fn place_of(table: Oid) -> Result<Place> {
    let sql = "SELECT pg_get_partkeydef($1) AS partition_by, EXISTS (SELECT FROM pg_inherits WHERE inhparent = $1) AS has_children,
                   EXISTS (SELECT FROM inflow.former_table WHERE relation = $1) AS is_former,
                   (SELECT min(inhparent::int8) FROM pg_inherits WHERE inhrelid = $1) AS parent";
    catalog::value(sql, &[&table])
}

/// `None` unless it is partitioned by plain columns that are published, and would place rows here
/// as it does there.
fn partition_by(member: &Member, published: &PublishedTable) -> Option<String> {
    let partitioning = member
        .partitioning
        .as_ref()
        .filter(|it| !it.places_rows_differently)?;
    let methods = [('h', "HASH"), ('l', "LIST"), ('r', "RANGE")];
    let (_, method) = methods.iter().find(|it| it.0 == partitioning.strategy)?;
    let key = &partitioning.key;
    let is_published = key.iter().all(|it| has_column(published, &it.name));
    let key = quote::list(key, indexes::key_column);
    is_published.then(|| format!(" PARTITION BY {method} ({key})"))
}

fn has_column(published: &PublishedTable, name: &str) -> bool {
    published.columns.iter().any(|column| column.name == name)
}

/// Creates a published table if it is missing, with the partitioned tables above it and the
/// partitions below it. A table that exists gets new partitions only if it is partitioned as the
/// provider's is.
pub(super) fn table(picture: &Picture, published: &PublishedTable) -> Result<()> {
    if !published.partitioned && local::find(&published.schema, &published.name)?.is_some() {
        return Ok(());
    }
    family(picture, published, &mut attach_if_new)
}

fn attach_if_new(parent: &Parent, table: Oid, link: &Link, is_new: bool) -> Result<()> {
    if is_new {
        run_as_user(&attach(parent, &catalog::table_name(table)?, link)?)?;
    }
    Ok(())
}

pub(super) fn attach(parent: &Parent, name: &str, link: &Link) -> Result<String> {
    if parent.by_inheritance {
        return Ok(format!("ALTER TABLE {name} INHERIT {}", parent.name));
    }
    let not_constant = Malformed::Invalid("a partition's bound holds more than constants");
    let bound = bound::rebuild(&link.bound).ok_or(not_constant)?;
    Ok(format!(
        "ALTER TABLE {} ATTACH PARTITION {name} {bound}",
        parent.name
    ))
}

/// Like [`table`], but the caller attaches each member that is not under its parent.
pub(super) fn family(picture: &Picture, published: &PublishedTable, attach: Attach) -> Result<()> {
    make_row_types(picture, published, picture.tables.len())?;
    make_members(picture, published, attach)
}

/// A column may have another table's row type, which must not be made as a type of its own.
fn make_row_types(picture: &Picture, published: &PublishedTable, depth_left: usize) -> Result<()> {
    for oid in published.shape.types.iter().filter_map(|it| it.table) {
        if let Some(other) = picture.tables.iter().find(|it| it.oid == oid) {
            let circular = Malformed::Invalid("a type is made of itself");
            make_row_types(picture, other, depth_left.checked_sub(1).ok_or(circular)?)?;
            make_members(picture, other, &mut attach_if_new)?;
        }
    }
    Ok(())
}

fn make_members(picture: &Picture, published: &PublishedTable, attach: Attach) -> Result<()> {
    let family = &published.shape.family;
    let own_place = family
        .iter()
        .position(|it| it.oid == published.oid)
        .unwrap_or(0);
    let standbys = standbys()?;
    let mut parents: Vec<(u32, Parent)> = Vec::new();
    for (place, member) in family.iter().enumerate() {
        let link = member.link.as_ref();
        let parent = parents
            .iter()
            .find(|it| link.is_some_and(|link| link.parent == it.0));
        let parent = parent.map(|it| it.1.clone()).zip(link);
        let is_heir = parent.as_ref().is_some_and(|it| it.0.by_inheritance);
        let partition_by = partition_by(member, published).filter(|_| !is_heir);
        // Partitions that are published by themselves must still show through their parent.
        let by_inheritance =
            place < own_place && partition_by.is_none() && parent.is_some() == is_heir;
        let name = quote::qualified(&member.schema, &member.name);
        let as_parent = |oid, by_inheritance| {
            (
                member.oid,
                Parent {
                    oid,
                    name: name.clone(),
                    by_inheritance,
                },
            )
        };

        if let Some(oid) = local::find(&member.schema, &member.name)? {
            let found = place_of(oid)?;
            match parent {
                Some((parent, link)) if found.parent.is_none() => {
                    attach(&parent, oid, link, false)?
                }
                Some((parent, _))
                    if place > own_place && local::root(oid)? != local::root(parent.oid)? =>
                {
                    let problem = format!(
                        "partition \"{}\" of {} belongs to another table here",
                        member.name, parent.name
                    );
                    let fix = repartitioned::renaming_aside(oid)?;
                    return Err(run::stop(Stop { problem, fix }, &[]));
                }
                _ => {}
            }
            let theirs = member.partitioning.as_ref().map(|it| &it.text);
            match &found.partition_by {
                Some(ours) if Some(ours) == theirs => parents.push(as_parent(oid, false)),
                None if by_inheritance && (found.has_children || found.is_former) => {
                    parents.push(as_parent(oid, true))
                }
                _ => {}
            }
            continue;
        }
        // One above is of use only if it can have children, and one below only if it has a parent.
        let takes_children = partition_by.is_some() || by_inheritance;
        if (place < own_place && !takes_children) || (place > own_place && parent.is_none()) {
            continue;
        }
        let oid = new_objects::unlocking(standbys, || {
            let body = match &parent {
                // A partition must have its parent's columns, which by now may be more than the
                // provider's.
                Some((parent, _)) => format!(
                    "LIKE {} INCLUDING DEFAULTS INCLUDING CONSTRAINTS INCLUDING GENERATED",
                    parent.name
                ),
                None => column_definitions(picture, published)?,
            };
            types::ensure_schema(&member.schema)?;
            run_as_user(&format!(
                "CREATE TABLE {name} ({body}){}",
                partition_by.unwrap_or_default()
            ))?;
            let oid = local::find(&member.schema, &member.name)?;
            let oid = oid.ok_or(Malformed::Invalid("a table's name is too long"))?;
            if let Some((parent, link)) = &parent {
                give_to_owner_of(parent, &name)?;
                attach(parent, oid, link, true)?;
            }
            add_identity(oid, member, published)?;
            Ok(oid)
        })?;
        parents.extend(takes_children.then(|| as_parent(oid, by_inheritance)));
    }
    Ok(())
}

/// The parent's owner can alter it only while it owns every partition. Where we may not give the
/// table away, we keep it.
fn give_to_owner_of(parent: &Parent, name: &str) -> Result<()> {
    let sql = "SELECT p.relowner::regrole::text FROM pg_class AS p, pg_class AS c
               WHERE p.oid = $1 AND c.oid = $2::regclass AND p.relowner <> c.relowner";
    let Some(owner) = catalog::first::<String>(sql, &[&parent.oid, &name])? else {
        return Ok(());
    };
    match subtransaction(|| run_as_user(&format!("ALTER TABLE {name} OWNER TO {owner}"))) {
        Err(error) if run::is_transient(&error) => Err(error),
        _ => Ok(()),
    }
}

/// Creates the types that are missing.
fn column_definitions(picture: &Picture, published: &PublishedTable) -> Result<String> {
    let define = |column: &PublishedColumn| {
        let (name, ours) = (
            identifier(&column.name),
            Types::of(picture).provide(column)?,
        );
        let not_null = if column.not_null { " NOT NULL" } else { "" };
        Ok(format!("{name} {}{}{not_null}", ours.name, ours.collate))
    };
    let columns = published.columns.iter().map(define);
    Ok(columns.collect::<Result<Vec<_>>>()?.join(", "))
}

fn add_identity(table: Oid, member: &Member, published: &PublishedTable) -> Result<()> {
    let identity = member.identity_index().filter(|it| !it.is_primary);
    for index in member.primary_key().into_iter().chain(identity) {
        if index.key.iter().all(|it| has_column(published, &it.name)) {
            // The parent's key has come with the attachment, or the parent is to have none yet.
            let own = Index {
                is_inherited: false,
                ..index.clone()
            };
            if let Some(step) = indexes::make(&local::table(table)?, &own) {
                run::attempt(&step)?;
            }
        }
    }
    if member.identity != 'd'
        && let Some(step) = indexes::set_identity(&local::table(table)?, member)
    {
        run_as_user(&step.sql)?;
    }
    Ok(())
}

/// WAL that is archived or kept counts, since a standby that reads it need not be connected now.
fn standbys() -> Result<Standbys> {
    let sql = "SELECT current_setting('archive_mode') <> 'off' OR current_setting('wal_keep_size') <> '0'
        OR EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')
        OR EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid) WHERE datid IS NULL)";
    Ok(if catalog::value(sql, &[])? {
        Standbys::Possible
    } else {
        Standbys::None
    })
}
