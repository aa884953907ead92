//! The provider's catalog in our terms.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use pgrx::PgLogLevel;
use pgrx::pg_sys::{Oid, TEXTOID};
use rustc_hash::FxHashMap;

use super::binding::{bind, has_column, no_column, renamed_table};
use super::projection::project;
use super::{Bindings, bindings, expressions};
use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::error::{Result, failure};
use crate::pg::{report, transaction};
use crate::provider::Provider;
use crate::provider::definitions::{FIRST_USER_OID, TypeDefinition};
use crate::provider::mapped::{Mapped, Origin};
use crate::provider::picture::{ColumnNames, Formerly, Picture};
use crate::provider::publications::{PublishedColumn, PublishedTable};
use crate::provider::shape::{Index, KeyColumn, Member};
use crate::rules::{Name, Rules, invalid};

/// Our own columns are numbered from here, which is past the most that a table can have.
const FIRST_OWN_NUMBER: i16 = 2000;

pub fn published_tables(
    subscription: &Subscription,
    provider: &mut Provider,
) -> Result<Vec<PublishedTable>> {
    // A rule may be for a table above or below, which only a picture shows.
    match subscription.options.mapping.is_empty() {
        true => provider.published_tables(&subscription.publications),
        false => Ok(picture(subscription, provider)?.tables),
    }
}

pub fn picture(subscription: &Subscription, provider: &mut Provider) -> Result<Picture> {
    picture_with(subscription, provider, &Formerly::default())
}

pub fn picture_with(
    subscription: &Subscription,
    provider: &mut Provider,
    formerly: &Formerly,
) -> Result<Picture> {
    restate(
        subscription,
        provider.picture_with(&subscription.publications, formerly)?,
    )
}

/// What a call refuses of a mapping, beyond what [`restate`] does. A mistyped name must not leave a
/// table unmasked.
pub fn check(rules: &Rules, raw: &Picture) -> Result<()> {
    let members = || {
        raw.tables
            .iter()
            .flat_map(|table| table.shape.family.iter().map(move |it| (it, table)))
    };
    for ((schema, name), rule) in &rules.tables {
        let Some((_, table)) = members().find(|(it, _)| (&it.schema, &it.name) == (schema, name))
        else {
            let hint = "Name it as on the provider, with quotes where SQL needs them.";
            return Err(invalid(&rule.path, "no such table is published", hint));
        };
        if let Some(column) = rule.rename.keys().find(|it| !has_column(table, it)) {
            return Err(no_column(rule, "rename", column));
        }
    }
    for (schema, name) in &rules.exclude {
        if !members().any(|(it, _)| {
            it.schema == *schema && name.as_ref().is_none_or(|name| it.name == *name)
        }) {
            let warning = failure!(
                ERRCODE_WARNING,
                "Name it as on the provider, with quotes where SQL needs them.",
                "the mapping excludes \"{schema}.{}\", which matches no published table",
                name.as_deref().unwrap_or("*")
            );
            report::ereport(PgLogLevel::WARNING, warning);
        }
    }
    Ok(())
}

pub fn restate(subscription: &Subscription, mut picture: Picture) -> Result<Picture> {
    let rules = &subscription.options.mapping;
    if rules.is_empty() {
        return Ok(picture);
    }
    transaction::ensure(|| {
        let known = bindings(subscription.id)?;
        require_named_targets(rules, &known, &picture)?;
        let mut relatives = std::mem::take(&mut picture.columns_of_relatives);
        let mut row_types = FxHashMap::default();
        let mut taken = FxHashMap::<Name, String>::default();
        for raw in std::mem::take(&mut picture.tables) {
            if raw
                .shape
                .down_to(raw.oid)
                .iter()
                .any(|it| rules.excludes(&it.schema, &it.name))
            {
                continue;
            }
            let label = raw.label();
            let table = restate_table(rules, &known, raw, &mut picture, &mut relatives)?;
            let name = (table.schema.clone(), table.name.clone());
            if let Some(other) = taken.insert(name.clone(), label.clone()) {
                let problem = format!(
                    "both \"{other}\" and \"{label}\" would go to \"{}\"",
                    table.label()
                );
                return Err(invalid(
                    "$",
                    problem,
                    "To merge tables, give each a subscription and a source of its own.",
                ));
            }
            row_types.insert(table.oid, name);
            picture.tables.push(table);
        }
        let of_tables = picture.tables.iter_mut().flat_map(|it| &mut it.shape.types);
        // A base type comes from an extension, and stays where that is.
        for definition in picture
            .types
            .values_mut()
            .chain(of_tables)
            .filter(|it| it.oid >= FIRST_USER_OID && it.kind != 'b')
        {
            match definition.table.and_then(|it| row_types.get(&it)) {
                Some(name) => (definition.schema, definition.name) = name.clone(),
                None => definition.schema = rules.local_schema(&definition.schema),
            }
            if let Some((schema, _)) = &mut definition.multirange {
                *schema = rules.local_schema(schema);
            }
        }
        Ok(())
    })?;
    Ok(picture)
}

/// A table that has lost its `into` by being renamed would take the local table along to its new name.
fn require_named_targets(rules: &Rules, known: &Bindings, picture: &Picture) -> Result<()> {
    let is_published = |name: &Name| {
        picture
            .tables
            .iter()
            .any(|it| (&it.schema, &it.name) == (&name.0, &name.1))
    };
    for raw in &picture.tables {
        let before = known.get(&raw.oid).map(|it| &it.table);
        if let Some((name, rule)) = before.and_then(|it| rules.tables.get_key_value(it))
            && rule.into.is_some()
            && !is_published(name)
        {
            return Err(renamed_table(rule, &raw.label()));
        }
    }
    Ok(())
}

fn restate_table(
    rules: &Rules,
    known: &Bindings,
    mut raw: PublishedTable,
    picture: &mut Picture,
    relatives: &mut FxHashMap<u32, ColumnNames>,
) -> Result<PublishedTable> {
    let mut binding = bind(rules, known.get(&raw.oid), &raw)?;
    let rule = rules.rule(binding.rule.as_ref());
    if let Some(column) = rule.omit.iter().find(|it| raw.key.contains(it)) {
        let problem = format!("column \"{column}\" is part of the key");
        return Err(invalid(
            &format!("{}.omit", rule.path),
            problem,
            "Mask it with an immutable expression in set.",
        ));
    }
    let described = |raw: &PublishedTable| {
        Vec::from_iter(raw.columns.iter().map(|it| (it.name.clone(), it.type_oid)))
    };
    let mut analyses = FxHashMap::default();
    for name in rule.set.keys() {
        let expression = expressions::analyze(&rule, name, &described(&raw), None)?;
        let inputs: Vec<PublishedColumn> = expression
            .inputs
            .iter()
            .map(|&it| raw.columns[it].clone())
            .collect();
        let is_by_whole_row =
            raw.key.is_empty() && raw.shape.family.iter().any(|it| it.identity == 'f');
        if is_by_whole_row && !expression.is_immutable && has_column(&raw, name) {
            let problem = "rows of this table are found by all their columns".to_owned();
            let hint = "Make the expression immutable, or give the provider's table a primary key.";
            return Err(invalid(&expressions::path(&rule, name), problem, hint));
        }
        binding
            .unrepeatable
            .extend((!expression.is_immutable).then(|| name.clone()));
        analyses.insert(name, (expression, inputs));
    }
    // What is neither stored nor used is not even read.
    let is_used = |name: &String| {
        analyses
            .values()
            .flat_map(|it| &it.1)
            .any(|it| it.name == *name)
    };
    raw.columns
        .retain(|it| !rule.omit.contains(&it.name) || is_used(&it.name));
    let mut outputs = project(rules, &rule, &described(&raw))?;
    let mut table = raw.clone();
    (table.schema, table.name) = rules.local_name(&raw.schema, &raw.name);
    table.columns.clear();
    let mut fates = Fates::default();
    let aliases = known.get(&raw.oid).map_or(&[][..], |it| &it.aliases);
    let mut last_own_number = FIRST_OWN_NUMBER - 1;
    for (name, origin) in &mut outputs {
        let theirs = origin.replaces().map(|place| &raw.columns[place]);
        let alias = aliases
            .iter()
            .find(|it| (Some(it.number), &it.theirs) == (theirs.map(|it| it.number), name));
        if let (Some(alias), Origin::Column(_)) = (alias, &origin) {
            name.clone_from(&alias.ours);
            binding.aliases.push(alias.clone());
        }
        last_own_number += i16::from(theirs.is_none());
        let is_key = theirs.is_some_and(|it| raw.key.contains(&it.name));
        let own = PublishedColumn {
            number: theirs.map_or(last_own_number, |it| it.number),
            type_oid: TEXTOID.into(),
            typmod: -1,
            ..PublishedColumn::default()
        };
        let mut column = match origin {
            Origin::Column(place) => raw.columns[*place].clone(),
            Origin::Constant(_) => PublishedColumn {
                not_null: true,
                ..own
            },
            Origin::Computed(_) => {
                let (expression, inputs) = &analyses[&*name];
                if is_key
                    && !(expression.is_immutable
                        && !inputs.is_empty()
                        && inputs.iter().all(|it| raw.key.contains(&it.name)))
                {
                    let problem = format!("column \"{name}\" is part of the key");
                    let hint =
                        "Its expression must be immutable, and be made of the key's columns alone.";
                    return Err(invalid(&expressions::path(&rule, name), problem, hint));
                }
                let versions = &mut table.shape.column_versions;
                let of_inputs = versions
                    .iter()
                    .filter(|it| inputs.iter().any(|input| input.number == it.0));
                let version = of_inputs.fold(0, |sum: u32, it| sum.wrapping_add(it.1));
                versions.retain(|it| it.0 != own.number);
                versions.push((own.number, version));
                match (expression.data_type.map(u32::from), theirs) {
                    (None, Some(theirs)) => PublishedColumn {
                        type_oid: theirs.type_oid,
                        typmod: theirs.typmod,
                        ..own
                    },
                    (Some(oid), _) if oid < FIRST_USER_OID => PublishedColumn {
                        type_oid: oid,
                        not_null: is_key,
                        ..own
                    },
                    _ => PublishedColumn {
                        not_null: is_key,
                        ..own
                    },
                }
            }
        };
        column.name.clone_from(name);
        define_type(picture, column.type_oid)?;
        match (theirs, &origin) {
            (Some(theirs), _) => {
                _ = fates.kept.insert(
                    theirs.name.clone(),
                    (name.clone(), is_key || matches!(origin, Origin::Column(_))),
                )
            }
            (None, Origin::Constant(_)) => fates.source.push(KeyColumn {
                number: column.number,
                name: name.clone(),
                ..KeyColumn::default()
            }),
            (None, _) => {}
        }
        table.columns.push(column);
    }
    if !raw.key.is_empty() {
        let own = raw
            .key
            .iter()
            .map(|it| fates.kept.get(it).map_or(it, |it| &it.0));
        table.key = fates
            .source
            .iter()
            .map(|it| &it.name)
            .chain(own)
            .cloned()
            .collect();
    }
    for member in &mut table.shape.family {
        (member.schema, member.name) = rules.local_name(&member.schema, &member.name);
        fates.restate(member, &outputs);
    }
    let root = table.shape.root.iter_mut().flat_map(|it| &mut it.1);
    root.for_each(|it| fates.rename(&mut it.1));
    // Each is restated once, though it is a relative of many.
    for member in &table.shape.family {
        if let Some(mut names) = relatives.remove(&member.oid) {
            names.values_mut().for_each(|it| fates.rename(it));
            picture.columns_of_relatives.insert(member.oid, names);
        }
    }
    table.mapped = Some(Rc::new(Mapped {
        raw,
        outputs,
        binding,
    }));
    Ok(table)
}

/// A picture has only the types of the provider's columns.
fn define_type(picture: &mut Picture, oid: u32) -> Result<()> {
    if let Entry::Vacant(new) = picture.types.entry(oid) {
        let definition = TypeDefinition {
            oid,
            schema: "pg_catalog".to_owned(),
            name: catalog::value(
                "SELECT typname FROM pg_type WHERE oid = $1",
                &[&Oid::from(oid)],
            )?,
            kind: 'b',
            ..TypeDefinition::default()
        };
        new.insert(definition);
    }
    Ok(())
}

/// What has become of a table's columns.
#[derive(Default)]
struct Fates {
    /// By the provider's name: ours, and whether it still tells apart all the rows that it did.
    kept: FxHashMap<String, (String, bool)>,
    source: Vec<KeyColumn>,
}

impl Fates {
    fn rename(&self, name: &mut String) {
        if let Some((ours, _)) = self.kept.get(name) {
            name.clone_from(ours);
        }
    }

    fn restate(&self, member: &mut Member, outputs: &[(String, Origin)]) {
        member.indexes.retain_mut(|index| self.restate_index(index));
        let Some(partitioning) = &mut member.partitioning else {
            return;
        };
        // A new name may be another column's old one, so each is first replaced by a mark that no text holds.
        let mut renamed = Vec::new();
        for column in &mut partitioning.key {
            let Some((ours, _)) = self.kept.get(&column.name) else {
                continue;
            };
            // The bounds are in terms of the provider's values.
            partitioning.places_rows_differently |= outputs
                .iter()
                .any(|it| it.0 == *ours && matches!(it.1, Origin::Computed(_)));
            if *ours != column.name {
                let quoted = |name: &String| {
                    catalog::value::<String>("SELECT quote_ident($1)", &[name]).unwrap_or_default()
                };
                let (theirs, mark) = (quoted(&column.name), format!("\0{}\0", renamed.len()));
                for before in ["(", ", "] {
                    for after in [")", ",", " "] {
                        let [from, to] = [&theirs, &mark].map(|it| format!("{before}{it}{after}"));
                        partitioning.text = partitioning.text.replace(&from, &to);
                    }
                }
                renamed.push((mark, quoted(ours)));
                column.name.clone_from(ours);
            }
        }
        for (mark, ours) in renamed {
            partitioning.text = partitioning.text.replace(&mark, &ours);
        }
    }

    /// False for one that cannot be had here.
    fn restate_index(&self, index: &mut Index) -> bool {
        for column in index.key.iter_mut().filter(|it| it.number != 0) {
            match self.kept.get(&column.name) {
                Some((ours, tells_apart)) if *tells_apart || !index.is_unique => {
                    column.name.clone_from(ours)
                }
                _ => return false,
            }
        }
        index.include = index
            .include
            .iter()
            .filter_map(|it| Some(self.kept.get(it)?.0.clone()))
            .collect();
        if index.is_unique && index.is_plain {
            index.key.splice(..0, self.source.iter().cloned());
        }
        true
    }
}
