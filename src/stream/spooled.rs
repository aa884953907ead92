//! SourceXact transactions that are seen whole before they are applied, each in a local transaction
//! of its own: those that are streamed, prepared, skipped or suspected, and those that waited in a
//! backlog.

use pgrx::PgLogLevel;

use crate::apply::applier::Applier;
use crate::apply::timestamp;
use crate::catalog::errors::{self, ErrorReport};
use crate::catalog::held::{self, Reason};
use crate::catalog::message_store::MessageStore;
use crate::catalog::subscription::OnError;
use crate::catalog::tables::{Table, TableState};
use crate::crash_point;
use crate::error::{Report, Result};
use crate::error_class::{self, Kind};
use crate::pg::backend::server;
use crate::pg::report;
use crate::pg::transaction::{prepared_transaction, transaction};
use crate::protocol::pgoutput::{self, Change, End, Message, SourceXact, Xid};
use crate::quarantine;
use crate::receive::spool::Spool;
use crate::shmem::Field;
use crate::stream::apply_loop::{ApplyLoop, Halt, OUT_OF_PLACE};

impl ApplyLoop<'_> {
    pub(super) fn spool_and_apply(&mut self, source: SourceXact) -> Result<(), Halt> {
        self.note_pending(source);
        let (mut spool, skipped) = (
            Spool::default(),
            Some(source.lsn) == self.subscription.skip_lsn,
        );
        loop {
            self.await_message(source)?;
            match Message::parse(self.feed.message())? {
                Message::Change(Change::Row(..) | Change::Truncate { .. }) if skipped => {}
                Message::Change(_) => spool.push(0, self.feed.message()),
                Message::Commit(end) if end.source.lsn == source.lsn => {
                    return self.apply_alone(&mut spool, end, Ending::Commit(None));
                }
                Message::Prepare(xid, end) if end.source.lsn == source.lsn => {
                    return self.prepare(&mut spool, xid, end);
                }
                Message::Remark => {}
                _ => return Err(OUT_OF_PLACE.into()),
            }
        }
    }

    pub(super) fn spool_block(&mut self, xid: Xid, first: bool) -> Result<()> {
        let mut spool = if first {
            Spool::default()
        } else {
            self.streamed.remove(&xid).ok_or(OUT_OF_PLACE)?
        };
        let mut plain = Vec::new();
        loop {
            self.await_message(SourceXact::default())?;
            match pgoutput::unstream(self.feed.message(), &mut plain)? {
                Some(subxid) => spool.push(subxid, &plain),
                None => match Message::parse(self.feed.message())? {
                    Message::StreamStop => break,
                    Message::Remark => {}
                    _ => return Err(OUT_OF_PLACE.into()),
                },
            }
        }
        self.streamed.insert(xid, spool);
        Ok(())
    }

    /// Applies a spooled transaction, or skips it, or sets it aside, in a local transaction of its
    /// own.
    pub(super) fn apply_alone(
        &mut self,
        spool: &mut Spool,
        end: End,
        ending: Ending,
    ) -> Result<(), Halt> {
        let source = end.source;
        self.note_pending(source);
        let (mut careful, mut duplicates) = (source.lsn <= self.lessons.careful_until, 0);
        let trouble = loop {
            self.applier.set_pace(careful, self.expects_conflicts());
            let gid = if let Ending::Prepare(xid) = ending {
                Some(self.subscription.gid(xid))
            } else {
                None
            };
            let work = || self.apply_spool(spool, end, ending);
            let Err(error) = (if let Some(gid) = &gid {
                prepared_transaction(gid, work)
            } else {
                transaction(work)
            }) else {
                return Ok(self.after_commit(end.next)?);
            };
            let trouble = self.applier.rolled_back(error);
            // A local writer may have added the rival just after we looked for one.
            duplicates += u32::from(trouble.report.sqlstate == "23505" && self.has_policy());
            let schema_may_explain = self.subscription.options.follow_schema
                && source.lsn >= self.lessons.schema_known_to;
            match error_class::kind(trouble.report.sqlstate) {
                _ if self.serve_request()? => {}
                Kind::Connection => break trouble,
                _ if !std::mem::replace(&mut careful, true) => {}
                _ if schema_may_explain => self.follow_schema()?,
                _ if trouble.report.sqlstate == "23505" && (1..3).contains(&duplicates) => {}
                _ => break trouble,
            }
        };
        if self.subscription.options.on_error != OnError::Quarantine
            || error_class::kind(trouble.report.sqlstate) != Kind::Data
        {
            return Err(Halt::Failed(trouble));
        }
        let reason = if let Ending::Prepare(xid) = ending {
            Reason::Prepared(xid)
        } else {
            Reason::Failed(&trouble)
        };
        self.hold(spool, end, ending, reason)?;
        let message = format!(
            "subscription \"{}\" set aside the transaction at {}: {}",
            self.subscription.name, source.lsn, trouble.report.message
        );
        report::ereport(
            PgLogLevel::WARNING,
            Report {
                message,
                ..trouble.report
            }
            .hint("See inflow.quarantine.")
            .into(),
        );
        self.entry.add(Field::Errors, 1);
        Ok(())
    }

    fn apply_spool(&mut self, spool: &mut Spool, end: End, ending: Ending) -> Result<()> {
        let source = end.source;
        self.applier.begin(source);
        self.session
            .set_for_later(source.lsn, timestamp(source.time)?)?;
        let skipped = Some(source.lsn) == self.subscription.skip_lsn;
        match if skipped {
            None
        } else {
            self.quarantine.blocker(&mut self.applier, spool)?
        } {
            Some(earlier) => {
                self.quarantine
                    .hold(&mut self.applier, spool, source, Reason::Behind(earlier))?
            }
            None => spool.read(|message, change| {
                self.feed.keep_alive();
                if skipped && !matches!(change, Change::Relation(_)) {
                    Ok(())
                } else {
                    self.applier.apply(message, change)
                }
            })?,
        }
        self.applier.finish()?;
        self.close_out(end, ending)
    }

    fn close_out(&self, end: End, ending: Ending) -> Result<()> {
        match ending {
            Ending::Commit(stored) => stored.map_or(Ok(()), held::delete)?,
            Ending::Prepare(_) => crash_point::reached("in_prepare"),
        }
        self.stamp_end(end)
    }

    fn hold(
        &mut self,
        spool: &mut Spool,
        end: End,
        ending: Ending,
        reason: Reason,
    ) -> Result<(), Halt> {
        self.applier.begin(end.source);
        let stored = transaction(|| {
            self.quarantine
                .hold(&mut self.applier, spool, end.source, reason)
                .and_then(|()| self.close_out(end, ending))
        });
        stored.map_err(|error| Halt::Failed(self.applier.rolled_back(error)))?;
        Ok(self.after_commit(end.next)?)
    }

    /// While a table is copied, or something is in quarantine, what becomes of a transaction
    /// depends on where it commits. Then it is stored, and applied at its commit.
    pub(super) fn prepare(&mut self, spool: &mut Spool, xid: Xid, end: End) -> Result<(), Halt> {
        let (is_prepared, stored) = self.find_prepared(xid)?;
        if is_prepared || stored.is_some() {
            // One that was prepared before `two_phase` was on is sent with its commit, and so again
            // after a crash.
            spool.read(|message, change| {
                if let Change::Relation(_) = change {
                    self.applier.apply(message, change)
                } else {
                    Ok(())
                }
            })?;
            self.applier.layouts.commit();
            return Ok(());
        }
        if self.applier.is_settled_at(end.source.lsn) && self.quarantine.is_empty() {
            self.apply_alone(spool, end, Ending::Prepare(xid))?;
        } else {
            self.hold(spool, end, Ending::Prepare(xid), Reason::Prepared(xid))?;
        }
        crash_point::reached("after_prepare");
        Ok(())
    }

    fn find_prepared(&self, xid: Xid) -> Result<(bool, Option<i64>)> {
        let subscription = &*self.subscription;
        transaction(|| {
            Ok((
                subscription.prepared()?.contains(&subscription.gid(xid)),
                held::find_prepared(subscription.id, xid)?,
            ))
        })
    }

    pub(super) fn finish_prepared(&mut self, xid: Xid, end: End, commit: bool) -> Result<(), Halt> {
        match self.find_prepared(xid)? {
            (true, _) => {
                self.session.finish_prepared(
                    &self.subscription.gid(xid),
                    commit,
                    end.next,
                    timestamp(end.source.time)?,
                )?;
                if commit {
                    crate::inbox::wake::after_commit_prepared()?;
                }
            }
            (false, Some(stored)) if commit => {
                let mut spool = Spool::default();
                transaction(|| {
                    quarantine::read_stored(MessageStore::Held, stored, |message, _| {
                        spool.push(0, message);
                        Ok(())
                    })
                })?;
                // It describes its tables as they were at its prepare, which must not displace what
                // the stream has said since.
                let layouts = std::mem::take(&mut self.applier.layouts);
                self.applier.forget_targets();
                let applied = self.apply_alone(&mut spool, end, Ending::Commit(Some(stored)));
                self.applier.layouts = layouts;
                self.applier.forget_targets();
                return applied;
            }
            (false, None) if commit => {
                let hint = "Its changes are missing here. Call inflow.resync_table for the tables that it touched.";
                let message = format!(
                    "prepared transaction \"{}\" was finished by hand",
                    self.subscription.gid(xid)
                );
                report::ereport(
                    PgLogLevel::WARNING,
                    Report::new(pgrx::PgSqlErrorCode::ERRCODE_UNDEFINED_OBJECT, message)
                        .hint(hint)
                        .into(),
                );
                transaction(|| self.stamp_end(end))?;
            }
            (false, stored) => transaction(|| self.close_out(end, Ending::Commit(stored)))?,
        }
        Ok(self.after_commit(end.next)?)
    }

    /// Applies what arrived for a table while it was copied, and makes it ready, in one commit.
    pub fn drain_backlog(&mut self, table: &Table) -> Result<(), Box<ErrorReport>> {
        let (subscription, session) = (&*self.subscription, self.session);
        let ready = vec![Table {
            state: TableState::Ready,
            ..table.clone()
        }];
        let mut applier = transaction(|| Applier::new(subscription, session.origin().id(), ready))?;
        let mut attempt = |careful| {
            applier.set_pace(careful, false);
            let outcome = transaction(|| {
                if !table.mark_ready()? {
                    return Ok(());
                }
                let mut skipped = false;
                quarantine::read_stored(MessageStore::Backlog, table.id, |bytes, message| {
                    match message {
                        Message::Begin(source) => {
                            self.feed.keep_alive();
                            skipped = Some(source.lsn) == subscription.skip_lsn;
                            applier.begin(source);
                            session.set_for_later(source.lsn, timestamp(source.time)?)
                        }
                        Message::Change(change)
                            if !skipped || matches!(change, Change::Relation(_)) =>
                        {
                            applier.apply(bytes, change)
                        }
                        _ => Ok(()),
                    }
                })?;
                applier.finish()?;
                crash_point::reached("in_hand_over");
                MessageStore::Backlog.delete(table.id)?;
                errors::clear(subscription.id, table.id)?;
                session.set_for_later(self.feed.progress.recorded(), timestamp(server::now())?)
            });
            outcome.map_err(|error| applier.rolled_back(error))
        };
        attempt(false).or_else(|_| attempt(true))
    }
}

/// How a spooled transaction ends here.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// With the id of the stored form that this commit replaces, if it has one.
    Commit(Option<i64>),
    Prepare(Xid),
}
