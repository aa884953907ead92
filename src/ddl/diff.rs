//! `schema_diff`: how the provider's published tables differ from ours.

pub use super::plan::diff::Difference;
use super::plan::diff::{differences, may_have_other_values};
use super::plan::table::Situation;
use super::plan::types::plan;
use super::types::{self, Types};
use super::{create, local};
use crate::catalog::layout::KnownLayout;
use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::tables::{self, Table};
use crate::error::Result;
use crate::pg::user::LocalSettings;
use crate::provider::definitions::{FIRST_USER_OID, Field, TypeDefinition};
use crate::provider::picture::Picture;
use crate::provider::publications::PublishedTable;
use crate::quote::{self, identifier, literal};
use crate::relmap;

/// In an order in which the fixes can be run. It changes nothing, and locks no table here.
pub fn list(subscription: &Subscription) -> Result<Vec<Difference>> {
    let _exact = LocalSettings::exact_text();
    let mut provider = subscription.connect(Purpose::Check)?;
    provider.require_publications(&subscription.publications)?;
    let picture = crate::mapping::picture(subscription, &mut provider)?;
    let known = tables::load(subscription.id)?;
    let mut found = of_types(&picture, &known)?;
    let (pairs, left_over) = relmap::pair(known, &picture.tables)?;
    let name = literal(&subscription.name);
    let refresh = format!("SELECT inflow.refresh_subscription({name})");
    let (mut of_tables, mut of_membership, mut of_values) = (Vec::new(), Vec::new(), Vec::new());
    for (table, remote) in pairs.iter().zip(&picture.tables) {
        let object = format!("table {}", quote::qualified(&remote.schema, &remote.name));
        let namesake = local::find(&remote.schema, &remote.name)?;
        let Some(oid) = table.as_ref().map(Table::local).or(namesake) else {
            let allow =
                format!("SELECT inflow.alter_subscription({name}, create_tables => true); ");
            let fix = if subscription.options.create_tables {
                refresh.clone()
            } else {
                allow + &refresh
            };
            of_membership.push(Difference {
                object,
                difference: "is missing here".to_owned(),
                fix,
            });
            continue;
        };
        let (ours, unknown) = (local::table(oid)?, KnownLayout::default());
        let situation = Situation {
            old: table
                .as_ref()
                .filter(|it| it.remote_oid == remote.oid)
                .map_or(&unknown, |it| &it.remote_layout),
            new: remote,
            ours: &ours,
            create_indexes: subscription.options.create_indexes,
            type_of: &|column| Types::of(&picture).describe(column),
        };
        found.extend(differences(&situation)?);
        if table.is_some() && may_have_other_values(&situation)? {
            of_values.push(Difference {
                object: object.clone(),
                difference: "was rewritten there, so its rows may have other values".to_owned(),
                fix: format!(
                    "SELECT inflow.resync_table({name}, {})",
                    literal(&quote::qualified(&remote.schema, &remote.name))
                ),
            });
        }
        if namesake.is_none() {
            let (schema, own_name) = local::name(oid)?.unwrap_or_default();
            let mut fix = Vec::new();
            if own_name != remote.name {
                fix.push(format!(
                    "ALTER TABLE {} RENAME TO {}",
                    ours.name,
                    identifier(&remote.name)
                ));
            }
            if schema != remote.schema {
                let (table, to) = (
                    quote::qualified(&schema, &remote.name),
                    identifier(&remote.schema),
                );
                fix.push(format!(
                    "CREATE SCHEMA IF NOT EXISTS {to}; ALTER TABLE {table} SET SCHEMA {to}"
                ));
            }
            of_tables.push(Difference {
                object,
                difference: format!("is called {} here", ours.name),
                fix: fix.join("; "),
            });
        } else if table.is_none() {
            let difference = "is published, but not subscribed".to_owned();
            of_membership.push(Difference {
                object,
                difference,
                fix: refresh.clone(),
            });
        }
        of_tables.extend(unattached(remote)?);
    }
    of_membership.extend(left_over.iter().map(|table| Difference {
        object: format!(
            "table {}",
            quote::qualified(&table.remote_schema, &table.remote_name)
        ),
        difference: "is subscribed, but no longer published or dropped here".to_owned(),
        fix: refresh.clone(),
    }));
    // Partitions share the differences of their parent.
    let mut fixes = rustc_hash::FxHashSet::default();
    found.extend(of_tables);
    found.retain(|it| fixes.insert(it.fix.clone()));
    found.extend(of_membership);
    found.extend(of_values);
    Ok(found)
}

/// The partitions of the table's family that are missing under a parent that we partition alike.
fn unattached(remote: &PublishedTable) -> Result<Vec<Difference>> {
    let mut found = Vec::new();
    for member in &remote.shape.family {
        let Some((link, above)) = member
            .link
            .as_ref()
            .and_then(|it| Some((it, remote.shape.member(it.parent)?)))
        else {
            continue;
        };
        let Some(oid) = local::find(&above.schema, &above.name)? else {
            continue;
        };
        if create::place_of(oid)?.partition_by.as_ref()
            != above.partitioning.as_ref().map(|it| &it.text)
        {
            continue;
        }
        let parent = create::Parent {
            oid,
            name: quote::qualified(&above.schema, &above.name),
            by_inheritance: false,
        };
        let name = quote::qualified(&member.schema, &member.name);
        let attach = create::attach(&parent, &name, link)?;
        let (difference, fix) = match local::find(&member.schema, &member.name)? {
            Some(table) if create::place_of(table)?.parent.is_some() => continue,
            Some(_) => (format!("is no partition of {} here", parent.name), attach),
            None => (
                "is missing here".to_owned(),
                format!(
                    "CREATE TABLE {name} (LIKE {} INCLUDING CONSTRAINTS); {attach}",
                    parent.name
                ),
            ),
        };
        found.push(Difference {
            object: format!("partition {name}"),
            difference,
            fix,
        });
    }
    Ok(found)
}

fn of_types(picture: &Picture, known: &[Table]) -> Result<Vec<Difference>> {
    let types = Types::of(picture);
    let stored = known
        .iter()
        .flat_map(|it| &it.remote_layout.shape)
        .flat_map(|it| &it.types);
    let stored: rustc_hash::FxHashMap<u32, &TypeDefinition> =
        stored.map(|it| (it.oid, it)).collect();
    let mut definitions: Vec<&TypeDefinition> = picture.types.values().collect();
    definitions.retain(|it| {
        it.oid >= FIRST_USER_OID && it.element.is_none() && it.table.is_none() && it.kind != 'm'
    });
    definitions.sort_by_key(|it| it.oid);
    let mut found = Vec::new();
    for definition in definitions {
        let object = format!(
            "type {}",
            quote::qualified(&definition.schema, &definition.name)
        );
        let (difference, fix) = match types::local(definition)? {
            None => {
                let by_hand =
                    "-- Run CREATE EXTENSION or CREATE TYPE for it, as on the provider.".to_owned();
                (
                    "is missing here",
                    types.statement(definition)?.unwrap_or(by_hand),
                )
            }
            Some(ours) => {
                let field_type = |it: &Field| types.spell(it.type_oid, it.typmod);
                let labels = definition.labels.iter().map(|it| &it.name);
                let fields = definition.fields.iter().map(|it| &it.name);
                // The stored picture is old without `follow_schema`, and ours may be mended since.
                let is_alike = labels.eq(&ours.labels) && fields.eq(&ours.fields);
                let old = stored
                    .get(&definition.oid)
                    .copied()
                    .filter(|_| !is_alike || definition.kind == 'd');
                let plan = plan(old, definition, &ours, &field_type)?;
                let steps = Vec::from_iter(plan.steps.into_iter().map(|it| it.sql));
                (
                    "has other labels, fields or constraints here",
                    plan.stop.map_or(steps, |stop| stop.fix).join("; "),
                )
            }
        };
        found.extend((!fix.is_empty()).then(|| Difference {
            object,
            difference: difference.to_owned(),
            fix,
        }));
    }
    Ok(found)
}
