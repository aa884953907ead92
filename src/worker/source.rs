//! Choosing between the stream and batches.

use std::time::{Duration, Instant};

use super::monitor;
use crate::catalog::provider_record::ProviderRecord;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::lsn::Lsn;
use crate::protocol::frame::{Frame, Status};
use crate::provider::slot::Slot;
use crate::provider::{Capability, ProviderStatus};
use crate::receive::{Backlog, BatchLimits, Batches, ChangeSource, ChangeStream};
use crate::settings;

/// After batches have ended, the stream gets this long. That doubles each time that they end early.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// Asking the provider holds the stream up for some round trips.
const UNSUITED_PAUSE: Duration = Duration::from_secs(5);

pub(super) enum Source {
    Stream(Box<ChangeStream>),
    Batches(Box<Batches>),
}

impl Source {
    pub(super) fn batches(&mut self) -> Option<&mut Batches> {
        match self {
            Source::Stream(_) => None,
            Source::Batches(batches) => Some(batches),
        }
    }
}

macro_rules! either {
    ($source:expr, $it:ident => $call:expr) => {
        match $source {
            Source::Stream($it) => $call,
            Source::Batches($it) => $call,
        }
    };
}

impl ChangeSource for Source {
    #[inline]
    fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        either!(self, it => it.next_frame())
    }

    fn wait(&mut self, limit: Duration, status: Status) -> Result<()> {
        either!(self, it => it.wait(limit, status))
    }

    fn send_status(&mut self, status: Status) {
        either!(self, it => it.send_status(status))
    }

    fn status_interval(&self) -> Duration {
        either!(self, it => it.status_interval())
    }

    fn bulk_read_ahead(&self) -> Option<usize> {
        either!(self, it => it.bulk_read_ahead())
    }
}

/// Says when to use batches, and keeps a worker from switching back and forth.
pub(super) struct Batching {
    not_before: Instant,
    pause: Duration,
}

impl Batching {
    pub(super) fn new() -> Self {
        Batching {
            not_before: Instant::now(),
            pause: SHORTEST_PAUSE,
        }
    }

    pub(super) fn limits() -> BatchLimits {
        BatchLimits {
            threshold: settings::batch_threshold_bytes(),
            most_wal: settings::max_batch_wal_bytes(),
        }
    }

    /// Whether the provider's state is all that is left to ask about.
    pub(super) fn is_possible(&self, subscription: &Subscription, record: &ProviderRecord) -> bool {
        // A slot's copy neither decodes prepared transactions nor waits for the provider's standbys,
        // and a batch cannot overlook a publication that is young.
        let options = &subscription.options;
        !(options.two_phase || options.failover || options.streaming)
            && record.changes.is_empty()
            && Capability::Batches.is_in(record.identity.major)
            && settings::fast_paths()
            && settings::max_batch_wal_bytes() > 0
            && Instant::now() >= self.not_before
    }

    /// We have all changes up to `reached`.
    pub(super) fn suits(status: &ProviderStatus, slot: &Slot, reached: Lsn) -> bool {
        let backlog = slot.restart.map(|restart| Backlog {
            restart,
            reached,
            end_of_wal: status.position,
        });
        // One slot is left for a table's copy, or for somebody else.
        status.free_slots >= 2
            && !status.may_list_us
            && backlog.is_some_and(|backlog| Self::limits().call_for_batches(backlog))
    }

    /// Asks the provider over a connection of its own. With none to spare, the answer is no.
    pub(super) fn would_suit(subscription: &Subscription, reached: Lsn) -> bool {
        let ask = || -> Result<bool> {
            let mut provider = monitor::connect(subscription)?;
            let (status, slot) = (provider.status()?, provider.slot(&subscription.slot_name)?);
            Ok(slot.is_some_and(|slot| Self::suits(&status, &slot, reached)))
        };
        ask().unwrap_or(false)
    }

    /// The provider is not to be asked again at once.
    pub(super) fn note_unsuited(&mut self) {
        self.not_before = Instant::now() + UNSUITED_PAUSE;
    }

    pub(super) fn note_ended(&mut self, has_caught_up: bool) {
        self.pause = if has_caught_up {
            SHORTEST_PAUSE
        } else {
            (self.pause * 2).min(LONGEST_PAUSE)
        };
        self.not_before = Instant::now() + self.pause;
    }
}
