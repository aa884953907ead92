//! Probes: short-lived workers that ask a subscription's provider how things stand. The apply worker
//! asks too, but not while it waits for a lock, copies, fails or is disabled, which is when it matters.

use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::{Assignment, monitor, pin_encoding, pin_settings};
use crate::catalog::subscription::{SlotState, Subscription};
use crate::catalog::{self, tables};
use crate::error::{Result, failure};
use crate::pg::backend::process::{self, Child};
use crate::pg::transaction::transaction;
use crate::provider::Provider;
use crate::relmap::SubscribedTables;
use crate::shmem::{Shared, SharedState};
use crate::{mapping, quote, settings};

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
                self.under_way
                    .extend(Assignment::new(shared).start("pg_inflow probe", "inflow_probe_main"));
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
    let mut strays = mapping::published_tables(subscription, provider)?;
    let known = SubscribedTables::new(transaction(|| tables::load(subscription.id))?);
    strays.retain(|it| {
        known
            .with_oid(it.oid)
            .or(known.with_name(&it.schema, &it.name))
            .is_none()
    });
    let finding = &shared.statistics().provider().strays;
    if strays.is_empty() {
        finding.clear();
        return Ok(());
    }
    let mut names = quote::list(strays.iter().take(MOST_NAMED), |it| it.raw().label());
    if strays.len() > MOST_NAMED {
        names += &format!(" and {} more", strays.len() - MOST_NAMED);
    }
    let warning = failure!(
        ERRCODE_WARNING,
        "",
        "published tables are not subscribed, and their changes are passed over: {names}"
    );
    finding.set(&warning.into_report());
    Ok(())
}
