//! Moving local sequences up to the provider's, for a cut-over.
//!
//! A local sequence moves by whole steps of its own, as if `nextval` had been called. So two
//! servers that share a key by taking odd and even numbers go on doing so.

use std::collections::BTreeMap;

use pgrx::PgLogLevel;
use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::{self, tables};
use crate::error::{Result, failure};
use crate::pg::backend::spi::{self, Plan};
use crate::pg::report;
use crate::provider::Provider;
use crate::provider::sequences::{Feeder, Position, all_sequences_query, feeders_query};
use crate::{mapping, relmap};

/// Returns how many moved. None ever moves backward. With `all`, those that fill no subscribed
/// column are paired by name. Each of the provider's counts as `margin` steps further than it is.
pub fn sync(subscription: &Subscription, all: bool, margin: u64) -> Result<u64> {
    let mut provider = subscription.connect(Purpose::Sequences)?;
    let tables = tables::load(subscription.id)?;
    let query = feeders_query(tables.iter().map(|table| table.local_oid));
    let local = by_table(catalog::as_owner(|| spi::query(&query, &[], Plan::Once))?);
    let published = mapping::published_tables(subscription, &mut provider)?;
    let query = feeders_query(published.iter().map(|table| table.oid));
    let remote = by_table(provider.query(&query)?);

    let (paired, unpublished) = relmap::pair(tables, &published)?;
    for table in unpublished {
        if local.contains_key(&table.local_oid) {
            let warning = failure!(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "Publish it again, or call inflow.refresh_subscription.",
                "the sequences of table \"{}\" were not moved, because it is no longer published",
                table.label()
            );
            report::ereport(PgLogLevel::WARNING, warning);
        }
    }
    let mut pairs = Vec::new();
    for (table, published) in paired.iter().zip(&published) {
        let Some(table) = table else { continue };
        let (Some(ours), Some(theirs)) = (local.get(&table.local_oid), remote.get(&published.oid))
        else {
            continue;
        };
        for there in theirs {
            let column = published.stored_as(&there.column);
            let feeders = ours.iter().filter(|here| Some(&*here.column) == column);
            pairs.extend(feeders.map(|here| (here, there)));
        }
    }
    let (mut all_here, mut all_there) = (Vec::<Feeder>::new(), Vec::<Feeder>::new());
    if all {
        all_here = catalog::as_owner(|| spi::query(&all_sequences_query(), &[], Plan::Once))?;
        all_there = provider.query(&all_sequences_query())?;
    }
    let by_name: FxHashMap<&str, &Feeder> = all_here.iter().map(|it| (&*it.name, it)).collect();
    let paired: FxHashSet<u32> = pairs.iter().map(|it| it.1.sequence).collect();
    for there in all_there.iter().filter(|it| !paired.contains(&it.sequence)) {
        match by_name.get(&*local_name(subscription, &there.name)?) {
            Some(here) => pairs.push((here, there)),
            None => {
                let warning = failure!(
                    ERRCODE_UNDEFINED_TABLE,
                    "If it is needed, create it and call this again.",
                    "the provider's sequence {} does not exist here",
                    there.name
                );
                report::ereport(PgLogLevel::WARNING, warning);
            }
        }
    }
    // No rollback undoes `setval`, so all are checked before the first moves.
    let moves = plan(&mut provider, &pairs, margin)?;
    moves.values().map(|&(here, to)| advance(here, to)).sum()
}

/// Both names are SQL.
fn local_name(subscription: &Subscription, name: &String) -> Result<String> {
    let [schema, name]: [String; 2] = catalog::value("SELECT parse_ident($1)", &[name])?;
    let schema = subscription.options.mapping.local_schema(&schema);
    catalog::value("SELECT format('%I.%I', $1, $2)", &[&schema, &name])
}

fn by_table(feeders: Vec<Feeder>) -> FxHashMap<u32, Vec<Feeder>> {
    let mut tables: FxHashMap<u32, Vec<Feeder>> = FxHashMap::default();
    for feeder in feeders {
        tables.entry(feeder.table).or_default().push(feeder);
    }
    tables
}

/// The new `last_value` of each local sequence that is behind, by its OID.
fn plan<'a>(
    provider: &mut Provider,
    pairs: &[(&'a Feeder, &Feeder)],
    margin: u64,
) -> Result<BTreeMap<u32, (&'a Feeder, i64)>> {
    const GRANT: &str = "Grant SELECT on it there to the connection's role.";
    let remote: Vec<&Feeder> = pairs.iter().map(|&(_, there)| there).collect();
    if let Some(there) = remote.iter().find(|it| !it.may_select && !it.may_use) {
        return Err(failure!(
            ERRCODE_INSUFFICIENT_PRIVILEGE,
            GRANT,
            "permission denied for the provider's sequence {}",
            there.name
        ));
    }
    let positions = provider.sequence_positions(&remote)?;
    let mut moves = BTreeMap::new();
    for &(here, there) in pairs {
        let Some(&theirs) = positions.get(&there.sequence) else {
            let warning = failure!(
                ERRCODE_INSUFFICIENT_PRIVILEGE,
                GRANT,
                "the provider's sequence {} is unused or was restarted, and cannot be read",
                there.name
            );
            report::ereport(PgLogLevel::WARNING, warning);
            continue;
        };
        if let Some(value) = target(here, there, theirs, margin)? {
            // One sequence may fill several columns, and must pass the furthest of their sources.
            let (_, furthest) = moves.entry(here.sequence).or_insert((here, value));
            if (value > *furthest) == (here.increment > 0) {
                *furthest = value;
            }
        }
    }
    Ok(moves)
}

/// The `last_value` after which `here` gives nothing that `there` has given, if it must move.
fn target(here: &Feeder, there: &Feeder, theirs: Position, margin: u64) -> Result<Option<i64>> {
    // Sequences that run in opposite directions share a key by ranges. To follow would enter the
    // provider's.
    if here.increment.signum() != there.increment.signum() {
        return Ok(None);
    }
    let sql = format!("SELECT last_value, is_called FROM {}", here.name);
    let ours: Position = catalog::with_safe_names(|| spi::query(&sql, &[], Plan::Once))?.remove(0);
    let step = i128::from(here.increment);
    let next = i128::from(ours.last_value) + step * i128::from(ours.is_called);
    let first_free = i128::from(theirs.last_value)
        + step.signum() * i128::from(theirs.is_called)
        + i128::from(margin) * i128::from(there.increment);
    let behind = (first_free - next) * step.signum();
    if behind <= 0 {
        if there.cycles && -behind >= step.abs() {
            let warning = failure!(
                ERRCODE_WARNING,
                "If it has, call setval here.",
                "sequence {} is ahead of the provider's, which may have wrapped around",
                here.name
            );
            report::ereport(PgLogLevel::WARNING, warning);
        }
        return Ok(None);
    }
    let last_value = next + (behind - 1) / step.abs() * step;
    let is_unused = margin == 0 && !theirs.is_called && theirs.last_value == there.start;
    match i64::try_from(last_value) {
        Ok(value) if (here.min..=here.max).contains(&value) => Ok(Some(value)),
        _ if is_unused => Ok(None),
        _ => Err(failure!(
            ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE,
            "Widen it with ALTER SEQUENCE. No sequence has been moved.",
            "the provider's value {} is out of bounds for sequence {} ({}..{})",
            theirs.last_value,
            here.name,
            here.min,
            here.max
        )),
    }
}

/// Returns 0 if a local session has taken the sequence that far meanwhile, and else 1.
fn advance(here: &Feeder, last_value: i64) -> Result<u64> {
    let sql = format!(
        "SELECT setval($1, $2) FROM {}
         WHERE ($2::numeric - last_value) * $3 > 0 OR ($2 = last_value AND NOT is_called)",
        here.name
    );
    let sequence = Oid::from(here.sequence);
    catalog::with_safe_names(|| {
        spi::run(&sql, &[&sequence, &last_value, &here.increment], Plan::Once)
    })
}
