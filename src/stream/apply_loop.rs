//! Turning the stream into local transactions.
//!
//! While all is well, source transactions are applied as they arrive, in groups. After an error the
//! group is rolled back and its transactions are spooled and applied alone, with no shortcut, so
//! that the right one is blamed. Those that must be seen whole before they are applied take that
//! second way from the start.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::apply::applier::{Applier, Request};
use crate::apply::timestamp;
use crate::catalog::errors::{self, ErrorReport, STREAM};
use crate::catalog::subscription::{Format, OnConflict, OnError, Subscription};
use crate::catalog::tables;
use crate::ddl;
use crate::error::{Error, Result};
use crate::error_class::{self, Kind};
use crate::lsn::Lsn;
use crate::origin::OriginSession;
use crate::pg::backend::{process, server};
use crate::pg::transaction::transaction;
use crate::protocol::Malformed;
use crate::protocol::pgoutput::{End, Message, SourceXact, Xid};
use crate::provider::Provider;
use crate::quarantine::Quarantine;
use crate::receive::spool::Spool;
use crate::receive::walsender::WalSenderSource;
use crate::shmem::{Field, SharedState};
use crate::stream::spooled::Ending;
use crate::{crash_point, settings};

/// A group ends at the first of these. They bound how long its locks are held, and how much an
/// error undoes.
const GROUP_TIME: Duration = Duration::from_millis(100);
const GROUP_BYTES: usize = 4 << 20;

/// We are behind if a transaction is sent this long after its commit, by the provider's clock
/// alone.
const BEHIND: i64 = 20_000;
const FAR_BEHIND: i64 = 1_000_000;
/// While behind, an empty socket is tried this many times before the group is committed.
const TRIES_BEFORE_COMMIT: u32 = 4;

/// After a conflict, rows are looked up before they are written, for this long.
const WARY_FOR: Duration = Duration::from_secs(30);

pub(super) const OUT_OF_PLACE: Malformed = Malformed::Invalid("a message is out of place");

/// Why the stream stops.
pub enum Halt {
    /// It can go on at once, over a new connection.
    Reconnect,
    Failed(Box<ErrorReport>),
}

impl<E: Into<Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Halt::Failed(error.into().into())
    }
}

/// What the worker has learnt, and keeps from one connection to the next.
#[derive(Default)]
pub struct RetryState {
    /// Transactions up to this one are applied alone and carefully.
    pub careful_until: Lsn,
    pub needs_text: bool,
    pub schema_known_to: Lsn,
    /// If an error stands in the catalog: the position past which it no longer does.
    pub standing_error: Option<Lsn>,
    pub last_conflict: Option<Instant>,
}

pub struct ApplyLoop<'a> {
    pub subscription: &'a mut Subscription,
    pub entry: SharedState,
    pub(super) session: &'a OriginSession,
    pub lessons: &'a mut RetryState,
    pub feed: WalSenderSource,
    pub applier: Applier,
    pub quarantine: Quarantine,
    /// Large transactions that are still open on the provider.
    pub(super) streamed: FxHashMap<Xid, Spool>,
    /// A group ends when it has this many: a quarter of the server's lock table.
    most_locks: usize,
    pub last_commit: Instant,
}

impl<'a> ApplyLoop<'a> {
    pub fn start(
        subscription: &'a mut Subscription,
        entry: SharedState,
        session: &'a OriginSession,
        lessons: &'a mut RetryState,
        mut provider: Provider,
    ) -> Result<Self> {
        let (id, start) = (subscription.id, session.progress());
        let (mut applier, quarantine) = transaction(|| {
            Ok((
                Applier::new(subscription, session.origin().id(), tables::load(id)?)?,
                Quarantine::load(id)?,
            ))
        })?;
        // What may be stored for later is asked for as text, which fits whatever the columns are by
        // then.
        let options = &subscription.options;
        let may_store =
            options.on_error == OnError::Quarantine || options.two_phase || !quarantine.is_empty();
        applier.binary_by_choice =
            options.format == Format::Auto && !lessons.needs_text && !may_store;
        applier.schema_known_to = lessons.schema_known_to;
        let sender_timeout: u64 = provider
            .value("SELECT setting::int8 FROM pg_settings WHERE name = 'wal_sender_timeout'")?;
        provider.start_streaming(
            subscription,
            start,
            applier.binary_by_choice || options.format == Format::Binary,
        )?;
        Ok(ApplyLoop {
            feed: WalSenderSource::new(
                provider,
                start,
                Some(Duration::from_millis(sender_timeout)).filter(|limit| !limit.is_zero()),
            ),
            streamed: FxHashMap::default(),
            most_locks: server::lock_capacity() / 4,
            last_commit: Instant::now(),
            subscription,
            entry,
            session,
            lessons,
            applier,
            quarantine,
        })
    }

    /// Deals with what comes next, up to the end of a local transaction. False if nothing has
    /// arrived.
    pub fn step(&mut self) -> Result<bool, Halt> {
        if !self.feed.advance()? {
            return Ok(false);
        }
        match Message::parse(self.feed.message())? {
            Message::Begin(source) if self.goes_straight(source) => self.apply_group(source)?,
            Message::Begin(source) | Message::BeginPrepare(source) => {
                self.spool_and_apply(source)?
            }
            Message::StreamStart { xid, first } => self.spool_block(xid, first)?,
            Message::StreamAbort { xid, subxid } if xid == subxid => {
                drop(self.streamed.remove(&xid))
            }
            Message::StreamAbort { xid, subxid } => {
                self.streamed
                    .entry(xid)
                    .and_modify(|spool| spool.abort_subtransaction(subxid));
            }
            Message::StreamCommit(xid, end) => {
                let mut spool = self.streamed.remove(&xid).ok_or(OUT_OF_PLACE)?;
                self.apply_alone(&mut spool, end, Ending::Commit(None))?;
            }
            Message::StreamPrepare(xid, end) => {
                let mut spool = self.streamed.remove(&xid).ok_or(OUT_OF_PLACE)?;
                self.prepare(&mut spool, xid, end)?;
            }
            Message::CommitPrepared(xid, end) => self.finish_prepared(xid, end, true)?,
            Message::RollbackPrepared(xid, end) => self.finish_prepared(xid, end, false)?,
            Message::Remark => {}
            _ => return Err(OUT_OF_PLACE.into()),
        }
        Ok(true)
    }

    #[inline]
    fn goes_straight(&self, source: SourceXact) -> bool {
        source.lsn > self.lessons.careful_until
            && self.quarantine.is_empty()
            && Some(source.lsn) != self.subscription.skip_lsn
    }

    fn lag(&self, source: SourceXact) -> i64 {
        self.feed.sent_at.saturating_sub(source.time)
    }

    fn is_behind(&self, source: SourceXact) -> bool {
        self.lag(source) > BEHIND && settings::fast_paths()
    }

    pub(super) fn expects_conflicts(&self) -> bool {
        self.lessons
            .last_conflict
            .is_some_and(|at| at.elapsed() < WARY_FOR)
    }

    pub(super) fn note_pending(&mut self, source: SourceXact) {
        self.entry.set(Field::BehindSince, source.time as u64);
        self.entry.set(
            Field::Received,
            self.entry.get(Field::Received).max(source.lsn.into()),
        );
    }

    /// Moves to the next message of a transaction that has begun, however long it takes.
    #[inline]
    pub(super) fn await_message(&mut self, source: SourceXact) -> Result<()> {
        process::check_interrupts();
        while !self.advance(source)? {
            self.feed.wait(Duration::from_secs(1))?;
        }
        Ok(())
    }

    #[inline]
    fn advance(&mut self, latest: SourceXact) -> Result<bool> {
        match self.is_behind(latest) {
            true => self.feed.advance_unhurried(self.lag(latest) > FAR_BEHIND),
            false => self.feed.advance(),
        }
    }

    /// The current message is the group's first `Begin`.
    fn apply_group(&mut self, first: SourceXact) -> Result<(), Halt> {
        self.note_pending(first);
        self.feed.put_back();
        self.feed.set_mark();
        self.feed.advance()?;
        let was_wary = self.expects_conflicts();
        self.applier.set_pace(false, was_wary);
        // With commit times tracked, each source transaction needs a commit of its own to carry its
        // time.
        let groups = self.subscription.options.group_transactions
            && settings::fast_paths()
            && !server::tracks_commit_times();
        let (began, changes) = (Instant::now(), self.entry.get(Field::Changes));
        let outcome = transaction(|| {
            let mut source = first;
            loop {
                let end = self.apply_as_it_comes(source)?;
                crash_point::reached("in_group");
                let may_grow = groups
                    && !self.applier.should_commit
                    && self.applier.locks() < self.most_locks
                    && self.feed.bytes_since_mark() < GROUP_BYTES
                    && self.entry.get(Field::Changes) == changes
                    && began.elapsed() < GROUP_TIME;
                match if may_grow {
                    self.next_in_group(source)?
                } else {
                    None
                } {
                    Some(next) => source = next,
                    None => {
                        self.applier.flush(|| self.feed.read_ahead())?;
                        return self
                            .applier
                            .finish()
                            .and_then(|()| self.stamp_end(end))
                            .map(|()| end);
                    }
                }
            }
        });
        let error = match outcome {
            Ok(end) => {
                self.feed.clear_mark();
                return Ok(self.after_commit(end.next)?);
            }
            Err(error) => error,
        };
        let trouble = self.applier.rolled_back(error);
        let is_first_conflict =
            trouble.report.sqlstate == "23505" && self.has_policy() && !was_wary;
        if error_class::kind(trouble.report.sqlstate) == Kind::Connection {
            return Err(Halt::Failed(Box::new(ErrorReport {
                relation: None,
                lsn: None,
                ..*trouble
            })));
        } else if is_first_conflict {
            self.lessons.last_conflict = Some(Instant::now());
        } else if !self.serve_request()? {
            self.lessons.careful_until = self.applier.source().lsn;
        }
        if self.feed.rewind() {
            Ok(())
        } else {
            Err(Halt::Reconnect)
        }
    }

    #[inline]
    fn apply_as_it_comes(&mut self, source: SourceXact) -> Result<End> {
        self.applier.begin(source);
        self.session
            .set_for_later(source.lsn, timestamp(source.time)?)?;
        loop {
            self.await_message(source)?;
            let message = self.feed.message();
            match Message::parse(message)? {
                Message::Change(change) => self.applier.apply(message, change)?,
                Message::Commit(end) if end.source.lsn == source.lsn => return Ok(end),
                Message::Remark => {}
                _ => return Err(OUT_OF_PLACE.into()),
            }
        }
    }

    /// The next transaction, if it is here already or is plainly on its way. When we are current,
    /// none is waited for.
    #[inline]
    fn next_in_group(&mut self, last: SourceXact) -> Result<Option<SourceXact>> {
        let mut tries = 0;
        while !self.advance(last)? {
            tries += 1;
            // A keepalive past the last commit says that the provider has nothing more.
            if tries == TRIES_BEFORE_COMMIT
                || !self.is_behind(last)
                || self.feed.keepalive > last.lsn
            {
                return Ok(None);
            }
        }
        match Message::parse(self.feed.message()) {
            Ok(Message::Begin(next)) if self.goes_straight(next) => Ok(Some(next)),
            _ => {
                self.feed.put_back();
                Ok(None)
            }
        }
    }

    pub(super) fn stamp_end(&self, end: End) -> Result<()> {
        self.session.set_transaction_origin(
            end.next.max(self.feed.progress.recorded()),
            timestamp(end.source.time)?,
        )
    }

    pub(super) fn has_policy(&self) -> bool {
        self.subscription.options.on_conflict != OnConflict::Error
    }

    /// Does what the applier asked for when it failed. Returns whether it had asked for anything.
    pub(super) fn serve_request(&mut self) -> Result<bool, Halt> {
        match self.applier.request.take() {
            Some(Request::TextFormat) => {
                self.lessons.needs_text = true;
                Err(Halt::Reconnect)
            }
            Some(Request::SchemaCheck) => self.follow_schema().map(|()| true),
            None => Ok(false),
        }
    }

    /// Brings the local tables up to the provider's present ones.
    pub fn follow_schema(&mut self) -> Result<(), Halt> {
        let known_to = ddl::follow::catch_up(self.subscription)?;
        self.lessons.schema_known_to =
            known_to.max((u64::from(self.applier.source().lsn) + 1).into());
        self.applier.schema_known_to = self.lessons.schema_known_to;
        self.applier
            .set_tables(transaction(|| tables::load(self.subscription.id))?);
        // New tables need a copy.
        self.entry.add(Field::Changes, 1);
        Ok(())
    }

    pub(super) fn after_commit(&mut self, position: Lsn) -> Result<()> {
        crash_point::reached("after_commit");
        if self.applier.committed(Some(self.entry)) > 0 {
            self.lessons.last_conflict = Some(Instant::now());
        }
        self.feed
            .progress
            .committed(position, server::last_commit());
        self.last_commit = Instant::now();
        self.publish()?;
        process::report_statistics(false);
        Ok(())
    }

    /// Shows how far we have come. An error that we are past is cleared first, for whoever waits
    /// for this position.
    pub fn publish(&mut self) -> Result<()> {
        let applied = self.feed.progress.applied();
        if self.lessons.standing_error.is_some_and(|lsn| applied > lsn) {
            transaction(|| errors::clear(self.subscription.id, STREAM))?;
            self.lessons.standing_error = None;
        }
        if self.lessons.standing_error.is_none() {
            self.entry.set(Field::Launches, 0);
        }
        self.entry.set(
            Field::Received,
            self.entry.get(Field::Received).max(applied.into()),
        );
        self.entry.set(Field::Applied, applied.into());
        Ok(())
    }

    /// Commits the position alone, for a stretch of the provider's WAL that held nothing for us.
    pub fn record_position(&mut self) -> Result<()> {
        let position = self.feed.progress.applied();
        transaction(|| {
            self.session
                .set_transaction_origin(position, timestamp(server::now())?)
        })?;
        self.after_commit(position)
    }
}
