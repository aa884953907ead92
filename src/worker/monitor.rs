//! Asking the provider, now and then, what the stream does not say: how much WAL it has, and
//! whether the publications are still there.

use std::time::{Duration, Instant};

use pgrx::PgSqlErrorCode::ERRCODE_UNDEFINED_OBJECT;

use super::apply::Stream;
use crate::catalog::conflicts;
use crate::catalog::subscription::{Purpose, Subscription};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::process;
use crate::pg::transaction::transaction;
use crate::provider::ProviderStatus;
use crate::provider::slot::Slot;
use crate::shmem::Shared;

/// As often as monitoring systems commonly scrape.
const PROBE_INTERVAL: Duration = Duration::from_secs(15);
/// The stream waits meanwhile, so a slow answer is given up.
const PROBE_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct ProviderMonitor {
    shared: Shared,
    is_awaited: bool,
    probed_at: Instant,
    /// How far we had come at the last probe.
    probed_lsn: Lsn,
}

impl ProviderMonitor {
    pub(super) fn new(shared: Shared) -> Self {
        ProviderMonitor {
            shared,
            is_awaited: false,
            probed_at: Instant::now(),
            probed_lsn: Lsn::ZERO,
        }
    }

    /// Whether the provider's commits may be waiting for our word.
    pub(super) fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub(super) fn note(&mut self, status: &ProviderStatus, slot: Option<&Slot>) {
        let restart = slot.and_then(|slot| slot.restart);
        self.shared
            .statistics()
            .note_provider(status.position, restart);
        self.is_awaited = status.has_synchronous_standbys;
        self.probed_at = Instant::now();
    }

    pub(super) fn probe_if_due(
        &mut self,
        subscription: &Subscription,
        stream: &mut Stream,
    ) -> Result<()> {
        if self.probed_at.elapsed() < PROBE_INTERVAL {
            return Ok(());
        }
        self.probed_at = Instant::now();
        while transaction(|| conflicts::prune(subscription.id))? {
            stream.keep_alive();
        }
        process::report_statistics(true);
        // A provider that has written nothing has nothing new to say.
        if std::mem::replace(&mut self.probed_lsn, stream.applied()) == stream.applied() {
            return Ok(());
        }
        match self.probe(subscription) {
            Ok(()) if subscription.options.follow_schema => stream.refresh_schema(),
            Err(missing) if missing.sqlstate() == ERRCODE_UNDEFINED_OBJECT => Err(missing),
            // The stream does not depend on this, so having no connection to spare is no error.
            Ok(()) | Err(_) => Ok(()),
        }
    }

    fn probe(&mut self, subscription: &Subscription) -> Result<()> {
        let mut provider =
            subscription.connect_with_patience(Purpose::Probe, Some(PROBE_PATIENCE))?;
        let status = provider.status()?;
        self.note(&status, provider.slot(&subscription.slot_name)?.as_ref());
        provider.require_publications(&subscription.publications)
    }
}
