//! Enums, composite types and domains.

use serde::Deserialize;

use super::{Stage, Step, Stop, untangle};
use crate::error::Result;
use crate::provider::definitions::{Field, Named, TypeDefinition};
use crate::quote::{self, identifier, literal};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct LocalType {
    /// As `pg_type.typtype`, but `t` for the row type of a table.
    pub kind: char,
    pub labels: Vec<String>,
    pub fields: Vec<String>,
    pub not_null: bool,
    pub checks: Vec<String>,
}

#[derive(Debug, Default)]
pub struct TypePlan {
    pub steps: Vec<Step>,
    /// Earlier changes would be taken without an error, and mean something else.
    pub heals: bool,
    pub stop: Option<Stop>,
}

/// `ours` has the name of `new` already. `field_type` gives a field's type as SQL.
pub fn plan(
    old: Option<&TypeDefinition>,
    new: &TypeDefinition,
    ours: &LocalType,
    field_type: &dyn Fn(&Field) -> Result<String>,
) -> Result<TypePlan> {
    let (mut statements, mut heals) = (Vec::new(), false);
    let name = quote::qualified(&new.schema, &new.name);
    let before = old.unwrap_or(new);
    let mut stop = None;
    match (new.kind, ours.kind) {
        ('e', 'e') => {
            let renames = renames(&before.labels, &new.labels, &ours.labels);
            let had_other_meaning = |label: &Named| {
                let mut earlier = before.labels.iter();
                earlier.any(|it| {
                    it.name == label.name
                        && it.oid != label.oid
                        && new.labels.iter().any(|now| now.oid == it.oid)
                })
            };
            let is_left_over = |label: &Named| {
                let earlier = before.labels.iter().find(|it| it.oid == label.oid);
                earlier.is_some_and(|it| {
                    it.name != label.name
                        && ours.labels.contains(&it.name)
                        && renames.iter().all(|(from, _)| *from != it.name)
                })
            };
            heals = new
                .labels
                .iter()
                .any(|it| had_other_meaning(it) || is_left_over(it));
            statements.extend(untangle(&renames).iter().map(|(from, to)| {
                format!(
                    "ALTER TYPE {name} RENAME VALUE {} TO {}",
                    literal(from),
                    literal(to)
                )
            }));
            let present = after(&renames, &ours.labels);
            for (place, label) in new.labels.iter().enumerate() {
                if !present.contains(&label.name) {
                    let next = new.labels[place..]
                        .iter()
                        .find(|it| present.contains(&it.name));
                    let before =
                        next.map_or(String::new(), |it| format!(" BEFORE {}", literal(&it.name)));
                    statements.push(format!(
                        "ALTER TYPE {name} ADD VALUE {}{before}",
                        literal(&label.name)
                    ));
                }
            }
        }
        // A value lists its fields by place, so ours must be the provider's and no more.
        ('c', 'c') => {
            let numbered = |fields: &[Field]| -> Vec<Named> {
                let named = |it: &Field| Named {
                    oid: it.number as u32,
                    name: it.name.clone(),
                };
                fields.iter().map(named).collect()
            };
            // A field may have come and gone, and be in the changes from between.
            heals = (before.last_number + 1..=new.last_number)
                .any(|number| new.fields.iter().all(|it| it.number != number));
            let mut present = ours.fields.clone();
            let is_gone = |it: &&Field| new.fields.iter().all(|now| now.number != it.number);
            for field in before.fields.iter().filter(is_gone) {
                heals = true;
                if present.contains(&field.name) {
                    present.retain(|it| *it != field.name);
                    statements.push(format!(
                        "ALTER TYPE {name} DROP ATTRIBUTE {}",
                        identifier(&field.name)
                    ));
                }
            }
            let renames = renames(&numbered(&before.fields), &numbered(&new.fields), &present);
            statements.extend(untangle(&renames).iter().map(|(from, to)| {
                format!(
                    "ALTER TYPE {name} RENAME ATTRIBUTE {} TO {}",
                    identifier(from),
                    identifier(to)
                )
            }));
            let present = after(&renames, &present);
            let is_misplaced = |(place, name): (usize, &String)| {
                let there = new.fields.iter().position(|it| it.name == *name);
                there.is_some_and(|there| there != place)
            };
            if present.len() > new.fields.len() || present.iter().enumerate().any(is_misplaced) {
                let kept = ours
                    .fields
                    .iter()
                    .zip(&new.fields)
                    .take_while(|(ours, theirs)| **ours == theirs.name);
                let drop = |field: &String| {
                    format!("ALTER TYPE {name} DROP ATTRIBUTE {}", identifier(field))
                };
                stop = Some(Stop {
                    problem: format!("type {name} has other fields here"),
                    fix: ours.fields[kept.count()..].iter().map(drop).collect(),
                });
            }
            // Fields that merely have other names here are left alone.
            for field in new.fields.iter().skip(present.len()) {
                let (field, data_type) = (identifier(&field.name), field_type(field)?);
                statements.push(format!(
                    "ALTER TYPE {name} ADD ATTRIBUTE {field} {data_type}"
                ));
            }
        }
        ('d', 'd') => {
            if ours.not_null && before.not_null && !new.not_null {
                statements.push(format!("ALTER DOMAIN {name} DROP NOT NULL"));
            }
            let is_gone = |it: &&Named| new.checks.iter().all(|now| now.oid != it.oid);
            let gone = before.checks.iter().filter(is_gone);
            statements.extend(gone.filter(|it| ours.checks.contains(&it.name)).map(|it| {
                format!(
                    "ALTER DOMAIN {name} DROP CONSTRAINT {}",
                    identifier(&it.name)
                )
            }));
        }
        // Ours is another kind of type, which takes the provider's text as it is.
        _ => heals = before.labels.iter().any(|it| !new.labels.contains(it)),
    }
    heals |= has_label_come_back(before, new);
    let steps = statements.into_iter().map(|sql| Step::new(Stage::Add, sql));
    Ok(TypePlan {
        steps: steps.collect(),
        heals,
        stop,
    })
}

/// A label that was renamed and got its name back may have lent that name to another meanwhile.
fn has_label_come_back(old: &TypeDefinition, new: &TypeDefinition) -> bool {
    let version = |of: &TypeDefinition, label: &Named| {
        let mut versions = of.label_versions.iter();
        versions.find(|it| it.0 == label.oid).map(|it| it.1)
    };
    let mut same = new.labels.iter().filter(|it| old.labels.contains(it));
    same.any(|label| version(old, label).is_some_and(|then| Some(then) != version(new, label)))
}

/// Those that we can follow: we have the old name, and the new one is free or becomes so.
fn renames(old: &[Named], new: &[Named], ours: &[String]) -> Vec<(String, String)> {
    let renamed = old
        .iter()
        .filter(|it| ours.contains(&it.name))
        .filter_map(|before| {
            let now = new
                .iter()
                .find(|it| it.oid == before.oid && it.name != before.name)?;
            Some((before.name.clone(), now.name.clone()))
        });
    let mut renames: Vec<(String, String)> = renamed.collect();
    loop {
        let is_vacated = |name: &String| renames.iter().any(|(from, _)| from == name);
        match renames
            .iter()
            .position(|(_, to)| ours.contains(to) && !is_vacated(to))
        {
            Some(blocked) => renames.remove(blocked),
            None => return renames,
        };
    }
}

fn after(renames: &[(String, String)], names: &[String]) -> Vec<String> {
    let renamed = |name: &String| {
        renames
            .iter()
            .find(|it| it.0 == *name)
            .map_or_else(|| name.clone(), |it| it.1.clone())
    };
    names.iter().map(renamed).collect()
}
