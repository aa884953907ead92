//! Probes: short-lived workers that ask a subscription's provider how things stand. The apply worker
//! asks too, but not while it waits for a lock, copies, fails or is disabled, which is when it matters.

use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Assignment, monitor, pin_encoding, pin_settings};
use crate::catalog::migration::Migration;
use crate::catalog::subscription::{SlotState, Subscription};
use crate::catalog::{self, tables};
use crate::error::{Result, failure};
use crate::pg::backend::process::{self, Child};
use crate::pg::transaction::transaction;
use crate::provider::Provider;
use crate::relmap::SubscribedTables;
use crate::shmem::{Shared, SharedState};
use crate::{mapping, settings};

/// One that waits for a silent provider must not hold up the rest, and each takes a background worker.
const MOST_AT_ONCE: usize = 2;
/// A probe gives up rather than keep DDL on our tables waiting behind it.
const LOCK_TIMEOUT: &str = "1s";
const MOST_NAMED: usize = 3;

/// The launcher's list of when each subscription was last probed, or first seen.
#[derive(Default)]
pub(super) struct Probing {
    probed_at: FxHashMap<(Oid, i64), Instant>,
    under_way: Vec<Child>,
}

impl Probing {
    /// Starts those that are due. Returns when to call again, unless a probe exits first.
    pub(super) fn advance(&mut self) -> Option<Duration> {
        let interval = settings::probe_interval()?;
        self.under_way.retain(|probe| !probe.has_exited());
        let key = |shared: Shared| (shared.database(), shared.id());
        let last = |shared| {
            self.probed_at
                .get(&key(shared))
                .copied()
                .unwrap_or_else(Instant::now)
        };
        let mut waiting: Vec<_> = SharedState::in_use()
            .map(|shared| (last(shared), shared))
            .collect();
        waiting.sort_by_key(|(probed_at, _)| *probed_at);
        for (probed_at, shared) in &mut waiting {
            if probed_at.elapsed() >= interval && self.under_way.len() < MOST_AT_ONCE {
                match Assignment::new(shared).start("pg_inflow probe", "inflow_probe_main") {
                    Some(probe) => self.under_way.push(probe),
                    None => note_no_worker(shared),
                }
                *probed_at = Instant::now();
            }
        }
        self.probed_at = waiting
            .iter()
            .map(|&(at, shared)| (key(shared), at))
            .collect();
        let next = self
            .probed_at
            .values()
            .map(|at| interval.saturating_sub(at.elapsed()))
            .min();
        next.filter(|_| self.under_way.len() < MOST_AT_ONCE)
    }
}

/// An apply worker that streams asks the provider by itself, and then no probe is missed.
fn note_no_worker(shared: Shared) {
    let provider = shared.statistics().provider();
    if provider.end().is_none() {
        let error = failure!(
            ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
            "",
            "no background worker is free to ask the provider; raise max_worker_processes"
        );
        provider.silence.set(&error.into_report());
    }
}

pub fn main(argument: &str) -> Result<()> {
    let assignment = Assignment::read(argument);
    let Some(shared) = assignment.shared() else {
        return Ok(());
    };
    process::connect(Some(shared.database()), Some(shared.owner()));
    pin_settings()?;
    process::pin_setting(c"lock_timeout", LOCK_TIMEOUT)?;
    // What fails before the provider is asked says nothing about the provider.
    let generation = shared.generation();
    let found = transaction(|| {
        pin_encoding()?;
        catalog::require_matching_version()?;
        Subscription::by_id(assignment.subscription)
    });
    if let Ok(Some(subscription)) = found
        && matches!(subscription.slot_state, SlotState::Ready | SlotState::Given)
        && let Err(error) = probe(shared, subscription, generation)
        && shared.id() == assignment.subscription
    {
        shared
            .statistics()
            .provider()
            .silence
            .set(&error.into_report());
    }
    Ok(())
}

fn probe(shared: Shared, subscription: Subscription, generation: u64) -> Result<()> {
    let (id, statistics) = (subscription.id, shared.statistics());
    // After a cut-over it follows nothing, and a lag would only grow.
    if transaction(|| Migration::load(id))?.is_some_and(|it| it.phase.is_after_cut_over()) {
        statistics.forget_positions();
        return Ok(());
    }
    let mut provider = monitor::connect(&subscription)?;
    let (status, slot) = (provider.status()?, provider.slot(&subscription.slot_name)?);
    // A restart may have given the subscription another slot meanwhile.
    if transaction(|| Subscription::by_id(id))?.as_ref() != Some(&subscription) {
        return Ok(());
    }
    statistics.note_provider(status.position, slot.as_ref());
    if !subscription.options.follow_schema {
        let fingerprint = provider.published_fingerprint(&subscription.publications)?;
        if !statistics.provider().knows_strays(generation, fingerprint) {
            provider.set_patience(crate::provider::usual_patience());
            look_for_strays(shared, &subscription, &mut provider)?;
            statistics
                .provider()
                .note_strays_known(generation, fingerprint);
        }
    }
    Ok(())
}

fn look_for_strays(
    shared: Shared,
    subscription: &Subscription,
    provider: &mut Provider,
) -> Result<()> {
    let published = mapping::published_tables(subscription, provider)?;
    let known = SubscribedTables::new(transaction(|| tables::load(subscription.id))?);
    let (mut new, mut remade, mut paired) = (Vec::new(), Vec::new(), FxHashSet::default());
    for remote in &published {
        let by_name = known.with_name(&remote.schema, &remote.name);
        match known.with_oid(remote.oid).or(by_name) {
            None => new.push(remote.raw().label()),
            Some(table) => {
                paired.insert(table.id);
                remade.extend(table.is_remade_as(remote, false).then(|| table.label()));
            }
        }
    }
    let left = known
        .iter()
        .filter(|it| !paired.contains(&it.id) && it.remote_layout.left_at.is_none());
    let findings = [
        (
            "published tables are not subscribed, and their changes are passed over",
            new,
        ),
        (
            "subscribed tables are no longer published, and get no changes",
            left.map(|it| it.label()).collect(),
        ),
        (
            "tables were made again on the provider, and ours differ until a refresh and inflow.resync_table",
            remade,
        ),
    ];
    for (slot, (problem, tables)) in shared.statistics().provider().strays.iter().zip(findings) {
        if tables.is_empty() {
            slot.clear();
            continue;
        }
        let mut names = tables[..tables.len().min(MOST_NAMED)].join(", ");
        if tables.len() > MOST_NAMED {
            names += &format!(" and {} more", tables.len() - MOST_NAMED);
        }
        slot.set(&failure!(ERRCODE_WARNING, "", "{problem}: {names}").into_report());
    }
    Ok(())
}
