//! Without `follow_schema`, what a refresh would change: the tables that have joined or left the
//! publications, or were made again. A probe looks, and `inflow.health` shows what it found.

use crate::catalog::layout::Gap;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::ddl;
use crate::error::{Result, failure};
use crate::error_class::ErrorClass;
use crate::mapping;
use crate::pg::transaction::transaction;
use crate::provider::{Provider, usual_patience};
use crate::relmap::pair_by_local_name;
use crate::shmem::Shared;

const MOST_NAMED: usize = 3;

/// `generation` is the catalog's, from before `subscription` was read.
pub(super) fn look(
    shared: Shared,
    subscription: &Subscription,
    provider: &mut Provider,
    generation: u64,
) -> Result<()> {
    let view = shared.statistics().provider();
    let fingerprint = provider.published_fingerprint(&subscription.publications)?;
    if view.knows_strays(generation, fingerprint) {
        return Ok(());
    }
    provider.set_patience(usual_patience());
    let (problems, fingerprint) = match problems(subscription, provider) {
        Ok(problems) => (problems, Some(fingerprint)),
        // The provider has just answered, so this is no silence. The next probe tries again.
        Err(error) if !ErrorClass::of(error.sqlstate()).is_lasting() => return Ok(()),
        // A refresh would fail in the same way.
        Err(error) => {
            let report = error.into_report();
            let hint = report.hint.unwrap_or_default();
            (vec![format!("{}. {hint}", report.message)], None)
        }
    };
    for (place, slot) in view.strays.iter().enumerate() {
        match problems.get(place) {
            Some(problem) => slot.set(&failure!(ERRCODE_WARNING, "", "{problem}").into_report()),
            None => slot.clear(),
        }
    }
    view.note_strays_known(generation, fingerprint);
    Ok(())
}

fn problems(subscription: &Subscription, provider: &mut Provider) -> Result<Vec<String>> {
    // Ours are read first, so that one which a refresh adds meanwhile does not seem to have left.
    let mut known = transaction(|| tables::load(subscription.id))?;
    known.retain(|it| it.remote_layout.left_at.is_none());
    provider.require_publications(&subscription.publications)?;
    let published = mapping::published_tables(subscription, provider)?;
    let (pairs, left) = transaction(|| pair_by_local_name(known, &published))?;
    let (mut new, mut remade, mut gaps) = (Vec::new(), Vec::new(), Vec::new());
    for (table, remote) in pairs.iter().zip(&published) {
        match table {
            None => new.push(remote.raw().label()),
            Some(table) if table.is_remade_as(remote, false) => remade.push(table.label()),
            Some(table) if table.remote_layout.gap == Some(Gap::Open) => {
                gaps.push((table, Gap::Closed))
            }
            Some(_) => {}
        }
    }
    gaps.extend(left.iter().map(|table| (table, Gap::Open)));
    gaps.retain(|&(table, gap)| {
        table.state == TableState::Ready && table.remote_layout.gap != Some(gap)
    });
    if !gaps.is_empty() {
        transaction(|| save(subscription, &gaps))?;
    }
    let findings = [
        (
            "published tables are not subscribed, and their changes are passed over",
            new,
        ),
        (
            "subscribed tables are no longer published, or dropped here",
            left.iter().map(Table::label).collect(),
        ),
        (
            "tables were made again on the provider, or have traded names",
            remade,
        ),
    ];
    let findings = findings
        .into_iter()
        .filter(|(_, tables)| !tables.is_empty());
    Ok(findings
        .map(|(problem, tables)| format!("{problem}: {}", name_some(&tables)))
        .collect())
}

fn save(subscription: &Subscription, gaps: &[(&Table, Gap)]) -> Result<()> {
    Subscription::lock(subscription.id)?;
    // With other publications, what we have seen says nothing.
    if Subscription::by_id(subscription.id)?.as_ref() != Some(subscription) {
        return Ok(());
    }
    for &(table, gap) in gaps {
        if let Some(mut table) = table.lock_if_unchanged(subscription.id)? {
            table.remote_layout.gap = Some(match gap {
                Gap::Open => gap,
                _ => ddl::gaps::closed(subscription, &table)?,
            });
            table.save_layout()?;
        }
    }
    Ok(())
}

fn name_some(tables: &[String]) -> String {
    match tables.split_at_checked(MOST_NAMED) {
        Some((named, rest)) if !rest.is_empty() => {
            format!("{} and {} more", named.join(", "), rest.len())
        }
        _ => tables.join(", "),
    }
}
