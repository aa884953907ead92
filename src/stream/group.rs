//! Groups: applying source transactions as they arrive, and committing several together.
//!
//! A group is cut only at the provider's commits and keeps their order, so a reader sees no state
//! that the provider did not have. The hazard is that one bad transaction rolls back the innocent
//! ones around it, and that a late error is blamed on the wrong one. So a failed group decides
//! nothing: the buffer is rewound, and its transactions are applied again with fewer shortcuts.

use std::time::{Duration, Instant};

use super::apply_loop::{ApplyLoop, Halt, OUT_OF_PLACE};
use super::prefetch::{self, Prefetcher};
use super::recovery::{Recovery, RetryState};
use crate::apply::{ApplyError, LocalXact, Scope, timestamp};
use crate::catalog::errors::ErrorReport;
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

/// Says which transactions can be applied as they arrive. The others must be seen whole first.
pub(super) struct Gate<'a> {
    retry: &'a RetryState,
    quarantine: &'a Quarantine,
    skip_lsn: Option<Lsn>,
}

impl Gate<'_> {
    #[inline]
    pub(super) fn admits(&self, source: SourceXact) -> bool {
        !self.retry.is_suspect(source.lsn)
            && self.quarantine.is_empty()
            && Some(source.lsn) != self.skip_lsn
    }
}

impl<S: ChangeSource> ApplyLoop<S> {
    pub(super) fn gate(&self) -> Gate<'_> {
        Gate {
            retry: &self.retry,
            quarantine: &self.quarantine,
            skip_lsn: self.subscription.skip_lsn,
        }
    }

    /// The current message is the group's first `Begin`.
    pub(super) fn apply_group(&mut self, first: SourceXact) -> Result<(), Halt> {
        self.note_pending(first);
        self.receiver.buffer().set_mark();
        // With commit times tracked, each source transaction needs a commit to carry its time.
        let may_group = self.subscription.options.group_transactions
            && settings::fast_paths()
            && !server::tracks_commit_times();
        let most_locks = server::lock_capacity() / LOCK_TABLE_SHARES;
        let gate = Gate {
            retry: &self.retry,
            quarantine: &self.quarantine,
            skip_lsn: self.subscription.skip_lsn,
        };
        let generation = self.shared.generation();
        let mode = self.retry.mode(first.lsn);
        let began = Instant::now();

        let outcome = self.applier.run(Scope::Transaction, mode, |xact| {
            let mut source = first;

            loop {
                xact.begin(source);
                // The inbox reads from the session which source transaction a change belongs to.
                self.session
                    .set_for_later(source.lsn, timestamp(source.time)?)?;
                let end =
                    apply_until_commit(&mut self.receiver, &mut self.prefetcher, xact, source)?;
                crash_point::reached("in_group");
                let bytes = self.receiver.buffer().bytes_since_mark();
                let has_room = may_group
                    && !xact.must_commit()
                    && xact.locks() < most_locks
                    && bytes.is_some_and(|bytes| bytes < GROUP_BYTES)
                    && self.shared.generation() == generation
                    && began.elapsed() < GROUP_TIME;
                if has_room && let Some(next) = take_next(&mut self.receiver, &gate)? {
                    source = next;
                    self.lock_waits.set_giving_way(true)?;
                    continue;
                }
                xact.flush(|| self.receiver.read_if_due())?;
                Self::stamp(&self.session, end)?;
                return Ok(end);
            }
        });
        self.lock_waits.set_giving_way(false)?;
        let failure = match outcome {
            Ok((end, counts)) => {
                self.receiver.buffer().clear_mark();
                self.shared.statistics().add(Counter::Groups, 1);
                return Ok(self.after_commit(end.next, counts)?);
            }
            Err(failure) => failure,
        };
        match self.recover(*failure, mode, 0) {
            Ok((Recovery::Retry(_), cause)) => {
                self.shared.statistics().add(Counter::GroupRetries, 1);
                self.subscription.log(format_args!(
                    "applies the transactions from {} again, with fewer shortcuts: {}",
                    first.lsn, cause.report.message
                ));
            }
            Ok(_) => {}
            // Only a lost connection stops a group, and no transaction is to blame for that.
            Err(Halt::Failed(cause)) => {
                return Err(Halt::Failed(Box::new(ErrorReport {
                    relation: None,
                    lsn: None,
                    ..*cause
                })));
            }
            Err(halt) => return Err(halt),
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

/// Moves to the next transaction, if it may join the group. It must have arrived whole, so that a
/// group never holds the locks of finished transactions while it waits for the provider.
#[inline]
fn take_next(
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
        Some(Ok(Message::Begin(_, next))) if gate.admits(next) => {
            buffer.advance();
            Ok(Some(next))
        }
        _ => Ok(None),
    }
}
