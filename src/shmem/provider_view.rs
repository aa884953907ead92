//! What the provider last said of its WAL and of our slot, and what a probe has found wrong.

use std::sync::atomic::{AtomicI64, AtomicU8, AtomicU64, Ordering::SeqCst};

use super::failure::FailureSlot;
use super::statistics::{AtomicLsn, is_fresh};
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::provider::slot::Slot;

/// The words of `pg_replication_slots.wal_status`, and one of ours.
const WAL_STATUSES: [&str; 5] = ["reserved", "extended", "unreserved", "lost", "missing"];
/// Two looks that are closer than this, in microseconds, say little of a rate.
const LEAST_SAMPLE: i64 = 1_000_000;

#[derive(Default)]
pub struct ProviderView {
    /// In microseconds since 2000, or 0 for never.
    asked_at: AtomicI64,
    end: AtomicLsn,
    slot_restart: AtomicLsn,
    /// A place in `WAL_STATUSES` counted from 1, or 0 if it is not known.
    wal_status: AtomicU8,
    /// `i64::MIN` if there is no limit.
    safe_wal_size: AtomicI64,
    /// An earlier look's time and distance, and the bytes a second by which that has shrunk since.
    sampled_at: AtomicI64,
    sampled_gap: AtomicU64,
    closing_rate: AtomicU64,
    /// Why the last probe got no answer.
    pub silence: FailureSlot,
    /// How the subscribed tables differ from the published ones.
    pub strays: [FailureSlot; 3],
    /// The catalog's generation and the publications' fingerprint for which `strays` holds.
    strays_generation: AtomicU64,
    strays_fingerprint: AtomicI64,
}

impl ProviderView {
    pub(super) fn forget(&self) {
        self.asked_at.store(0, SeqCst);
        self.sampled_at.store(0, SeqCst);
        self.silence.clear();
        self.strays.iter().for_each(FailureSlot::clear);
    }

    /// `slot` is `None` if the provider has none of that name.
    pub(super) fn note(&self, end: Lsn, slot: Option<&Slot>, applied: Option<Lsn>) {
        let now = server::now();
        let status = slot.map_or(Some("missing"), |it| it.wal_status.as_deref());
        let place = WAL_STATUSES.iter().position(|&word| Some(word) == status);
        self.wal_status
            .store(place.map_or(0, |place| place as u8 + 1), SeqCst);
        self.safe_wal_size.store(
            slot.and_then(|it| it.safe_wal_size).unwrap_or(i64::MIN),
            SeqCst,
        );
        self.slot_restart.set(slot.and_then(|it| it.restart));
        self.end.set(Some(end));
        self.asked_at.store(now, SeqCst);
        self.silence.clear();

        let elapsed = now - self.sampled_at.load(SeqCst);
        if let Some(applied) = applied.filter(|_| elapsed >= LEAST_SAMPLE) {
            let gap = u64::from(end).saturating_sub(applied.into());
            let closed = self.sampled_gap.swap(gap, SeqCst).saturating_sub(gap);
            self.closing_rate
                .store((closed as f64 * 1e6 / elapsed as f64) as u64, SeqCst);
            self.sampled_at.store(now, SeqCst);
        }
    }

    pub fn asked_at(&self) -> Option<i64> {
        Some(self.asked_at.load(SeqCst)).filter(|&time| time != 0)
    }

    fn if_fresh<T>(&self, figure: Option<T>) -> Option<T> {
        figure.filter(|_| is_fresh(&self.asked_at))
    }

    pub fn end(&self) -> Option<Lsn> {
        self.if_fresh(self.end.get())
    }

    /// How much WAL the slot holds on the provider.
    pub fn retained_bytes(&self) -> Option<u64> {
        Some(u64::from(self.end()?).saturating_sub(self.slot_restart.get()?.into()))
    }

    pub fn wal_status(&self) -> Option<&'static str> {
        let place = usize::from(self.wal_status.load(SeqCst)).checked_sub(1)?;
        self.if_fresh(WAL_STATUSES.get(place).copied())
    }

    pub fn safe_wal_size(&self) -> Option<i64> {
        self.if_fresh(Some(self.safe_wal_size.load(SeqCst)).filter(|&size| size != i64::MIN))
    }

    /// `None` unless we are catching up.
    pub fn closing_rate(&self) -> Option<u64> {
        self.if_fresh(Some(self.closing_rate.load(SeqCst)).filter(|&rate| rate > 0))
    }

    pub fn strays_hold_for(&self, generation: u64) -> bool {
        self.strays_generation.load(SeqCst) == generation
    }

    pub fn knows_strays(&self, generation: u64, fingerprint: i64) -> bool {
        self.strays_hold_for(generation) && self.strays_fingerprint.load(SeqCst) == fingerprint
    }

    /// With no fingerprint, the next probe looks again.
    pub fn note_strays_known(&self, generation: u64, fingerprint: Option<i64>) {
        self.strays_fingerprint
            .store(fingerprint.unwrap_or(i64::MIN), SeqCst);
        self.strays_generation.store(generation, SeqCst);
    }
}
