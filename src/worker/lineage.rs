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
use crate::provider::{Provider, ProviderStatus};

/// How far this database has the provider's changes.
struct Reach {
    streamed: Lsn,
    /// A copy may be ahead of the stream.
    furthest: Lsn,
}

impl Reach {
    fn of(subscription: i64, origin: &ReplicationOrigin) -> Result<Self> {
        let streamed = origin.progress(true)?;
        let tables = tables::load(subscription)?;
        let copies = tables.iter().map(|table| table.copied_at_lsn);
        let furthest = copies.fold(streamed, Lsn::max);
        Ok(Reach { streamed, furthest })
    }
}

/// How the provider's history leaves the one that we have followed.
enum Divergence {
    /// It never was on this timeline of ours.
    Unrelated(u32),
    Forked(u32, Lsn),
    /// Its WAL has ended here, in what may be the same timeline.
    Short(Lsn),
}

impl Divergence {
    fn into_error(self, reach: &Reach) -> Error {
        let problem = match self {
            Divergence::Unrelated(timeline) => format!("does not descend from timeline {timeline}"),
            Divergence::Forked(timeline, at) => format!("has left timeline {timeline} at {at}"),
            Divergence::Short(end) => format!("had WAL only up to {end}"),
        };
        failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "It was restored or promoted without changes that are applied here. Start over with \
             inflow.restart_subscription.",
            "the provider {problem}, while this database has its changes up to {}",
            reach.furthest
        )
    }
}

/// Fails unless the provider's WAL holds all that we have. Returns what to remember of the provider
/// if its slot proves usable.
pub(super) fn check(
    subscription: &Subscription,
    origin: &ReplicationOrigin,
    provider: &mut Provider,
) -> Result<ProviderRecord> {
    let id = subscription.id;
    let (mut record, kinship, reach) = transaction(|| {
        let record = ProviderRecord::load_or_learn(subscription, provider)?;
        let kinship = record.recognize(subscription, provider)?;
        Ok((record, kinship, Reach::of(id, origin)?))
    })?;
    if let Some(end) = record.rewound_to {
        return Err(Divergence::Short(end).into_error(&reach));
    }
    let (status, confirmed) = (provider.status()?, confirmed(subscription, provider)?);
    if kinship == Kinship::Upgraded {
        // pg_upgrade takes a slot along only if it has nothing left to send, and makes it anew
        // past the end of the old WAL.
        let Some(start) = confirmed.filter(|&start| start >= reach.furthest) else {
            return Err(record.stranger(subscription, provider));
        };
        transaction(|| origin.advance(start))?;
        subscription.log(format_args!("follows its upgraded provider from {start}"));
        record = ProviderRecord::new(provider);
    } else if let Some(found) = divergence(&record, &reach, confirmed, &status, provider)? {
        // A standby may only be late in replaying the same history.
        if let (Divergence::Short(end), false) = (&found, provider.identity().is_standby) {
            record.rewound_to = Some(*end);
            transaction(|| record.save(id))?;
            server::flush_last_commit();
        }
        return Err(found.into_error(&reach));
    }
    record.identity = provider.identity().clone();
    record.started_at = Some(status.started_at);
    Ok(record)
}

/// Whether the OIDs that we know still stand for the same tables. A provider that was restored
/// gives some of them out again.
pub fn keeps_oids(subscription: &Subscription, provider: &mut Provider) -> Result<bool> {
    let id = subscription.id;
    let (Some(record), Some(origin)) = (ProviderRecord::load(id)?, subscription.origin()?) else {
        return Ok(false);
    };
    if record.rewound_to.is_some() || !record.identity.is_same_database(provider.identity()) {
        return Ok(false);
    }
    let (status, confirmed) = (provider.status()?, confirmed(subscription, provider)?);
    let reach = Reach::of(id, &origin)?;
    Ok(divergence(&record, &reach, confirmed, &status, provider)?.is_none())
}

fn confirmed(subscription: &Subscription, provider: &mut Provider) -> Result<Option<Lsn>> {
    let slot = provider.slot(&subscription.slot_name)?;
    Ok(slot.and_then(|slot| slot.confirmed.filter(|_| slot.fits)))
}

/// For a provider that has the system identifier and the database that we know.
fn divergence(
    record: &ProviderRecord,
    reach: &Reach,
    confirmed: Option<Lsn>,
    status: &ProviderStatus,
    provider: &mut Provider,
) -> Result<Option<Divergence>> {
    let (known, seen) = (&record.identity, provider.identity().clone());
    if seen.timeline != known.timeline {
        let Some(fork) = provider.end_of_timeline(known.timeline)? else {
            return Ok(Some(Divergence::Unrelated(known.timeline)));
        };
        let has_followed = known.is_standby && confirmed > Some(fork);
        if fork < reach.furthest && !has_followed {
            return Ok(Some(Divergence::Forked(known.timeline, fork)));
        }
    }
    if status.position < reach.furthest {
        return Ok(Some(Divergence::Short(status.position)));
    }
    // A primary starts with a checkpoint at the end of its WAL, which lies past all that it has
    // streamed before. An earlier one shows a restore even when the WAL has since grown again.
    let has_restarted = record.started_at.is_some_and(|at| at != status.started_at);
    if has_restarted && seen.timeline == known.timeline && !seen.is_standby && !known.is_standby {
        let checkpoint = provider.last_checkpoint()?;
        let too_early = checkpoint.filter(|&at| at < reach.streamed);
        return Ok(too_early.map(Divergence::Short));
    }
    Ok(None)
}
