//! The positions and counts that `inflow.subscriptions` shows.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, Ordering::SeqCst};

use pgrx::pg_sys::Oid;

use super::provider_view::ProviderView;
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::provider::slot::Slot;
use crate::settings;

#[derive(Clone, Copy)]
pub enum Counter {
    Transactions,
    Inserts,
    Updates,
    Deletes,
    Conflicts,
    Errors,
    Groups,
    GroupRetries,
    Batches,
    ParallelGroups,
}

impl Counter {
    /// In the order of the columns of `inflow.worker_status`.
    pub const ALL: [Counter; 10] = [
        Counter::Transactions,
        Counter::Inserts,
        Counter::Updates,
        Counter::Deletes,
        Counter::Conflicts,
        Counter::Errors,
        Counter::Groups,
        Counter::GroupRetries,
        Counter::Batches,
        Counter::ParallelGroups,
    ];
}

/// Why the worker has chosen the text format.
#[derive(Clone, Copy)]
pub enum TextCause {
    /// A prepared transaction may have to be stored at any time.
    TwoPhase,
    /// The quarantine or a backlog holds changes.
    Stored,
    Unsendable,
    OldProvider,
    /// Expressions take their inputs as text.
    Mapping,
    /// A column of this local table is not known to fit binary.
    Table(Oid),
}

/// A figure that is older than this, in microseconds, is shown as unknown. It is as often as
/// monitoring systems commonly scrape. A longer `inflow.probe_interval` stretches it.
const FRESH_FOR: i64 = 15_000_000;

pub(super) fn is_fresh(noted_at: &AtomicI64) -> bool {
    let interval = settings::probe_interval().unwrap_or_default().as_micros() as i64;
    server::now().saturating_sub(noted_at.load(SeqCst)) <= FRESH_FOR.max(interval + interval / 2)
}

/// A position that may be unknown. No record of a WAL is at 0, so that stands for it.
#[derive(Default)]
pub(super) struct AtomicLsn(AtomicU64);

impl AtomicLsn {
    pub(super) fn get(&self) -> Option<Lsn> {
        Some(self.0.load(SeqCst).into()).filter(|&lsn| lsn != Lsn::ZERO)
    }

    pub(super) fn set(&self, lsn: Option<Lsn>) {
        self.0.store(lsn.unwrap_or_default().into(), SeqCst);
    }

    fn advance(&self, lsn: Lsn) {
        self.0.fetch_max(lsn.into(), SeqCst);
    }
}

#[derive(Default)]
pub struct Statistics {
    streaming: AtomicBool,
    received: AtomicLsn,
    applied: AtomicLsn,
    provider: ProviderView,
    /// When nothing was last found to wait, or 0 for never.
    idle_at: AtomicI64,
    /// The commit time of the oldest transaction that is known and not applied, or 0 for none.
    behind_since: AtomicI64,
    /// A table's OID, or a number too small to be one.
    text_cause: AtomicU32,
    /// How many of its parallel apply workers could not be had.
    missing_workers: AtomicU32,
    counters: [AtomicU64; Counter::ALL.len()],
}

impl Statistics {
    pub(super) fn reset(&self) {
        self.forget_positions();
        self.set_streaming(false);
        self.set_text_cause(None);
        self.reset_counts();
    }

    pub fn reset_counts(&self) {
        for counter in &self.counters {
            counter.store(0, SeqCst);
        }
    }

    /// For a subscription that starts over, perhaps on a provider whose WAL is shorter.
    pub fn forget_positions(&self) {
        self.received.set(None);
        self.applied.set(None);
        self.provider.forget();
        self.idle_at.store(0, SeqCst);
        self.behind_since.store(0, SeqCst);
    }

    pub fn is_streaming(&self) -> bool {
        self.streaming.load(SeqCst)
    }

    pub fn set_streaming(&self, streaming: bool) {
        self.streaming.store(streaming, SeqCst);
    }

    pub fn missing_workers(&self) -> u32 {
        self.missing_workers.load(SeqCst)
    }

    pub fn set_missing_workers(&self, count: u32) {
        self.missing_workers.store(count, SeqCst);
    }

    pub fn text_cause(&self) -> Option<TextCause> {
        match self.text_cause.load(SeqCst) {
            0 => None,
            1 => Some(TextCause::TwoPhase),
            2 => Some(TextCause::Stored),
            3 => Some(TextCause::Unsendable),
            4 => Some(TextCause::OldProvider),
            5 => Some(TextCause::Mapping),
            table => Some(TextCause::Table(table.into())),
        }
    }

    pub fn set_text_cause(&self, cause: Option<TextCause>) {
        let number = match cause {
            None => 0,
            Some(TextCause::TwoPhase) => 1,
            Some(TextCause::Stored) => 2,
            Some(TextCause::Unsendable) => 3,
            Some(TextCause::OldProvider) => 4,
            Some(TextCause::Mapping) => 5,
            Some(TextCause::Table(table)) => table.to_u32(),
        };
        self.text_cause.store(number, SeqCst);
    }

    pub fn received(&self) -> Option<Lsn> {
        self.received.get()
    }

    pub fn applied(&self) -> Option<Lsn> {
        self.applied.get()
    }

    pub fn provider(&self) -> &ProviderView {
        &self.provider
    }

    /// In microseconds. While no transaction is known to wait and nothing streams, it is the time
    /// since we were last current, as long as the provider answers.
    pub fn lag(&self) -> Option<i64> {
        let age = |since: i64| server::now().saturating_sub(since).max(0);
        match self.behind_since.load(SeqCst) {
            0 if self.is_streaming() && is_fresh(&self.idle_at) => Some(0),
            0 if Some(self.provider.end()?) <= self.applied() => Some(0),
            0 => Some(self.idle_at.load(SeqCst))
                .filter(|&time| time != 0)
                .map(age),
            since => Some(age(since)),
        }
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(SeqCst)
    }

    pub fn add(&self, counter: Counter, amount: u64) {
        if amount > 0 {
            self.counters[counter as usize].fetch_add(amount, SeqCst);
        }
    }

    /// The transaction that committed at this position and time is the next to be applied.
    pub fn note_pending(&self, lsn: Lsn, committed_at: i64) {
        self.behind_since.store(committed_at, SeqCst);
        self.received.advance(lsn);
    }

    /// All that has arrived is applied.
    pub fn note_idle(&self) {
        self.idle_at.store(server::now(), SeqCst);
        self.behind_since.store(0, SeqCst);
    }

    pub fn note_applied(&self, lsn: Lsn) {
        self.received.advance(lsn);
        self.applied.advance(lsn);
    }

    pub fn note_provider(&self, end: Lsn, slot: Option<&Slot>) {
        self.provider.note(end, slot, self.applied());
        if Some(end) <= self.applied() {
            self.note_idle();
        }
    }
}
