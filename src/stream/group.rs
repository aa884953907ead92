//! Groups: applying source transactions as they arrive, and committing several together.
//!
//! A group is cut only at the provider's commits and keeps their order, so a reader sees no state
//! that the provider did not have. The hazard is that one bad transaction rolls back the innocent
//! ones around it, and that a late error is blamed on the wrong one. So a failed group decides
//! nothing: the buffer is rewound, and its transactions are applied again with fewer shortcuts.
//!
//! While the quarantine holds something, each transaction is read ahead in the buffer before it
//! joins. One that may have to wait ends the group, and is decided on by itself.

use std::time::{Duration, Instant};

use super::apply_loop::{ApplyLoop, Halt, OUT_OF_PLACE, stamp};
use super::parallel::Parallel;
use super::prefetch::{self, Prefetcher};
use super::recovery::{Recovery, RetryState};
use crate::apply::{ApplyError, LocalXact, Scope, timestamp};
use crate::catalog::options::GroupThrough;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::protocol::pgoutput::{End, Message, SourceXact};
use crate::quarantine::Quarantine;
use crate::receive::{ChangeSource, Receiver};
use crate::shmem::Counter;
use crate::{crash_point, settings};

/// A group ends at the first of these. They bound how long its locks are held, and how much an
/// error undoes. Groups of up to 500 ms were measured to be no faster.
const GROUP_TIME: Duration = Duration::from_millis(100);
const GROUP_BYTES: usize = 4 << 20;
/// It also ends when it holds this share of the server's lock table, which others need too.
const LOCK_TABLE_SHARES: usize = 4;

/// How long the answer stands to whether another subscription reads our commit times.
const READERS_KNOWN_FOR: Duration = Duration::from_secs(1);

/// Says which transactions can be applied as they arrive. The others must be seen whole first.
pub(super) struct Gate<'a> {
    retry: &'a RetryState,
    skip_lsn: Option<Lsn>,
}

impl Gate<'_> {
    #[inline]
    pub(super) fn admits(&self, source: SourceXact) -> bool {
        !self.retry.is_suspect(source.lsn) && Some(source.lsn) != self.skip_lsn
    }
}

/// Whether a second source transaction may join a local one at all.
pub(super) struct Grouping {
    most_locks: usize,
    /// When we last asked whether another subscription decides by our commit times, and the answer.
    has_reader: Option<(Instant, bool)>,
}

impl Grouping {
    pub(super) fn new() -> Self {
        Grouping {
            most_locks: server::lock_capacity() / LOCK_TABLE_SHARES,
            has_reader: None,
        }
    }

    /// Needs a transaction. A commit carries one time, so a group gives its earlier source
    /// transactions a later one. Our own policy never asks for the time of a row that we wrote, but
    /// another subscription's would.
    pub(super) fn is_allowed(&mut self, subscription: &Subscription) -> Result<bool> {
        let options = &subscription.options;
        if !options.group_transactions || !settings::fast_paths() {
            return Ok(false);
        }
        if !server::tracks_commit_times() {
            return Ok(true);
        }
        if !options.groups_through(GroupThrough::CommitTimes) {
            return Ok(false);
        }
        let known = self
            .has_reader
            .filter(|(at, _)| at.elapsed() < READERS_KNOWN_FOR);
        let (_, has_reader) = *self.has_reader.insert(match known {
            Some(known) => known,
            None => (
                Instant::now(),
                subscription.reader_of_commit_times()?.is_some(),
            ),
        });
        Ok(!has_reader)
    }
}

impl<S: ChangeSource> ApplyLoop<S> {
    pub(super) fn gate(&self) -> Gate<'_> {
        Gate {
            retry: &self.retry,
            skip_lsn: self.subscription.skip_lsn,
        }
    }

    /// The current message is the group's first `Begin`.
    pub(super) fn apply_group(&mut self, first: SourceXact) -> Result<(), Halt> {
        self.note_pending(first);
        self.receiver.buffer().set_mark();
        let gate = Gate {
            retry: &self.retry,
            skip_lsn: self.subscription.skip_lsn,
        };
        let generation = self.shared.generation();
        let mode = self.retry.mode(first.lsn);
        let began = Instant::now();
        let limit = self.parallel.as_ref().and_then(Parallel::serial_limit);
        let most_bytes = limit.map_or(GROUP_BYTES, |limit| limit.min(GROUP_BYTES));

        let outcome = self.applier.run(Scope::Transaction, mode, |xact| {
            let mut source = first;
            xact.begin(source);
            let ahead = self.receiver.buffer().ahead();
            if !self
                .quarantine
                .lets_pass(xact.relmap(), source.lsn, ahead)?
            {
                return Ok(None);
            }
            let may_group = self.grouping.is_allowed(&self.subscription)?;
            loop {
                // The inbox reads from the session which source transaction a change belongs to.
                self.session
                    .set_for_later(source.lsn, timestamp(source.time)?)?;
                let end =
                    apply_until_commit(&mut self.receiver, &mut self.prefetcher, xact, source)?;
                require_no_contest(&self.quarantine, xact)?;
                crash_point::reached("in_group");
                let bytes = self.receiver.buffer().bytes_since_mark();
                let has_room = may_group
                    && !xact.must_commit()
                    && xact.locks() < self.grouping.most_locks
                    && bytes.is_some_and(|bytes| bytes < most_bytes)
                    && self.shared.generation() == generation
                    && began.elapsed() < GROUP_TIME;
                if has_room
                    && let Some(next) = peek_next(&mut self.receiver, &gate)?
                    && let ahead = self.receiver.buffer().ahead().skip(1)
                    && self.quarantine.lets_pass(xact.relmap(), next.lsn, ahead)?
                {
                    xact.end_source()?;
                    source = next;
                    xact.begin(source);
                    self.lock_waits.set_giving_way(true)?;
                    self.receiver.buffer().advance();
                    continue;
                }
                xact.flush(|| self.receiver.read_if_due())?;
                require_no_contest(&self.quarantine, xact)?;
                stamp(&self.session, end)?;
                return Ok(Some(end));
            }
        });
        self.lock_waits.set_giving_way(false)?;
        let failure = match outcome {
            Ok((None, _)) => {
                self.receiver.buffer().clear_mark();
                return self.spool_and_apply(first);
            }
            Ok((Some(end), counts)) => {
                if let Some(parallel) = &mut self.parallel {
                    parallel.note_serial(
                        self.receiver
                            .buffer()
                            .bytes_since_mark()
                            .unwrap_or(usize::MAX),
                    );
                }
                self.receiver.buffer().clear_mark();
                self.shared.statistics().add(Counter::Groups, 1);
                return Ok(self.after_commit(end.next, counts)?);
            }
            Err(failure) => failure,
        };
        if let (Recovery::Retry(_), cause) = self.recover(*failure, mode, 0)? {
            self.shared.statistics().add(Counter::GroupRetries, 1);
            self.subscription.log(format_args!(
                "applies the transactions from {} again, with fewer shortcuts: {}",
                first.lsn, cause.report.message
            ));
        }
        if self.receiver.buffer().rewind() {
            Ok(())
        } else {
            Err(Halt::Reconnect(
                "a transaction that failed was too long to keep",
            ))
        }
    }
}

#[inline]
fn apply_until_commit(
    receiver: &mut Receiver<impl ChangeSource>,
    prefetcher: &mut Prefetcher,
    xact: &mut LocalXact,
    source: SourceXact,
) -> Result<End, ApplyError> {
    loop {
        let message = receiver.next_message()?;
        match Message::parse(message)? {
            Message::Change(change) => {
                xact.apply(message, change)?;
                if prefetcher.is_due() {
                    prefetch::announce(xact, receiver.buffer().ahead())?;
                }
            }
            Message::Commit(end) if end.source.lsn == source.lsn => return Ok(end),
            Message::Remark(_) => {}
            _ => return Err(OUT_OF_PLACE.into()),
        }
    }
}

/// Changes that were put off meet their conflicts late, so a group cannot say which of its
/// transactions must wait.
#[inline]
fn require_no_contest(quarantine: &Quarantine, xact: &mut LocalXact) -> Result<(), ApplyError> {
    match quarantine.contested_table(xact)? {
        Some(_) => Err(ApplyError::ShortcutFailed(
            "a row has met one that a held transaction may change",
        )),
        None => Ok(()),
    }
}

/// The next transaction, if it may join the group. It must have arrived whole, so that a
/// group never holds the locks of finished transactions while it waits for the provider.
#[inline]
fn peek_next(
    receiver: &mut Receiver<impl ChangeSource>,
    gate: &Gate,
) -> Result<Option<SourceXact>, ApplyError> {
    if !receiver.buffer().next_is_whole() {
        receiver.read_if_due()?;
    }
    let buffer = receiver.buffer();
    match buffer
        .peek()
        .filter(|_| buffer.next_is_whole())
        .map(Message::parse)
    {
        Some(Ok(Message::Begin(_, next))) if gate.admits(next) => Ok(Some(next)),
        _ => Ok(None),
    }
}
