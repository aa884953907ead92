//! Probes: short-lived workers that ask a subscription's provider how things stand. The apply worker
//! asks too, but not while it waits for a lock, copies, fails or is disabled, which is when it matters.

use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::{Assignment, monitor, pin_encoding, pin_settings, strays};
use crate::catalog;
use crate::catalog::migration::Migration;
use crate::catalog::subscription::{SlotState, Subscription};
use crate::error::{Result, failure};
use crate::pg::backend::process::{self, Child};
use crate::pg::transaction::transaction;
use crate::settings;
use crate::shmem::{Shared, SharedState};

/// One that waits for a silent provider must not hold up the rest, and each takes a background worker.
const MOST_AT_ONCE: usize = 2;
/// A probe gives up rather than keep DDL on our tables waiting behind it.
const LOCK_TIMEOUT: &str = "1s";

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
        let mut awaits_exit = false;
        for (probed_at, shared) in &mut waiting {
            if probed_at.elapsed() >= interval && self.under_way.len() < MOST_AT_ONCE {
                match Assignment::new(shared).start("pg_inflow probe", "inflow_probe_main") {
                    Some(probe) => self.under_way.push(probe),
                    None => {
                        note_no_worker(shared);
                        // It keeps its place, or those ahead of it would take the last worker every time.
                        if !self.under_way.is_empty() {
                            awaits_exit = true;
                            continue;
                        }
                    }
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
        next.filter(|_| !awaits_exit && self.under_way.len() < MOST_AT_ONCE)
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
        strays::look(shared, &subscription, &mut provider, generation)?;
    }
    Ok(())
}
