//! Asking the provider what the stream does not say: how much WAL it has, whether the publications
//! are still there, and whether a commit waits for us.

use std::time::{Duration, Instant};

use pgrx::PgSqlErrorCode::ERRCODE_UNDEFINED_OBJECT;

use super::apply::Stream;
use super::publications;
use crate::catalog::provider_record::ProviderRecord;
use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::{conflicts, tombstones};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::process;
use crate::pg::transaction::transaction;
use crate::provider::slot::Slot;
use crate::provider::{Provider, ProviderStatus};
use crate::receive::Urgency;
use crate::shmem::Shared;
use crate::stream::Halt;

/// With its patience, a probe ends before the last one's figures are too old to be shown.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// The stream waits meanwhile, so a slow answer is given up.
const PROBE_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct ProviderMonitor {
    shared: Shared,
    is_awaited: bool,
    probed_at: Instant,
    /// How far we had come at the last probe.
    probed_lsn: Lsn,
    /// A second connection, kept only while the provider's commits may wait for us.
    lookout: Option<Provider>,
    /// The provider's transactions that were writing when we last looked.
    writers: Vec<String>,
    /// How far we had come then, and what we concluded.
    verdict: (Lsn, Urgency),
}

impl ProviderMonitor {
    pub(super) fn new(shared: Shared) -> Self {
        ProviderMonitor {
            shared,
            is_awaited: false,
            probed_at: Instant::now(),
            probed_lsn: Lsn::ZERO,
            lookout: None,
            writers: Vec::new(),
            verdict: (Lsn::ZERO, Urgency::Soon),
        }
    }

    /// Whether the provider's commits may be waiting for our word.
    pub(super) fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub(super) fn note(&mut self, status: &ProviderStatus, slot: Option<&Slot>) {
        self.shared
            .statistics()
            .note_provider(status.position, slot);
        self.is_awaited = status.has_synchronous_standbys;
        self.probed_at = Instant::now();
    }

    pub(super) fn time_until_probe(&self) -> Duration {
        PROBE_INTERVAL.saturating_sub(self.probed_at.elapsed())
    }

    /// How soon to confirm a stretch up to `position` that held nothing for us.
    ///
    /// A commit in it may wait for that. But confirming takes a commit here, and where our WAL
    /// reaches the provider, that makes the next stretch, without end. A commit that waits still
    /// holds its transaction id, so we hurry only for an id that we have not hurried for before.
    pub(super) fn urgency(&mut self, position: Lsn) -> Urgency {
        if !self.is_awaited {
            return Urgency::None;
        }
        if self.verdict.0 != position {
            let urgency = match self.lookout.as_mut().map(Provider::writing_transactions) {
                Some(Ok(writers)) => {
                    let before = std::mem::replace(&mut self.writers, writers);
                    if self.writers.is_empty() {
                        Urgency::None
                    } else if self.writers.iter().all(|xid| before.contains(xid)) {
                        Urgency::Soon
                    } else {
                        Urgency::Now
                    }
                }
                Some(Err(_)) | None => {
                    self.lookout = None;
                    Urgency::Soon
                }
            };
            self.verdict = (position, urgency);
        }
        self.verdict.1
    }

    /// Opens or closes the second connection. The stream can do without it.
    pub(super) fn post_lookout(&mut self, subscription: &Subscription) {
        if !self.is_awaited {
            self.lookout = None;
        } else if self.lookout.is_none() {
            self.lookout = connect(subscription).ok();
        }
    }

    pub(super) fn probe_if_due(
        &mut self,
        subscription: &Subscription,
        record: &ProviderRecord,
        stream: &mut Stream,
    ) -> Result<(), Halt> {
        if self.probed_at.elapsed() < PROBE_INTERVAL {
            return Ok(());
        }
        self.probed_at = Instant::now();
        while transaction(|| Ok(conflicts::prune(subscription.id)? | tombstones::prune()?))? {
            stream.keep_alive();
        }
        process::report_statistics(true);
        let slot = match self.probe(subscription) {
            Ok(slot) => slot,
            Err(missing) if missing.sqlstate() == ERRCODE_UNDEFINED_OBJECT => {
                return Err(missing.into());
            }
            // The stream does not depend on this, so having no connection to spare is no error.
            Err(_) => return Ok(()),
        };
        if let (Some(slot), Some(change)) = (&slot, record.changes.first())
            && publications::is_past(change, slot)
        {
            return Err(Halt::Reconnect("its new publications are now required"));
        }
        // A provider that has written nothing has the schema that it had.
        let has_moved =
            std::mem::replace(&mut self.probed_lsn, stream.applied()) != stream.applied();
        if has_moved && subscription.options.follow_schema {
            stream.refresh_schema()?;
        }
        Ok(())
    }

    fn probe(&mut self, subscription: &Subscription) -> Result<Option<Slot>> {
        let mut provider = match self.lookout.take() {
            Some(provider) => provider,
            None => connect(subscription)?,
        };
        let (status, slot) = (provider.status()?, provider.slot(&subscription.slot_name)?);
        self.note(&status, slot.as_ref());
        provider.require_publications(&subscription.publications)?;
        self.lookout = self.is_awaited.then_some(provider);
        Ok(slot)
    }
}

pub(super) fn connect(subscription: &Subscription) -> Result<Provider> {
    subscription.connect_with_patience(Purpose::Probe, Some(PROBE_PATIENCE))
}
