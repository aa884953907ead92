//! Keys, indexes and checks.
//!
//! One that the provider has dropped goes at once, since it would refuse later rows. One that the
//! provider has made is owed until the stream is past it, since it could refuse earlier ones. Only
//! those of ours go that stand for one of the provider's.

use super::ours::{LocalIndex, LocalTable, is_same_set, is_subset};
use super::table::{Situation, TablePlan};
use super::{Stage, Step, interim_name};
use crate::catalog::layout::Owed;
use crate::provider::shape::{Index, KeyColumn, Member};
use crate::quote::{self, identifier};

fn numbers(index: &Index) -> Vec<i16> {
    index.key.iter().map(|column| column.number).collect()
}

/// REINDEX CONCURRENTLY and a change of type give an index a new OID.
fn is_same(old: &Index, new: &Index) -> bool {
    let kind = |it: &Index| {
        (
            it.is_plain,
            it.is_unique,
            it.is_primary,
            it.is_deferrable,
            it.nulls_not_distinct,
        )
    };
    kind(old) == kind(new)
        && (old.oid == new.oid || (old.name == new.name && numbers(old) == numbers(new)))
}

/// Whether rows that satisfy `strict` satisfy `other`.
fn implies(strict: &Index, other: &Index) -> bool {
    let others = numbers(other);
    [strict, other].iter().all(|it| it.is_plain && it.is_unique)
        && numbers(strict).iter().all(|it| others.contains(it))
        && strict.is_deferrable <= other.is_deferrable
        && strict.nulls_not_distinct >= other.nulls_not_distinct
}

pub(super) fn stands_for(local: &LocalIndex, index: &Index) -> bool {
    if local.is_plain && local.is_unique && index.is_plain && index.is_unique {
        is_same_set(&local.key, &index.names())
    } else {
        local.name == index.name
            && (local.is_unique, local.is_exclusion) == (index.is_unique, index.is_exclusion)
    }
}

pub(super) fn drop_outdated(situation: &Situation, plan: &mut TablePlan) {
    let Some((before, now)) = situation.members() else {
        return;
    };
    let ours = situation.ours;
    for old in &before.indexes {
        let successor = now.indexes.iter().find(|new| is_same(old, new));
        for local in ours.indexes.iter().filter(|local| stands_for(local, old)) {
            let is_copy = situation.create_indexes && local.name == old.name;
            if let Some(new) = successor {
                if is_copy && new.name != old.name {
                    let name = quote::qualified(&local.schema, &local.name);
                    let sql = format!("ALTER INDEX {name} RENAME TO {}", identifier(&new.name));
                    plan.steps.push(Step::new(Stage::Index, sql).optional());
                }
                continue;
            }
            let still_holds = now.indexes.iter().any(|new| implies(new, old));
            let is_displaced = |new: &Index| !(implies(new, old) && implies(old, new));
            let makes_way =
                local.is_primary && old.is_primary && now.primary_key().is_some_and(is_displaced);
            let step = Step::new(Stage::DropConstraint, local.drop.clone());
            if makes_way || (old.constrains() && !still_holds) {
                plan.steps.push(step);
            } else if is_copy && !local.is_primary && !local.is_identity {
                plan.steps.push(step.optional());
            }
        }
    }
    let old_checks = situation.old_shape().map_or(&[][..], |shape| &shape.checks);
    let checks = &situation.new.shape.checks;
    for old in old_checks {
        let Some(local) = ours.checks.iter().find(|local| local.name == old.name) else {
            continue;
        };
        let (table, name) = (&local.table, identifier(&local.name));
        match checks.iter().find(|new| new.oid == old.oid) {
            None => plan.add(
                Stage::DropConstraint,
                format!("ALTER TABLE {table} DROP CONSTRAINT {name}"),
            ),
            Some(new) if new.name != old.name => {
                let sql = format!(
                    "ALTER TABLE {table} RENAME CONSTRAINT {name} TO {}",
                    identifier(&new.name)
                );
                plan.steps.push(Step::new(Stage::Index, sql).optional());
            }
            Some(_) => {}
        }
    }
}

pub(super) fn owe_new(situation: &Situation, plan: &mut TablePlan) {
    let Situation { old, new, ours, .. } = *situation;
    let Some((before, now)) = situation.members() else {
        if situation.create_indexes {
            plan.layout.owe_all_indexes(new.oid);
        }
        return;
    };
    let owed = old.owed.clone().unwrap_or_default();
    // A table that has been given another key here keeps it.
    let follows_keys = match (ours.primary_key(), before.primary_key()) {
        (Some(local), Some(key)) => stands_for(local, key),
        (Some(_), None) => false,
        (None, key) => ours.owns_rows || key.is_some_and(|key| owed.indexes.contains(&key.oid)),
    };
    let is_owed = |index: &&Index| {
        let is_key = index.is_primary || index.is_identity;
        let is_new = match before.indexes.iter().find(|old| is_same(old, index)) {
            Some(old) if owed.indexes.contains(&old.oid) => return true,
            Some(old) => index.is_identity && !old.is_identity,
            None => true,
        };
        is_new
            && index.is_plain
            && if is_key {
                follows_keys
            } else {
                situation.create_indexes
            }
    };
    let indexes: Vec<u32> = now
        .indexes
        .iter()
        .filter(is_owed)
        .map(|it| it.oid)
        .collect();
    let identity_of = |it: &Member| {
        (
            it.identity,
            it.identity_index()
                .map(|it| it.oid)
                .filter(|_| it.identity == 'i'),
        )
    };
    let identity = owed.identity
        || (identity_of(before) != identity_of(now) && ours.identity == before.identity);
    plan.layout.owed = (identity || !indexes.is_empty()).then_some(Owed { indexes, identity });

    // Until the key is made, each change would read the whole table to find its row.
    let key = |it: &Member| it.identity_index().or(it.primary_key()).cloned();
    let Some(key_now) = key(now).filter(|it| it.is_plain) else {
        return;
    };
    let is_dropped = |local: &LocalIndex| plan.steps.iter().any(|step| step.sql == local.drop);
    let local_name = |column: &KeyColumn| {
        let known = old.live_columns().find(|it| it.number == column.number);
        known.map_or(String::new(), |it| it.name.clone())
    };
    let present_names: Vec<String> = key_now.key.iter().map(local_name).collect();
    let serves =
        |it: &LocalIndex| it.is_plain && !is_dropped(it) && is_same_set(&it.key, &present_names);
    let is_new_key = key(before).is_none_or(|key| !is_same(&key, &key_now));
    if is_new_key && !ours.indexes.iter().any(serves) {
        let name = interim_name((&ours.name, key_now.oid));
        let columns = quote::list(&key_now.key, |it| identifier(&it.name));
        let sql = format!("CREATE INDEX {name} ON {} ({columns})", ours.name);
        plan.steps.push(Step::new(Stage::Index, sql).optional());
    }
}

/// With its collation and operator class, as an index or a partition key lists it.
pub fn key_column(column: &KeyColumn) -> String {
    const DESCENDING: u8 = 1;
    const NULLS_FIRST: u8 = 2;
    let mut sql = identifier(&column.name);
    if let Some((schema, name)) = &column.collation {
        sql += &format!(" COLLATE {}", quote::qualified(schema, name));
    }
    if let Some((schema, name)) = &column.opclass {
        sql += &format!(" {}", quote::qualified(schema, name));
    }
    sql + match (
        column.options & DESCENDING != 0,
        column.options & NULLS_FIRST != 0,
    ) {
        (false, false) => "",
        (false, true) => " NULLS FIRST",
        (true, true) => " DESC",
        (true, false) => " DESC NULLS LAST",
    }
}

/// Whether `ours` has an index that does the work of this one.
fn is_present(ours: &LocalTable, index: &Index) -> bool {
    ours.indexes.iter().any(|local| {
        if index.is_primary {
            local.is_primary
        } else if index.is_unique {
            stands_for(local, index) && local.is_deferrable == index.is_deferrable
        } else {
            let is_alike =
                local.is_plain && local.method == index.method && local.key == index.names();
            local.name == index.name
                || (is_alike
                    && !local.is_unique
                    && !local.name.starts_with(super::INTERIM_PREFIX)
                    && is_ordinary(index))
        }
    })
}

fn is_ordinary(index: &Index) -> bool {
    let is_bare = |it: &KeyColumn| key_column(it) == identifier(&it.name);
    index.include.is_empty() && index.key.iter().all(is_bare)
}

/// Makes the index, unless it is there or cannot be.
pub fn make(ours: &LocalTable, index: &Index) -> Option<Step> {
    let columns: Vec<String> = ours.columns.iter().map(|it| it.name.clone()).collect();
    let has_columns = is_subset(&index.names(), &columns);
    if !index.is_plain || !has_columns || is_present(ours, index) {
        return None;
    }
    let is_on_root = index.is_inherited && index.is_primary && ours.is_partition;
    let (table, name) = (&ours.name, identifier(&index.name));
    let key = quote::list(&index.key, key_column);
    let included = index.include.iter().filter(|it| columns.contains(it));
    let include = match quote::list(included, |it| identifier(it)) {
        list if list.is_empty() => list,
        list => format!(" INCLUDE ({list})"),
    };
    let nulls = if index.nulls_not_distinct {
        " NULLS NOT DISTINCT"
    } else {
        ""
    };
    let create = |name: &str| {
        let unique = if index.is_unique { "UNIQUE " } else { "" };
        let method = identifier(&index.method);
        format!("CREATE {unique}INDEX {name} ON {table} USING {method} ({key}){include}{nulls}")
    };
    let kind = if index.is_primary {
        "PRIMARY KEY"
    } else {
        "UNIQUE"
    };
    let timing = match (index.is_deferrable, index.is_deferred) {
        (false, _) => "",
        (true, false) => " DEFERRABLE",
        (true, true) => " DEFERRABLE INITIALLY DEFERRED",
    };
    let add = |table: &str, name: &str| {
        format!("ALTER TABLE {table} ADD {name}{kind}{nulls} ({key}){include}{timing}")
    };
    // Its name may be taken here. An index that is built first keeps readers out only for a moment.
    let mut ways = if !index.is_constraint {
        vec![create(&name), create("")]
    } else if is_on_root {
        vec![add(&ours.root, ""), add(table, "")]
    } else if ours.is_partitioned {
        vec![add(table, &format!("CONSTRAINT {name} ")), add(table, "")]
    } else {
        let adopt = format!("ALTER TABLE {table} ADD {kind} USING INDEX {name}{timing}");
        vec![format!("{}; {adopt}", create(&name)), add(table, "")]
    };
    let first = Step::new(Stage::Index, ways.remove(0));
    Some(Step {
        fallbacks: ways,
        ..first
    })
}

/// Gives `ours` the replica identity of `member`, if it has the index for it.
pub fn set_identity(ours: &LocalTable, member: &Member) -> Option<Step> {
    let identity = match (member.identity, member.identity_index()) {
        ('i', Some(index)) => {
            let fits = |it: &&LocalIndex| stands_for(it, index) && !it.is_deferrable;
            let candidates = ours.indexes.iter().filter(fits);
            let local =
                candidates.max_by_key(|it| (it.is_identity, it.is_primary == index.is_primary))?;
            (!local.is_identity).then(|| format!("USING INDEX {}", identifier(&local.name)))?
        }
        (identity, _) if identity == ours.identity => return None,
        ('f', _) => "FULL".to_owned(),
        ('d', _) => "DEFAULT".to_owned(),
        _ => "NOTHING".to_owned(),
    };
    let sql = format!("ALTER TABLE {} REPLICA IDENTITY {identity}", ours.name);
    Some(Step::new(Stage::Index, sql))
}
