//! How a local table differs from the provider's as both are now, whatever has led there.

use super::columns::add_column;
use super::ours::{LocalColumn, is_subset};
use super::table::Situation;
use super::{alter_column, indexes, rename_column};
use crate::error::Result;
use crate::provider::mapped::Origin;
use crate::provider::publications::PublishedColumn;
use crate::provider::shape::Member;
use crate::quote::identifier;

#[derive(Debug, PartialEq)]
pub struct Difference {
    pub object: String,
    pub difference: String,
    pub fix: String,
}

/// In an order in which the fixes can be run. What only we have is listed if it can refuse a row.
pub fn differences(situation: &Situation) -> Result<Vec<Difference>> {
    let Situation { new, ours, .. } = *situation;
    let mut found = Vec::new();
    let member = new.shape.member(new.oid);
    if let Some(member) = member {
        extra_constraints(situation, member, &mut found);
    }
    let mut paired = Vec::new();
    for column in &new.columns {
        let local = ours
            .column(&column.name)
            .or(under_former_name(situation, column));
        paired.extend(local.map(|it| &it.name));
        compare_column(situation, column, local, &mut found)?;
    }
    for local in ours.columns.iter().filter(|it| !paired.contains(&&it.name)) {
        if let Some(table) = local.not_null_in.as_ref().filter(|_| !local.has_default) {
            found.push(Difference {
                object: format!("column {}.{}", ours.name, identifier(&local.name)),
                difference: "is not published, and is NOT NULL here with no default".to_owned(),
                fix: alter_column(table, &local.name, "DROP NOT NULL"),
            });
        }
    }
    // The fixes so far have dropped some indexes and brought the columns.
    let mut mended = ours.clone();
    mended
        .indexes
        .retain(|index| found.iter().all(|it| it.fix != index.drop));
    mended.columns = (new.columns.iter().map(|it| it.name.clone()))
        .map(|name| LocalColumn {
            name,
            ..LocalColumn::default()
        })
        .collect();
    for index in mended.indexes.iter_mut() {
        for name in &mut index.key {
            let now = new.columns.iter().find(|it| {
                under_former_name(situation, it).is_some_and(|local| local.name == *name)
            });
            *name = now.map_or(name.clone(), |it| it.name.clone());
        }
    }
    let wanted = member.into_iter().flat_map(|it| &it.indexes);
    for index in wanted.filter(|it| it.is_primary || it.is_identity || situation.create_indexes) {
        found.extend(indexes::make(&mended, index).map(|step| Difference {
            object: format!("index {} on {}", identifier(&index.name), ours.name),
            difference: "is missing here".to_owned(),
            fix: step.sql,
        }));
    }
    Ok(found)
}

/// Whether mending the columns would leave values that the stream has never sent.
pub fn may_have_other_values(situation: &Situation) -> Result<bool> {
    let Situation { old, new, ours, .. } = *situation;
    if !situation.has_new_file() {
        return Ok(false);
    }
    for column in &new.columns {
        let known = old.live_columns().find(|it| it.number == column.number);
        let is_as_it_was =
            known.is_some_and(|it| (it.type_oid, it.typmod) == (column.type_oid, column.typmod));
        let wanted = ((situation.type_of)(column)?.oid, column.typmod);
        let local = ours.column(&column.name);
        if !is_as_it_was && local.is_none_or(|it| (it.type_oid, it.typmod) != wanted) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn under_former_name<'a>(
    situation: &Situation<'a>,
    column: &PublishedColumn,
) -> Option<&'a LocalColumn> {
    let known = situation
        .old
        .live_columns()
        .find(|it| it.number == column.number)?;
    let is_in_use = situation.new.columns.iter().any(|it| it.name == known.name);
    let is_free = situation.ours.column(&column.name).is_none();
    situation
        .ours
        .column(&known.name)
        .filter(|_| is_free && !is_in_use)
}

fn compare_column(
    situation: &Situation,
    column: &PublishedColumn,
    local: Option<&LocalColumn>,
    found: &mut Vec<Difference>,
) -> Result<()> {
    let (ours, name) = (situation.ours, &column.name);
    let mut report = |difference: String, fix: String| {
        let object = format!("column {}.{}", ours.name, identifier(name));
        found.push(Difference {
            object,
            difference,
            fix,
        });
    };
    let wanted = (situation.type_of)(column)?;
    let data_type = format!("{}{}", wanted.name, wanted.collate);
    let Some(local) = local else {
        let table = if ours.is_partition {
            &ours.root
        } else {
            &ours.name
        };
        report(
            "is missing here".to_owned(),
            add_column(table, column, &data_type),
        );
        return Ok(());
    };
    if local.name != *name {
        let fix = rename_column(&local.table, &local.name, name);
        report(format!("is called {} here", identifier(&local.name)), fix);
    }
    // An expression's result is cast to whatever type our column has.
    let place = situation
        .new
        .columns
        .iter()
        .position(|it| it.number == column.number);
    let is_computed =
        place.is_some_and(|it| matches!(situation.new.origin(it), Origin::Computed(_)));
    if (local.type_oid, local.typmod) != (wanted.oid, column.typmod) && !is_computed {
        let action = format!(
            "TYPE {data_type} USING {}::text::{}",
            identifier(name),
            wanted.name
        );
        let difference = format!("is {} there, and {} here", wanted.name, local.type_name);
        report(difference, alter_column(&local.table, name, &action));
    }
    if let Some(table) = local.not_null_in.as_ref().filter(|_| !column.not_null) {
        let fix = alter_column(table, name, "DROP NOT NULL");
        report("is NOT NULL only here".to_owned(), fix);
    }
    Ok(())
}

fn extra_constraints(situation: &Situation, member: &Member, found: &mut Vec<Difference>) {
    let Situation { new, ours, .. } = *situation;
    let local_name = |name: &String| {
        let column = new.columns.iter().find(|it| it.name == *name);
        let former = column.and_then(|it| under_former_name(situation, it));
        former.map_or(name.clone(), |it| it.name.clone())
    };
    for local in ours
        .indexes
        .iter()
        .filter(|it| it.is_unique || it.is_exclusion)
    {
        let is_implied = member.indexes.iter().any(|index| {
            let key: Vec<String> = index.names().iter().map(local_name).collect();
            match local.is_plain && index.is_plain {
                true => index.is_unique && is_subset(&key, &local.key),
                false => indexes::stands_for(local, index),
            }
        });
        if !is_implied {
            found.push(Difference {
                object: format!("index {} on {}", identifier(&local.name), ours.name),
                difference: "can refuse rows that the provider takes".to_owned(),
                fix: local.drop.clone(),
            });
        }
    }
    let is_ours_alone = |name: &String| new.shape.checks.iter().all(|it| it.name != *name);
    for check in ours.checks.iter().filter(|it| is_ours_alone(&it.name)) {
        let (table, name) = (&check.table, identifier(&check.name));
        found.push(Difference {
            object: format!("constraint {name} on {table}"),
            difference: "exists only here".to_owned(),
            fix: format!("ALTER TABLE {table} DROP CONSTRAINT {name}"),
        });
    }
}
