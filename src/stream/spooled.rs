//! Source transactions that are seen whole before they are applied, each in a local transaction of
//! its own. A spool can be read again and again, so this is where an error is tried and judged.

use pgrx::PgLogLevel;

use super::apply_loop::{ApplyLoop, Halt, OUT_OF_PLACE, stamp};
use super::recovery::Recovery;
use crate::apply::{ApplyError, ApplyMode, LocalXact, Scope, timestamp};
use crate::catalog::errors::ErrorReport;
use crate::catalog::held::{self, Reason};
use crate::crash_point;
use crate::error::{Report, Result};
use crate::pg::report;
use crate::pg::transaction::transaction;
use crate::protocol::pgoutput::{self, Change, End, Message, SourceXact, Xid};
use crate::receive::{ChangeSource, Spool};
use crate::shmem::Counter;

/// How a spooled transaction ends here.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Commit,
    /// It was stored under this id until the provider committed it, and the commit removes that.
    CommitStored(i64),
    Prepare(Xid),
}

impl Ending {
    fn before_commit(self) -> Result<()> {
        match self {
            Ending::Commit => {}
            Ending::CommitStored(id) => held::delete(id)?,
            Ending::Prepare(_) => crash_point::reached("in_prepare"),
        }
        Ok(())
    }
}

/// Takes only the Relation messages of a transaction that is not applied, since later ones need
/// those.
pub(super) fn pass_over(xact: &mut LocalXact, spool: &Spool) -> Result<(), ApplyError> {
    spool.read(|message, change| match change {
        Change::Relation(_) => xact.apply(message, change),
        _ => Ok(()),
    })
}

impl<S: ChangeSource> ApplyLoop<S> {
    /// The current message is a `Begin` or a `BeginPrepare`.
    pub(super) fn spool_and_apply(&mut self, source: SourceXact) -> Result<(), Halt> {
        self.note_pending(source);
        let is_skipped = Some(source.lsn) == self.subscription.skip_lsn;
        let mut spool = Spool::default();
        loop {
            let message = self.receiver.next_message()?;
            match Message::parse(message)? {
                Message::Change(Change::Row(..) | Change::Truncate { .. }) if is_skipped => {}
                Message::Change(_) => spool.push(0, message)?,
                Message::Commit(end) if end.source.lsn == source.lsn => {
                    return self.apply_spooled(&spool, end, Ending::Commit);
                }
                Message::Prepare(xid, end) if end.source.lsn == source.lsn => {
                    return self.handle_prepare(&spool, xid, end);
                }
                Message::Remark(_) => {}
                _ => return Err(OUT_OF_PLACE.into()),
            }
        }
    }

    /// The current message is a `StreamStart`, of a transaction that has not committed yet.
    pub(super) fn spool_stream_block(&mut self, xid: Xid, first: bool) -> Result<()> {
        if first {
            self.streamed.insert(xid, Spool::default());
        }
        let spool = self.streamed.get_mut(&xid).ok_or(OUT_OF_PLACE)?;
        let mut plain = Vec::new();
        loop {
            let message = self.receiver.next_message()?;
            match pgoutput::unstream(message, &mut plain)? {
                Some(_) if pgoutput::is_remark(&plain) => {}
                Some(subxid) => spool.push(subxid.wrapping_sub(xid), &plain)?,
                None => match Message::parse(message)? {
                    Message::StreamStop => return Ok(()),
                    Message::Remark(_) => {}
                    _ => return Err(OUT_OF_PLACE.into()),
                },
            }
        }
    }

    pub(super) fn abort_streamed(&mut self, xid: Xid, subxid: Xid) {
        if xid == subxid {
            self.streamed.remove(&xid);
        } else if let Some(spool) = self.streamed.get_mut(&xid) {
            spool.abort_subtransaction(subxid.wrapping_sub(xid));
        }
    }

    /// Applies a spooled transaction, or skips it, or sets it aside. Mirrors
    /// `apply_spooled_messages`.
    pub(super) fn apply_spooled(
        &mut self,
        spool: &Spool,
        end: End,
        ending: Ending,
    ) -> Result<(), Halt> {
        let source = end.source;
        self.note_pending(source);
        let is_skipped = Some(source.lsn) == self.subscription.skip_lsn;
        let gid = match ending {
            Ending::Prepare(xid) => Some(self.subscription.gid(xid)),
            Ending::Commit | Ending::CommitStored(_) => None,
        };
        let scope = gid.as_deref().map_or(Scope::Transaction, Scope::Prepared);
        let mut row_by_row = 0;
        loop {
            // Following the schema may have started a copy since the last try.
            if let Ending::Prepare(xid) = ending
                && !self.can_prepare(end)
            {
                return self.store(spool, end, ending, Reason::Prepared(xid));
            }
            let mode = self.retry.mode(source.lsn);
            let outcome = self.applier.run(scope, mode, |xact| {
                xact.begin(source);
                self.session
                    .set_for_later(source.lsn, timestamp(source.time)?)?;
                let mut blocker = None;
                if is_skipped {
                    pass_over(xact, spool)?;
                } else {
                    let keep_alive = || self.receiver.keep_alive();
                    blocker = self
                        .quarantine
                        .apply_or_hold(xact, spool, source, keep_alive)?;
                }
                ending.before_commit()?;
                stamp(&self.session, end)?;
                Ok((blocker, xact.relmap().new_pairings()))
            });
            let failure = match outcome {
                Ok(((blocker, pairings), counts)) => {
                    if gid.is_some() && !pairings.is_empty() {
                        transaction(|| pairings.save())?;
                    }
                    let lsn = source.lsn;
                    if is_skipped {
                        self.subscription
                            .log(format_args!("skipped the transaction at {lsn}"));
                    } else if let Some(earlier) = blocker {
                        self.subscription.log(format_args!(
                            "set aside the transaction at {lsn}, behind entry {earlier}"
                        ));
                    }
                    return Ok(self.after_commit(end.next, counts)?);
                }
                Err(failure) => failure,
            };
            row_by_row += u32::from(mode == ApplyMode::RowByRow);
            if let (Recovery::Quarantine, cause) = self.recover(*failure, mode, row_by_row)? {
                return self.set_aside(spool, end, ending, &cause);
            }
        }
    }

    fn set_aside(
        &mut self,
        spool: &Spool,
        end: End,
        ending: Ending,
        cause: &ErrorReport,
    ) -> Result<(), Halt> {
        // One that is only prepared may yet be rolled back, so it is tried again at its commit.
        let reason = match ending {
            Ending::Prepare(xid) => Reason::Prepared(xid),
            Ending::Commit | Ending::CommitStored(_) => Reason::Failed(cause),
        };
        self.store(spool, end, ending, reason)?;
        self.warn_of_quarantine(end.source, cause);
        Ok(())
    }

    pub(super) fn warn_of_quarantine(&self, source: SourceXact, cause: &ErrorReport) {
        self.shared.statistics().add(Counter::Errors, 1);
        let message = format!(
            "subscription \"{}\" set aside the transaction at {}: {}",
            self.subscription.name, source.lsn, cause.report.message
        );
        let warning = Report {
            message,
            ..cause.report.clone()
        };
        let warning = warning.hint("See inflow.quarantine.");
        report::ereport(PgLogLevel::WARNING, warning.into());
    }

    /// Stores a transaction whole, in the commit that moves the position past it.
    pub(super) fn store(
        &mut self,
        spool: &Spool,
        end: End,
        ending: Ending,
        reason: Reason,
    ) -> Result<(), Halt> {
        self.require_text(end.source.lsn)?;
        let outcome = self
            .applier
            .run(Scope::Transaction, ApplyMode::RowByRow, |xact| {
                xact.begin(end.source);
                self.quarantine
                    .hold(xact.relmap(), spool, end.source, reason)?;
                ending.before_commit()?;
                Ok(stamp(&self.session, end)?)
            });
        let ((), counts) = outcome.map_err(|failure| Halt::Failed(failure.into_report()))?;
        Ok(self.after_commit(end.next, counts)?)
    }
}
