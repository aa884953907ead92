//! Which rule holds for one of the provider's tables. Rules go by names, which the provider may change,
//! and a rule that quietly stopped holding would let masked values in.

use crate::catalog::subscription::{Purpose, Subscription};
use crate::error::{Error, Result, failure};
use crate::provider::mapped::Binding;
use crate::provider::publications::PublishedTable;
use crate::rules::{Name, Rule, Rules, invalid};

pub(super) fn has_column(table: &PublishedTable, name: &str) -> bool {
    table.columns.iter().any(|it| it.name == name)
}

pub(super) fn no_column(rule: &Rule, key: &str, column: &str) -> Error {
    let hint = "Give the name as the provider has it now, in its letter case and with no quotes.";
    let problem = format!("the provider publishes no column \"{column}\"");
    invalid(&format!("{}.{key}", rule.path), problem, hint)
}

/// The error for a rule whose table now has the name `label`.
pub fn renamed_table(rule: &Rule, label: &str) -> Error {
    let hint = "Put the new name in the mapping, with inflow.alter_subscription.";
    invalid(
        &rule.path,
        format!("the provider has renamed the table to \"{label}\""),
        hint,
    )
}

/// A rule for columns holds for its table's partition tree and for the tables that inherit from it, and
/// stays with a table that is renamed.
fn choose(rules: &Rules, known: Option<&Binding>, raw: &PublishedTable) -> Result<Option<Name>> {
    let below = raw.shape.below(raw.oid);
    let above = raw.shape.down_to(raw.oid);
    let family = above.iter().rev().chain(below);
    let names: Vec<Name> = family
        .map(|it| (it.schema.clone(), it.name.clone()))
        .collect();
    let for_columns = |name| {
        rules
            .tables
            .get_key_value(name)
            .filter(|it| it.1.changes_columns())
    };
    let rivals: Vec<(&Name, &Rule)> = names
        .iter()
        .chain(&raw.inherits)
        .filter_map(for_columns)
        .collect();
    let widest = rivals.iter().copied().find(|it| {
        rivals
            .iter()
            .all(|other| it.0 == other.0 || it.1.covers(other.1))
    });
    if let (None, [one, other, ..]) = (widest, &rivals[..]) {
        let problem = format!("{} holds for table \"{}\" too", other.1.path, raw.label());
        return Err(invalid(
            &one.1.path,
            problem,
            "Name in one of the two rules each column that the other names.",
        ));
    }
    let earlier = known.and_then(|it| for_columns(it.rule.as_ref()?));
    let masks = |it: &(&Name, &Rule)| it.1.masks();
    let chosen = widest
        .filter(masks)
        .or(earlier.filter(masks))
        .or(widest)
        .or(earlier);
    let nearest = || {
        names[..above.len()]
            .iter()
            .find(|it| rules.tables.contains_key(*it))
    };
    Ok(chosen.map(|it| it.0).or_else(nearest).cloned())
}

/// Fails if a masked column is among the provider's present `columns` under a name that is not masked.
fn require_still_hidden(rule: &Rule, known: &Binding, columns: &[(i16, String)]) -> Result<()> {
    for (before, number) in &known.hidden {
        let now = columns.iter().find(|it| it.0 == *number);
        if let Some((_, now)) = now.filter(|now| rule.hides(before) && !rule.hides(&now.1)) {
            let problem = format!(
                "the provider has renamed column \"{before}\" to \"{now}\", which is not masked"
            );
            return Err(invalid(
                &rule.path,
                problem,
                "Put the new name in the mapping, with inflow.alter_subscription.",
            ));
        }
    }
    Ok(())
}

/// Fails if the stream's description of a table may give a masked column a name that is not masked.
/// It has no numbers for its columns, so only the catalog can tell a rename from a drop. Returns
/// false if the catalog is of another time, and so does not speak for a later description.
pub(super) fn check_sent_columns(
    subscription: &Subscription,
    table: u32,
    rule: &Rule,
    known: &Binding,
    sent: &[&String],
) -> Result<bool> {
    if !known.is_rearranged(sent.iter().copied()) {
        return Ok(true);
    }
    let mut provider = subscription.connect(Purpose::Schema)?;
    // A streamed or prepared transaction is sent before the catalog shows what it did. It holds
    // this lock until then, so the lock is looked at first.
    let is_being_altered = provider.value(&format!(
        "SELECT EXISTS (SELECT FROM pg_locks JOIN pg_database AS d ON d.oid = database
             WHERE datname = current_database() AND relation = {table} AND mode = 'AccessExclusiveLock' AND granted)"
    ))?;
    let present: Vec<(i16, String)> = provider.query(&format!(
        "SELECT json_build_array(attnum, attname) FROM pg_attribute
         WHERE attrelid = {table} AND NOT attisdropped ORDER BY attnum"
    ))?;
    require_still_hidden(rule, known, &present)?;
    let mut rest = present.iter();
    let is_unsent = |name: &String| known.leading.contains(name) && !sent.contains(&name);
    let agrees = sent.iter().all(|&name| rest.any(|it| it.1 == *name))
        && !present
            .iter()
            .any(|it| rule.hides(&it.1) && is_unsent(&it.1));
    if !agrees && is_being_altered {
        return Err(failure!(
            ERRCODE_LOCK_NOT_AVAILABLE,
            "It goes on by itself once that transaction has ended.",
            "an open transaction on the provider rearranges the columns of masked table \"{}.{}\"",
            known.table.0,
            known.table.1
        ));
    }
    Ok(agrees)
}

/// `known` is the table's binding as of our last look.
pub(super) fn bind(
    rules: &Rules,
    known: Option<&Binding>,
    raw: &PublishedTable,
) -> Result<Binding> {
    let name = choose(rules, known, raw)?;
    let rule = rules.rule(name.as_ref());
    for (key, columns) in [
        ("omit", rule.omit.clone()),
        ("rename", rule.rename.keys().cloned().collect()),
    ] {
        if let Some(column) = columns.iter().find(|it| !has_column(raw, it)) {
            return Err(no_column(&rule, key, column));
        }
    }
    // A partition that has left has its root's binding, but may number its columns differently. So the
    // numbers count only if the names are in another order, and it has no rule of its own.
    let is_telling = |known: &&Binding| {
        known.table != Name::default()
            || (known.rule == name && known.is_rearranged(raw.columns.iter().map(|it| &it.name)))
    };
    if let Some(known) = known.filter(is_telling) {
        let columns = raw.columns.iter().map(|it| (it.number, it.name.clone()));
        require_still_hidden(&rule, known, &Vec::from_iter(columns))?;
    }
    if let Some(partition) = raw
        .shape
        .below(raw.oid)
        .iter()
        .find(|it| rules.excludes(&it.schema, &it.name))
    {
        let problem = format!(
            "the rows of \"{}.{}\" are published as those of \"{}\"",
            partition.schema,
            partition.name,
            raw.label()
        );
        return Err(invalid(
            "$.exclude",
            problem,
            "Give the publication a row filter, or turn publish_via_partition_root off.",
        ));
    }
    let hidden = raw.columns.iter().filter(|it| rule.hides(&it.name));
    let mut partitions = known.map(|it| it.partitions.clone()).unwrap_or_default();
    let below = raw.shape.below(raw.oid).iter().filter(|_| rule.masks());
    partitions.extend(below.map(|it| it.oid));
    let last = raw.columns.iter().rposition(|it| rule.hides(&it.name));
    let leading = raw.columns.iter().take(last.map_or(0, |it| it + 1));
    Ok(Binding {
        leading: leading.map(|it| it.name.clone()).collect(),
        partitions,
        table: (raw.schema.clone(), raw.name.clone()),
        rule: name,
        hidden: hidden.map(|it| (it.name.clone(), it.number)).collect(),
        ..Binding::default()
    })
}
