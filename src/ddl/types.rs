//! The local type for each of the provider's: finding it, making it, and keeping it alike.

use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::follow::Round;
use super::plan::ours::ColumnType;
use super::plan::types::{LocalType, plan};
use super::plan::{Stop, interim_name, name_aside};
use super::run;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::catalog::{self, former_tables, run_as_user};
use crate::error::{Result, failure};
use crate::pg::transaction::transaction;
use crate::protocol::Malformed;
use crate::provider::definitions::{FIRST_USER_OID, Field, TypeDefinition};
use crate::provider::picture::Picture;
use crate::provider::publications::PublishedColumn;
use crate::quote::{self, identifier, literal};

#[derive(Clone, Copy)]
pub struct Types<'a>(&'a FxHashMap<u32, TypeDefinition>);

pub fn ensure_schema(name: &str) -> Result<()> {
    // IF NOT EXISTS would ask for the right to create it even where it exists.
    if catalog::run(
        "SELECT FROM pg_namespace WHERE nspname = $1::name",
        &[&name],
    )? == 0
    {
        run_as_user(&format!("CREATE SCHEMA {}", identifier(name)))?;
    }
    Ok(())
}

fn find_named(schema: &str, name: &str) -> Result<Option<Oid>> {
    let sql = "SELECT t.oid::int8 FROM pg_type AS t JOIN pg_namespace AS n ON n.oid = typnamespace
               WHERE (nspname, typname) = ($1::name, $2::name)";
    Ok(catalog::first::<u32>(sql, &[&schema, &name])?.map(Oid::from))
}

/// Empty if we lack the collation.
fn collate(clause: &str, collation: Option<&(String, String)>) -> Result<String> {
    let Some(name) = collation.map(|(schema, name)| quote::qualified(schema, name)) else {
        return Ok(String::new());
    };
    let exists = catalog::value("SELECT to_regcollation($1) IS NOT NULL", &[&name])?;
    Ok(if exists {
        format!("{clause} {name}")
    } else {
        String::new()
    })
}

pub fn local(definition: &TypeDefinition) -> Result<Option<LocalType>> {
    let sql = "SELECT CASE WHEN c.relkind <> 'c' THEN 't' ELSE t.typtype END AS kind, t.typnotnull AS not_null,
            ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) AS labels,
            ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
                ORDER BY attnum) AS fields,
            ARRAY(SELECT conname FROM pg_constraint WHERE contypid = t.oid) AS checks
        FROM pg_type AS t JOIN pg_namespace AS n ON n.oid = t.typnamespace LEFT JOIN pg_class AS c ON c.oid = t.typrelid
        WHERE (nspname, typname) = ($1::name, $2::name)";
    catalog::first(sql, &[&definition.schema, &definition.name])
}

impl<'a> Types<'a> {
    pub fn of(picture: &'a Picture) -> Self {
        Types(&picture.types)
    }

    fn definition(self, remote: u32) -> Result<&'a TypeDefinition> {
        Ok(self
            .0
            .get(&remote)
            .ok_or(Malformed::Invalid("a type is unknown"))?)
    }

    fn find(self, remote: u32) -> Result<Option<Oid>> {
        let definition = self.definition(remote)?;
        let named = definition
            .element
            .map_or(Ok(definition), |it| self.definition(it))?;
        let found = find_named(&named.schema, &named.name)?;
        let Some(element) = found.filter(|_| definition.element.is_some()) else {
            return Ok(found);
        };
        let sql = "SELECT typarray::int8 FROM pg_type WHERE oid = $1";
        Ok(Some(catalog::value::<u32>(sql, &[&element])?.into()))
    }

    /// As SQL writes it, whether or not it exists here.
    pub fn spell(self, remote: u32, typmod: i32) -> Result<String> {
        if let Some(local) = self.find(remote)? {
            return catalog::value(
                "SELECT format_type($1, $2::int)",
                &[&local, &i64::from(typmod)],
            );
        }
        let element = self.definition(remote)?.element;
        let named = self.definition(element.unwrap_or(remote))?;
        Ok(quote::qualified(&named.schema, &named.name) + element.map_or("", |_| "[]"))
    }

    pub fn describe(self, column: &PublishedColumn) -> Result<ColumnType> {
        Ok(ColumnType {
            oid: self.find(column.type_oid)?.map_or(0, u32::from),
            name: self.spell(column.type_oid, column.typmod)?,
            collate: collate(" COLLATE", column.collation.as_ref())?,
        })
    }

    /// Like `describe`, but it first creates the types that are missing.
    pub fn provide(self, column: &PublishedColumn) -> Result<ColumnType> {
        self.ensure(column.type_oid, 0)?;
        self.describe(column)
    }

    fn ensure(self, remote: u32, depth: usize) -> Result<()> {
        if depth > self.0.len() {
            return Err(Malformed::Invalid("a type is made of itself").into());
        }
        if self.find(remote)?.is_some() {
            return Ok(());
        }
        let definition = self.definition(remote)?;
        definition
            .parts()
            .try_for_each(|part| self.ensure(part, depth + 1))?;
        // An array comes with its element, and a multirange with its range.
        if self.find(remote)?.is_some() {
            return Ok(());
        }
        let Some(statement) = self.statement(definition)? else {
            return Err(failure!(
                ERRCODE_UNDEFINED_OBJECT,
                "Run CREATE EXTENSION or CREATE TYPE for it here, as on the provider.",
                "type {} does not exist here",
                quote::qualified(&definition.schema, &definition.name)
            ));
        };
        ensure_schema(&definition.schema)?;
        if let Some((schema, _)) = &definition.multirange {
            ensure_schema(schema)?;
        }
        run_as_user(&statement).map(drop)
    }

    /// `None` for a type that takes code.
    pub fn statement(self, definition: &TypeDefinition) -> Result<Option<String>> {
        let name = quote::qualified(&definition.schema, &definition.name);
        let base = || self.spell(definition.base, definition.base_typmod);
        let field = |it: &Field| {
            Ok(format!(
                "{} {}",
                identifier(&it.name),
                self.spell(it.type_oid, it.typmod)?
            ))
        };
        Ok(Some(match (definition.kind, &definition.multirange) {
            _ if definition.oid < FIRST_USER_OID || definition.has_code => return Ok(None),
            ('e', _) => {
                let labels = quote::list(&definition.labels, |label| literal(&label.name));
                format!("CREATE TYPE {name} AS ENUM ({labels})")
            }
            ('c', _) => {
                let fields = definition
                    .fields
                    .iter()
                    .map(field)
                    .collect::<Result<Vec<_>>>()?;
                format!("CREATE TYPE {name} AS ({})", fields.join(", "))
            }
            ('d', _) => {
                let not_null = if definition.not_null { " NOT NULL" } else { "" };
                format!("CREATE DOMAIN {name} AS {}{not_null}", base()?)
            }
            ('r', multirange) => format!(
                "CREATE TYPE {name} AS RANGE (subtype = {}{}{})",
                base()?,
                String::from_iter(multirange.iter().map(|(schema, name)| {
                    format!(
                        ", multirange_type_name = {}",
                        quote::qualified(schema, name)
                    )
                })),
                collate(", collation =", definition.collation.as_ref())?
            ),
            _ => return Ok(None),
        }))
    }
}

/// Brings the types of the subscribed tables up to the provider's. It has a transaction of its own,
/// since a new label can be used only after the commit.
pub(super) fn follow(round: &mut Round) -> Result<()> {
    let (subscription, picture) = (round.subscription, round.picture);
    let present = |old: &TypeDefinition| picture.types.get(&old.oid).unwrap_or(old).clone();
    let is_outdated = |table: &Table| {
        let stored = table
            .remote_layout
            .shape
            .as_ref()
            .map_or(&[][..], |it| &it.types);
        let now = round
            .published(table.remote_oid)
            .filter(|_| !table.is_former());
        stored.iter().any(|old| present(old) != *old)
            || now.is_some_and(|it| it.shape.types != stored)
    };
    // A table that comes back must not have the same labels traded again.
    let mut outdated = transaction(|| former_tables::load(subscription.id))?;
    outdated.extend(round.tables.iter().cloned());
    outdated.retain(is_outdated);
    let mut old: FxHashMap<u32, TypeDefinition> = FxHashMap::default();
    for table in &outdated {
        let shape = table.remote_layout.shape.iter();
        let comparable = shape.filter(|it| {
            picture
                .tables
                .iter()
                .take(1)
                .all(|now| now.shape.major == it.major)
        });
        old.extend(
            comparable
                .flat_map(|it| &it.types)
                .map(|it| (it.oid, it.clone())),
        );
    }
    let mut new: Vec<&TypeDefinition> = picture.types.values().collect();
    new.retain(|it| it.oid >= FIRST_USER_OID && it.element.is_none());
    new.sort_by_key(|it| it.oid);
    if new.is_empty() {
        return Ok(());
    }
    round.attempt(&outdated, |round| {
        rename(subscription, &old, &new)?;
        let types = Types::of(picture);
        let field_type = |field: &Field| {
            types.ensure(field.type_oid, 0)?;
            types.spell(field.type_oid, field.typmod)
        };
        let mut misleading = FxHashSet::default();
        for &definition in &new {
            if let Some(ours) = local(definition)? {
                let plan = plan(old.get(&definition.oid), definition, &ours, &field_type)?;
                if let Some(stop) = plan.stop {
                    return Err(run::stop(stop, &[]));
                }
                misleading.extend(plan.heals.then_some(definition.oid));
                run::steps(subscription, None, plan.steps)?;
                if plan.heals && ours.kind == 'c' {
                    reindex(subscription, definition)?;
                }
            }
        }
        for table in &outdated {
            let mut table = round.lock(table)?;
            let Some(shape) = &mut table.remote_layout.shape else {
                continue;
            };
            shape.types = shape.types.iter().map(present).collect();
            let changed = shape.types.iter().find(|it| misleading.contains(&it.oid));
            let reason =
                changed.map(|it| format!("values of type \"{}\" have a new meaning", it.name));
            if table.is_former() {
                former_tables::remember(subscription.id, &table)?;
            } else {
                table.remote_layout.changed_at = round.position_after()?;
                round.save(&table, reason)?;
            }
        }
        Ok(())
    })
}

/// A composite value sorts differently once a field is gone, and the server rebuilds no index.
fn reindex(subscription: &Subscription, definition: &TypeDefinition) -> Result<()> {
    let sql = "
        WITH RECURSIVE holder (oid) AS (
            SELECT t.oid FROM pg_type AS t JOIN pg_namespace AS n ON n.oid = typnamespace
            WHERE (nspname, typname) = ($1::name, $2::name)
            UNION
            SELECT coalesce(c.reltype, d.objid) FROM holder
            JOIN pg_depend AS d ON (d.refclassid, d.refobjid) = ('pg_type'::regclass, holder.oid)
            LEFT JOIN pg_class AS c ON (c.tableoid, c.oid) = (d.classid, d.objid)
            WHERE d.classid IN ('pg_type'::regclass, 'pg_class'::regclass)
        )
        SELECT format('REINDEX INDEX %s', x.oid::regclass)
        FROM pg_index AS i JOIN pg_class AS x ON x.oid = indexrelid
        WHERE x.relkind = 'i' AND x.relpersistence <> 't' AND EXISTS (
            SELECT FROM pg_attribute WHERE atttypid IN (TABLE holder)
                AND (attrelid = x.oid OR (attrelid = indrelid AND attnum = ANY (indkey))))";
    let statements: Vec<String> = catalog::query(sql, &[&definition.schema, &definition.name])?;
    statements
        .into_iter()
        .try_for_each(|sql| run::statement(subscription, sql))
}

/// Types may have traded names, so each first moves out of the way.
fn rename(
    subscription: &Subscription,
    old: &FxHashMap<u32, TypeDefinition>,
    new: &[&TypeDefinition],
) -> Result<()> {
    let rename = |schema: &str, from: &str, to: &str| {
        format!(
            "ALTER TYPE {} RENAME TO {}",
            quote::qualified(schema, from),
            identifier(to)
        )
    };
    let mut moved = Vec::new();
    for &now in new.iter().filter(|it| it.table.is_none()) {
        if let Some(before) = old.get(&now.oid)
            && (&before.schema, &before.name) != (&now.schema, &now.name)
            && find_named(&before.schema, &before.name)?.is_some()
        {
            let interim = interim_name(now.oid);
            run::statement(subscription, rename(&before.schema, &before.name, &interim))?;
            moved.push((&before.schema, interim, now));
        }
    }
    for (schema, interim, now) in moved {
        if let Some(holder) = find_named(&now.schema, &now.name)? {
            let is_taken = |name: &str| !matches!(find_named(&now.schema, name), Ok(None));
            let aside = rename(&now.schema, &now.name, &name_aside(&now.name, is_taken));
            let sql = "SELECT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid, deptype) = ('pg_type'::regclass, $1, 'n'))";
            if catalog::value(sql, &[&holder])? {
                let problem = format!("another type has the name \"{}\" here", now.name);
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
        if *schema != now.schema {
            ensure_schema(&now.schema)?;
            let (name, to) = (quote::qualified(schema, &interim), identifier(&now.schema));
            run::statement(subscription, format!("ALTER TYPE {name} SET SCHEMA {to}"))?;
        }
        run::statement(subscription, rename(&now.schema, &interim, &now.name))?;
    }
    Ok(())
}
