//! Feedback: which position the provider may be told is flushed here.
//!
//! The provider frees its WAL up to that position for good, and never again sends what lies before
//! it. The hazard is to confirm a transaction whose local commit a crash then undoes: it would be
//! lost in silence. So a position is confirmed only once a local commit that holds it is flushed.
//!
//! That goes for stretches with no change for us too, which get an empty commit. The slot is thus
//! never ahead of the origin, and one that is ahead proves a gap.

use std::collections::VecDeque;
use std::time::Duration;

use crate::lsn::Lsn;
use crate::protocol::frame::Status;

/// How soon a stretch with no change should be confirmed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    None,
    /// Someone may be waiting for it.
    Soon,
    Now,
}

pub struct Feedback {
    status: Status,
    /// The end of the local commit that holds `status.flushed`.
    flushed_by: Lsn,
    /// The position in the origin.
    recorded: Lsn,
    /// Recorded positions, each with the end of its local commit.
    unflushed: VecDeque<(Lsn, Lsn)>,
}

impl Feedback {
    pub fn starting_at(position: Lsn) -> Self {
        let status = Status {
            received: position,
            flushed: position,
            applied: position,
        };
        Feedback {
            status,
            flushed_by: Lsn::ZERO,
            recorded: position,
            unflushed: VecDeque::new(),
        }
    }

    pub fn applied(&self) -> Lsn {
        self.status.applied
    }

    pub fn recorded(&self) -> Lsn {
        self.recorded
    }

    /// All that the provider sent before `position` is committed here.
    pub fn caught_up(&mut self, position: Lsn) {
        self.status.received = self.status.received.max(position);
        self.status.applied = self.status.applied.max(position);
    }

    pub fn committed(&mut self, position: Lsn, local_end: Lsn) {
        self.caught_up(position);
        if position > self.recorded {
            self.recorded = position;
            self.unflushed.push_back((position, local_end));
        }
    }

    pub fn flushed_by(&self) -> Lsn {
        self.flushed_by
    }

    pub fn awaits_flush(&self) -> bool {
        !self.unflushed.is_empty()
    }

    pub fn status(&mut self, flushed_here: Lsn) -> Status {
        while let Some((position, local_end)) = self
            .unflushed
            .pop_front_if(|(_, local_end)| *local_end <= flushed_here)
        {
            self.status.flushed = position;
            self.flushed_by = local_end;
        }
        self.status
    }

    /// Whether to spend a commit on a stretch with no change. Where our own WAL reaches the
    /// provider, each such commit makes another stretch, so small ones wait.
    pub fn should_record(&self, since_last_commit: Duration, urgency: Urgency) -> bool {
        let gap = u64::from(self.status.applied) - u64::from(self.recorded);
        let milliseconds = match urgency {
            Urgency::Now => 0,
            Urgency::Soon => 200,
            Urgency::None if gap >= 1 << 20 => 1000,
            Urgency::None => 10_000,
        };
        gap > 0 && since_last_commit >= Duration::from_millis(milliseconds)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn flushed_is_exactly_the_last_durable_commit(steps in prop::collection::vec((0..4u8, 1..100u64), 0..60)) {
            let mut progress = Feedback::starting_at(Lsn::ZERO);
            let (mut remote, mut local, mut flushed, mut commits) = (0, 0, 0, vec![(0, 0)]);
            for (kind, amount) in steps {
                remote += amount;
                match kind {
                    0 | 1 => progress.caught_up(remote.into()),
                    2 => {
                        local += amount;
                        commits.push((remote, local));
                        progress.committed(remote.into(), local.into());
                    }
                    _ => flushed = (flushed + amount).min(local),
                }
                let durable = commits.iter().rfind(|(_, end)| *end <= flushed).unwrap().0;
                prop_assert_eq!(progress.status(flushed.into()).flushed, durable.into());
            }
        }
    }

    #[test]
    fn a_small_idle_stretch_waits_unless_the_provider_does() {
        let mut progress = Feedback::starting_at(100.into());
        assert!(!progress.should_record(Duration::MAX, Urgency::Now));
        progress.caught_up(200.into());
        assert!(!progress.should_record(Duration::from_secs(9), Urgency::None));
        assert!(progress.should_record(Duration::from_secs(10), Urgency::None));
        assert!(progress.should_record(Duration::ZERO, Urgency::Now));
    }
}
