//! Making sure that the provider's history is the one that we have followed.
//!
//! A provider streams from whatever position it is given. One that was restored, or promoted too
//! early, has other transactions at the positions that we have passed, and would skip them.

use crate::catalog::provider_record::{Kinship, ProviderRecord};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables;
use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::origin::ReplicationOrigin;
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::provider::Provider;

/// Fails unless the provider's WAL holds all that we have. Returns what to remember of the provider
/// if its slot proves usable.
pub(super) fn check(
    subscription: &Subscription,
    origin: &ReplicationOrigin,
    provider: &mut Provider,
) -> Result<ProviderRecord> {
    let id = subscription.id;
    let (mut record, kinship, copied_to) = transaction(|| {
        let record = ProviderRecord::load_or_learn(subscription, provider)?;
        let kinship = record.recognize(subscription, provider)?;
        let copies = tables::load(id)?
            .into_iter()
            .map(|table| table.copied_at_lsn);
        Ok((record, kinship, copies.max().unwrap_or_default()))
    })?;
    let position = origin.progress(true)?;
    let reach = position.max(copied_to);
    let lost = |problem: String| lost_history(&problem, reach);
    let short = |end: Lsn| lost(format!("had WAL only up to {end}"));
    if let Some(end) = record.rewound_to {
        return Err(short(end));
    }
    let slot = provider.slot(&subscription.slot_name)?;
    let confirmed = slot.and_then(|slot| slot.confirmed.filter(|_| slot.fits));
    if kinship == Kinship::Upgraded {
        // pg_upgrade takes a slot along only if it has nothing left to send, and makes it anew
        // past the end of the old WAL.
        let Some(start) = confirmed.filter(|&start| start >= reach) else {
            return Err(record.stranger(subscription, provider));
        };
        transaction(|| origin.advance(start))?;
        subscription.log(format_args!("follows its upgraded provider from {start}"));
        return Ok(ProviderRecord::new(provider));
    }
    let (known, seen) = (record.identity.clone(), provider.identity().clone());
    if seen.timeline != known.timeline {
        let timeline = known.timeline;
        let Some(fork) = provider.end_of_timeline(timeline)? else {
            return Err(lost(format!("does not descend from timeline {timeline}")));
        };
        let has_followed = known.is_standby && confirmed > Some(fork);
        if fork < reach && !has_followed {
            return Err(lost(format!("has left timeline {timeline} at {fork}")));
        }
    }
    let end = provider.status()?.position;
    if end < reach {
        // A standby may only be late in replaying the same history.
        if !seen.is_standby {
            record.rewound_to = Some(end);
            transaction(|| record.save(id))?;
            server::flush_last_commit();
        }
        return Err(short(end));
    }
    record.identity = seen;
    Ok(record)
}

fn lost_history(problem: &str, reach: Lsn) -> Error {
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "It was restored or promoted without changes that are applied here. Start over with \
         inflow.restart_subscription.",
        "the provider {problem}, while this database has its changes up to {reach}"
    )
}
