//! Applying with several processes, in rounds.
//!
//! ```text
//!   the buffer   │ share 0     │ share 1     │ share 2     │ …
//!   leader         applies ───► commits
//!   worker 1       applies ─────────────────► commits
//!   worker 2       applies ───────────────────────────────► commits
//! ```
//!
//! The apply worker is the leader. It cuts the transactions that wait into shares that touch no row
//! and no unique value of each other's, and keeps the first. A worker commits only when it is told
//! that the share before its own has, so the commits and the origin keep the provider's order.
//!
//! The hazard is a dependency that the write sets cannot show, such as a unique value that a DELETE
//! frees, since the provider sends only the row's key. It shows as an error, a conflict or a wait
//! for a lock. All three fail the share and those after it, and the serial path then decides.
//!
//! A worker that waits for its turn holds locks, and the deadlock detector cannot see that wait. So
//! in a round no process waits for a lock for more than a moment.

mod crew;
mod plan;
mod share;
mod worker;

use std::time::{Duration, Instant};

pub use crew::{Launcher, await_departure};
pub use worker::serve;

use self::crew::Crew;
use self::plan::{Planner, Share, Terms};
use self::share::Committed;
use super::apply_loop::{ApplyLoop, Halt};
use crate::apply::ApplyMode;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::compat;
use crate::pg::transaction::transaction;
use crate::receive::ChangeSource;
use crate::shmem::Counter;
use crate::{crash_point, settings};

/// The bounds of a share. With less than two of the smallest waiting, we are as good as current.
const LEAST_SHARE: usize = 1 << 10;
const MOST_SHARE: usize = 512 << 10;
/// Shares grow until they take about this long, which is as long as a group may hold its locks.
const SHARE_TIME: Duration = Duration::from_millis(100);
/// A share that takes less than this is not worth the two wake-ups that it costs.
const LEAST_WORK: Duration = Duration::from_micros(200);
/// After a round that did not pay, some bytes are applied serially, and twice as many after the next.
const LEAST_PAUSE: usize = 64;
const MOST_PAUSE: usize = 16 << 20;

pub(super) struct Parallel {
    crew: Crew,
    planner: Planner,
    /// The copies need the background workers more.
    are_tables_ready: bool,
    share_bytes: usize,
    /// The length of the last pause, and what is left of it.
    pause: usize,
    pause_left: usize,
}

impl Parallel {
    fn back_off(&mut self, at_least: usize) {
        self.pause = (self.pause * 2).clamp(LEAST_PAUSE, MOST_PAUSE);
        self.pause_left = self.pause.max(at_least);
    }

    fn scale_shares(&mut self, grows: bool) {
        let bytes = if grows {
            self.share_bytes * 2
        } else {
            self.share_bytes / 2
        };
        self.share_bytes = bytes.clamp(LEAST_SHARE, MOST_SHARE);
    }

    /// How many bytes the serial path may take before a round is tried again, if that is limited.
    pub(super) fn serial_limit(&self) -> Option<usize> {
        match self.pause_left {
            _ if self.crew.ready() == 0 => None,
            0 => Some(self.share_bytes),
            left => Some(left),
        }
    }

    pub(super) fn note_serial(&mut self, bytes: usize) {
        self.pause_left = self.pause_left.saturating_sub(bytes);
    }
}

impl<S: ChangeSource> ApplyLoop<S> {
    /// Lets the stream use the workers that `apply_workers` asks for.
    pub fn allow_workers(&mut self, launcher: Launcher) {
        let wanted = self.subscription.options.apply_workers as usize - 1;
        self.parallel = (wanted > 0 && compat::SHARES_ORIGINS).then(|| Parallel {
            crew: Crew::new(self.shared, wanted, launcher),
            planner: Planner::default(),
            are_tables_ready: false,
            share_bytes: LEAST_SHARE,
            pause: 0,
            pause_left: 0,
        });
    }

    /// Call this when the tables have been read again.
    pub(super) fn note_tables_for_workers(&mut self) {
        if let Some(parallel) = &mut self.parallel {
            let mut tables = self.applier.tables().iter();
            parallel.are_tables_ready = tables.all(|it| it.state == TableState::Ready);
            if !parallel.are_tables_ready {
                parallel.crew.dismiss();
            }
        }
    }

    /// Applies a round, if that looks worth it. False if the next transaction is the serial path's.
    pub(super) fn try_round(&mut self) -> Result<bool, Halt> {
        let Some(mut parallel) = self.parallel.take_if(|it| it.are_tables_ready) else {
            return Ok(false);
        };
        parallel.crew.muster();
        let shares = self.plan_round(&mut parallel)?;
        let has_worked = !shares.is_empty() && self.run_round(&mut parallel, &shares)?;
        self.parallel = Some(parallel);
        Ok(has_worked)
    }

    /// Empty, or at least two.
    fn plan_round(&mut self, parallel: &mut Parallel) -> Result<Vec<Share>> {
        let waiting = self.receiver.buffer().whole().len();
        let processes = (parallel.crew.ready() + 1).min(waiting / LEAST_SHARE);
        if processes < 2 || parallel.pause_left > 0 {
            return Ok(Vec::new());
        }
        if !self.quarantine.is_empty() || !settings::fast_paths() {
            parallel.back_off(0);
            return Ok(Vec::new());
        }
        let (skip_lsn, retry) = (self.subscription.skip_lsn, &self.retry);
        let share_bytes = parallel.share_bytes.min(waiting / processes);
        let shares = transaction(|| {
            let terms = Terms {
                options: &self.subscription.options,
                processes,
                share_bytes,
                may_group: self.grouping.is_allowed(&self.subscription)?,
                admits: &|lsn| Some(lsn) != skip_lsn && retry.mode(lsn) == ApplyMode::Fast,
            };
            parallel.planner.cut(
                self.receiver.buffer().whole(),
                self.applier.relmap(),
                &terms,
            )
        })?;
        if shares.len() < 2 {
            parallel.scale_shares(false);
            parallel.back_off(0);
            return Ok(Vec::new());
        }
        Ok(shares)
    }

    /// False if nothing was committed.
    fn run_round(&mut self, parallel: &mut Parallel, shares: &[Share]) -> Result<bool, Halt> {
        let (own, others) = shares.split_first().expect("a round has shares");
        self.note_pending(own.first);
        let whole = self.receiver.buffer().whole();
        for (place, share) in others.iter().enumerate() {
            parallel.crew.assign(place, &self.applier, share, whole);
        }
        let messages = whole[own.bytes.clone()].to_vec();
        let began = Instant::now();
        self.lock_waits.set_giving_way(true)?;
        let receiver = &mut self.receiver;
        let mut failed_read = None;
        let read = || failed_read = failed_read.take().or_else(|| receiver.read_if_due().err());
        let mut outcome = share::apply(&mut self.applier, &self.session, &messages, read, || true);
        self.lock_waits.set_giving_way(false)?;
        if let Some(error) = failed_read {
            return Err(error.into());
        }
        let work = began.elapsed();

        let mut committed = 0;
        while let Ok(done) = outcome {
            // The next worker commits while we do the accounts.
            let is_last = committed == others.len();
            if !is_last {
                parallel.crew.release(committed, true);
            }
            self.note_share(&shares[committed], done, committed > 0)?;
            committed += 1;
            if is_last {
                self.adjust(parallel, shares, work);
                return Ok(true);
            }
            crash_point::reached("in_round");
            // Only the origin knows whether a worker that was told to commit has done so.
            outcome = parallel
                .crew
                .await_outcome(committed - 1, &mut self.receiver)?
                .ok_or(Halt::Reconnect("a parallel apply worker has exited"))?;
        }
        for place in committed..others.len() {
            parallel.crew.release(place, false);
        }
        for place in committed..others.len() {
            parallel.crew.await_outcome(place, &mut self.receiver)?;
        }
        self.shared.statistics().add(Counter::GroupRetries, 1);
        self.subscription.log(format_args!(
            "applies the transactions from {} again, with one worker: {}",
            shares[committed].first.lsn,
            outcome.err().unwrap_or_default()
        ));
        parallel.scale_shares(false);
        parallel.back_off(shares[committed..].iter().map(|it| it.bytes.len()).sum());
        Ok(committed > 0)
    }

    fn note_share(&mut self, share: &Share, done: Committed, is_of_worker: bool) -> Result<()> {
        self.receiver.buffer().skip(share.bytes.len());
        let statistics = self.shared.statistics();
        statistics.add(Counter::Groups, 1);
        statistics.add(Counter::ParallelGroups, is_of_worker.into());
        self.after_commit_at(done.position, done.local_end, &done.counts)
    }

    /// `work` is how long the leader's share took.
    fn adjust(&self, parallel: &mut Parallel, shares: &[Share], work: Duration) {
        let (first, second) = (shares[0].bytes.len(), shares[1].bytes.len());
        if work > SHARE_TIME || second < first / 2 {
            parallel.scale_shares(false);
        } else if work < SHARE_TIME / 2 && first >= parallel.share_bytes {
            parallel.scale_shares(true);
        }
        if work.mul_f64(second as f64 / first as f64) < LEAST_WORK {
            parallel.back_off(0);
        } else {
            parallel.pause /= 4;
        }
    }
}
