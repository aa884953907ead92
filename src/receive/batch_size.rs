//! How much WAL the next batch is to cover, and when the stream would do better. Plain Rust.
//!
//! Each batch has the provider read its WAL again from the slot's `restart_lsn`, which moves only
//! every 15 seconds or so, and not past a transaction that is open. So small batches are wasteful.
//! But one that is larger than we can read ahead keeps the provider from starting on the next.

use crate::lsn::Lsn;

/// A batch should fit in what we read ahead.
pub(super) const READ_AHEAD: usize = 32 << 20;
const WANTED_BYTES: u64 = READ_AHEAD as u64 * 3 / 4;
/// The provider reads at most this many times a batch's own WAL again.
const MOST_REREADS: u64 = 8;
/// Sending a message by itself was measured to cost the provider about as much as reading this much
/// WAL, and storing a byte of a batch about as much as reading two.
const WAL_FOR_A_MESSAGE: u64 = 4 << 10;
const WAL_FOR_A_STORED_BYTE: u64 = 2;
/// Going back to the stream costs about as much as reading this much.
const WAL_FOR_A_SWITCH: u64 = 64 << 20;

/// Flushed WAL that ends with a page may end inside a record, and a batch that reads that one waits
/// for the next flush. So it stays this far away.
const WAL_PAGE: u64 = 8 << 10;
const LONG_RECORD: u64 = 256 << 10;

pub const CAUGHT_UP: &str = "it has nearly caught up";

/// The settings, in bytes of WAL.
#[derive(Clone, Copy)]
pub struct BatchLimits {
    /// From this backlog on, batches are used.
    pub threshold: u64,
    /// The most that one batch has the provider read.
    pub most_wal: u64,
}

/// What the last batch came to.
#[derive(Clone, Copy, Default)]
pub(super) struct Yield {
    pub(super) wal: u64,
    pub(super) messages: u64,
    pub(super) bytes: u64,
}

/// Where a slot stands, and the provider's WAL.
#[derive(Clone, Copy)]
pub struct Backlog {
    pub restart: Lsn,
    pub reached: Lsn,
    pub end_of_wal: Lsn,
}

pub(super) fn distance(from: Lsn, to: Lsn) -> u64 {
    u64::from(to).saturating_sub(from.into())
}

impl BatchLimits {
    pub fn call_for_batches(self, backlog: Backlog) -> bool {
        distance(backlog.reached, backlog.end_of_wal) >= self.threshold
            && self.next_end(backlog, None).is_ok()
    }

    /// Where the next batch is to end. The error is why there should be none, worded to follow
    /// "because".
    pub(super) fn next_end(
        self,
        backlog: Backlog,
        last: Option<Yield>,
    ) -> Result<Lsn, &'static str> {
        let is_in_a_record = u64::from(backlog.end_of_wal).is_multiple_of(WAL_PAGE);
        let left = distance(backlog.reached, backlog.end_of_wal)
            .saturating_sub(u64::from(is_in_a_record) * LONG_RECORD);
        let reread = distance(backlog.restart, backlog.reached);
        // The stream would have to read the same WAL again, so a short rest is taken too.
        if left <= self.threshold / 8 {
            return Err(CAUGHT_UP);
        }
        let wanted = match last {
            // The first is small, so that we have something to apply soon.
            None => self.threshold / 8,
            Some(last) => {
                let cost = reread + last.bytes * WAL_FOR_A_STORED_BYTE;
                if cost > last.messages * WAL_FOR_A_MESSAGE + WAL_FOR_A_SWITCH {
                    return Err("batches cost the provider more than the stream");
                }
                let fitting = last.wal.saturating_mul(WANTED_BYTES) / last.bytes.max(1);
                fitting.min(last.wal * 2)
            }
        };
        let least = (reread / MOST_REREADS).max(1);
        let room = self.most_wal.saturating_sub(reread);
        if room < least.min(left) {
            return Err("a batch would read more WAL than inflow.max_batch_wal");
        }
        let step = wanted.max(least).min(room).min(left);
        Ok((u64::from(backlog.reached) + step).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    #[test]
    fn a_batch_stops_short_of_a_record_that_may_be_flushed_in_part() {
        let limits = BatchLimits {
            threshold: 8 * MB,
            most_wal: 1024 * MB,
        };
        let backlog = Backlog {
            restart: Lsn::ZERO,
            reached: Lsn::ZERO,
            end_of_wal: (2 * MB).into(),
        };
        let last = Yield {
            wal: 2 * MB,
            messages: 1000,
            bytes: 1,
        };
        assert_eq!(
            limits.next_end(backlog, Some(last)),
            Ok((2 * MB - LONG_RECORD).into())
        );
    }

    #[test]
    #[rustfmt::skip]
    fn batches_grow_to_what_fits_and_end_when_they_do_not_pay() {
        let limits = BatchLimits { threshold: 16 * MB, most_wal: 1024 * MB };
        for (story, reread, left, last, expected) in [
            ("the first", 0, 500, None, Ok(2)),
            ("small so far", 2, 500, Some((2, 20_000, 1)), Ok(4)),
            ("too large to read ahead", 100, 500, Some((96, 900_000, 48)), Ok(48)),
            ("far from the restart", 800, 500, Some((48, 900_000, 48)), Ok(100)),
            ("the rest", 10, 3, Some((8, 80_000, 4)), Ok(3)),
            ("near the end", 10, 1, Some((8, 80_000, 4)), Err("nearly")),
            ("behind an old transaction", 1000, 500, None, Err("max_batch_wal")),
            ("another database's WAL", 128, 500, Some((64, 10, 0)), Err("cost")),
            ("large values", 32, 500, Some((32, 100, 32)), Err("cost")),
        ] {
            let backlog = Backlog {
                restart: 8.into(),
                reached: (reread * MB + 8).into(),
                end_of_wal: ((reread + left) * MB + 8).into(),
            };
            let last = last.map(|(wal, messages, bytes)| Yield { wal: wal * MB, messages, bytes: bytes * MB });
            match (limits.next_end(backlog, last), expected) {
                (Ok(end), Ok(step)) => assert_eq!(distance(backlog.reached, end), step * MB, "{story}"),
                (Err(reason), Err(word)) => assert!(reason.contains(word), "{story}: {reason}"),
                (outcome, _) => panic!("{story}: {outcome:?}"),
            }
        }
    }
}
