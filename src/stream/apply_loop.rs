//! The state of one connection's stream, and the dispatch of what arrives between transactions.

use std::rc::Rc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::group::Grouping;
use super::lock_waits::LockWaits;
use super::parallel::Parallel;
use super::prefetch::Prefetcher;
use super::recovery::{Recovery, RetryState, Tries, decide};
use super::schema::SchemaWatch;
use super::spooled::Ending;
use crate::apply::{Applier, ApplyError, ApplyMode, Counts, Failure, timestamp};
use crate::catalog::errors::{self, ErrorReport, STREAM};
use crate::catalog::options::{Format, OriginFilter};
use crate::catalog::subscription::Subscription;
use crate::catalog::{tables, tombstones};
use crate::error::{Error, Result};
use crate::error_class::ErrorClass;
use crate::lsn::Lsn;
use crate::mapping::messages::Translator;
use crate::origin::OriginSession;
use crate::pg::backend::{process, server};
use crate::pg::transaction::transaction;
use crate::protocol::Malformed;
use crate::protocol::pgoutput::{End, Message, SourceXact, Xid};
use crate::provider::slot::StreamRequest;
use crate::quarantine::Quarantine;
use crate::receive::{ChangeSource, REPORT_INTERVAL, Receiver, Spool, Urgency};
use crate::relmap::SubscribedTables;
use crate::shmem::{Counter, Shared, TableCounter};
use crate::{crash_point, settings};

pub(super) const OUT_OF_PLACE: Malformed = Malformed::Invalid("a message is out of place");

/// Why the stream stops.
pub enum Halt {
    /// It can go on at once over a new connection, which it needs for this reason.
    Reconnect(&'static str),
    Failed(Box<ErrorReport>),
}

impl<E: Into<Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Halt::Failed(error.into().into())
    }
}

#[derive(PartialEq, Eq)]
pub enum Step {
    Worked,
    /// Nothing has arrived.
    Idle,
}

/// Makes the position that follows a source transaction commit with the open local one.
pub(super) fn stamp(session: &OriginSession, end: End) -> Result<()> {
    // A transaction that was prepared before `two_phase` was on is sent late, with its commit,
    // and must not move the origin back.
    let position = end.next.max(session.committed()?);
    session.set_transaction_origin(position, timestamp(end.source.time)?)
}

/// Its fields are shared only with the other files of this folder, which hold its handlers.
pub struct ApplyLoop<S> {
    pub(super) subscription: Subscription,
    pub(super) shared: Shared,
    pub(super) session: Rc<OriginSession>,
    pub(super) retry: RetryState,
    pub(super) receiver: Receiver<S>,
    pub(super) applier: Applier,
    pub(super) quarantine: Quarantine,
    pub(super) grouping: Grouping,
    pub(super) lock_waits: LockWaits,
    pub(super) schema: SchemaWatch,
    pub(super) prefetcher: Prefetcher,
    pub(super) parallel: Option<Parallel>,
    table_counter: Option<TableCounter>,
    /// Large transactions that are still open on the provider.
    pub(super) streamed: FxHashMap<Xid, Spool>,
    committed_at: Instant,
    started_at: Lsn,
    /// Messages have arrived that the mapping would now restate otherwise.
    is_mapping_stale: bool,
}

impl<S: ChangeSource> ApplyLoop<S> {
    /// Has `open` start a source, from the position that the session's origin holds.
    pub fn start(
        subscription: &Subscription,
        shared: Shared,
        session: Rc<OriginSession>,
        mut retry: RetryState,
        open: impl FnOnce(&StreamRequest) -> Result<S>,
    ) -> Result<Self> {
        let (mut applier, quarantine) = transaction(|| {
            let tables = tables::load(subscription.id)?;
            let applier = Applier::new(subscription, session.origin().id(), tables)?;
            Ok((applier, Quarantine::load(subscription)?))
        })?;

        let options = &subscription.options;
        let choice =
            (options.format == Format::Auto).then(|| retry.format.choose(options, &quarantine));
        let text_cause = choice.as_ref().and_then(|it| it.as_ref().err().copied());
        shared.statistics().set_text_cause(text_cause);
        if let Some(Ok(types)) = choice {
            applier.note_binary_by_choice(types);
        }
        let request = StreamRequest {
            slot_name: &subscription.slot_name,
            publications: &subscription.publications,
            start: session.progress(),
            binary: applier.is_binary_by_choice() || options.format == Format::Binary,
            streaming: options.streaming,
            two_phase: options.two_phase,
            only_without_origin: options.origin == OriginFilter::None,
            logical_messages: false,
        };
        let source = open(&request)?;
        subscription.log(format_args!(
            "streams from slot \"{}\" at {}, in {}",
            request.slot_name,
            request.start,
            if request.binary { "binary" } else { "text" }
        ));
        let mut apply_loop = ApplyLoop {
            subscription: subscription.clone(),
            receiver: Receiver::new(source, request.start),
            streamed: FxHashMap::default(),
            committed_at: Instant::now(),
            started_at: request.start,
            is_mapping_stale: false,
            shared,
            session,
            retry,
            applier,
            quarantine,
            grouping: Grouping::new(),
            lock_waits: LockWaits::default(),
            schema: SchemaWatch::default(),
            prefetcher: Prefetcher::default(),
            parallel: None,
            table_counter: None,
        };
        if let Some(translator) = Translator::new(subscription)? {
            apply_loop.receiver.filter = Some(Box::new(translator));
        }
        apply_loop.note_prepared()?;
        apply_loop.refresh_schema()?;
        Ok(apply_loop)
    }

    /// Ends the connection, and gives back what the next one should know.
    pub fn stop(self) -> RetryState {
        self.retry
    }

    /// Deals with what comes next, up to the end of a local transaction.
    pub fn step(&mut self) -> Result<Step, Halt> {
        self.require_text_beside_quarantine()?;
        self.require_present_mapping()?;
        if self.applier.relmap().lacks_description() && self.applied() > self.started_at {
            return Err(Halt::Reconnect("a table was not described"));
        }
        if settings::fast_paths() {
            self.receiver.gather()?;
        }
        if self.try_round()? {
            return Ok(Step::Worked);
        }
        if !self.receiver.advance()? {
            self.return_to_binary()?;
            return Ok(Step::Idle);
        }
        match Message::parse(self.receiver.message())? {
            Message::Begin(_, source) if self.gate().admits(source) => self.apply_group(source)?,
            Message::Begin(_, source) | Message::BeginPrepare(source) => {
                self.spool_and_apply(source)?
            }
            Message::StreamStart { xid, first } => self.spool_stream_block(xid, first)?,
            Message::StreamAbort { xid, subxid } => self.abort_streamed(xid, subxid),
            Message::StreamCommit(xid, end) => {
                let spool = self.streamed.remove(&xid).ok_or(OUT_OF_PLACE)?;
                self.apply_spooled(&spool, end, Ending::Commit)?;
            }
            Message::StreamPrepare(xid, end) => {
                let spool = self.streamed.remove(&xid).ok_or(OUT_OF_PLACE)?;
                self.handle_prepare(&spool, xid, end)?;
            }
            Message::CommitPrepared(xid, end) => self.handle_commit_prepared(xid, end)?,
            Message::RollbackPrepared(xid, end) => self.handle_rollback_prepared(xid, end)?,
            Message::Remark(_) => {}
            _ => return Err(OUT_OF_PLACE.into()),
        }
        Ok(Step::Worked)
    }

    /// Decides what to do about a failure, and gets ready for it. With `Ok`, the caller applies the
    /// transaction again or, if that is what it says, sets it aside.
    pub(super) fn recover(
        &mut self,
        failure: Failure,
        mode: ApplyMode,
        row_by_row: u32,
    ) -> Result<(Recovery, Box<ErrorReport>), Halt> {
        // The transaction under way is not to blame for a message that was read ahead, nor for a
        // lost connection.
        if self.receiver.has_lost_message || failure.error.class() == Some(ErrorClass::Connection) {
            return Err(Halt::Failed(Box::new(ErrorReport {
                relation: None,
                row_key: None,
                lsn: None,
                ..*failure.into_report()
            })));
        }
        let (lsn, relation) = (failure.lsn, failure.relation);
        let outgrown = self.outgrown(lsn, relation);
        let tries = Tries {
            mode,
            row_by_row,
            schema_is_known: self.is_schema_known(lsn, relation),
            is_outgrown: outgrown.is_some(),
        };
        let recovery = decide(&failure.error, tries, &self.subscription.options);
        let has_lost_partition = matches!(failure.error, ApplyError::LostPartition { .. });
        let bypassed = match &failure.error {
            ApplyError::SentForRelative { relatives, .. } => relatives.clone(),
            _ => Vec::new(),
        };
        let mut report = failure.into_report();
        self.lock_waits.explain(&mut report.report);
        match recovery {
            Recovery::Retry(slower) => self.retry.slow_down(slower, lsn),
            Recovery::RefreshSchema => self.await_schema(lsn, relation)?,
            Recovery::Heal if !bypassed.is_empty() => self.heal_bypassed(&bypassed)?,
            Recovery::Heal => match outgrown.filter(|_| !has_lost_partition) {
                Some(table) => self.overtake(&table, &report.report)?,
                None => self.heal_lost_partition(relation)?,
            },
            Recovery::LearnTypes => self.learn_types(relation)?,
            Recovery::Reconnect => self.require_text(lsn)?,
            Recovery::Quarantine => {}
            Recovery::Stop => return Err(Halt::Failed(report)),
        }
        self.require_present_mapping()?;
        Ok((recovery, report))
    }

    fn require_present_mapping(&self) -> Result<(), Halt> {
        match self.is_mapping_stale {
            true => Err(Halt::Reconnect(
                "another rule of its mapping holds for a table",
            )),
            false => Ok(()),
        }
    }

    pub fn source(&mut self) -> &mut S {
        self.receiver.source()
    }

    /// Whether the latest transaction was sent seconds after its commit.
    pub fn is_far_behind(&self) -> bool {
        self.receiver.is_far_behind()
    }

    pub fn tables(&self) -> &SubscribedTables {
        self.applier.tables()
    }

    pub fn reload_tables(&mut self) -> Result<()> {
        let tables = transaction(|| tables::load(self.subscription.id))?;
        self.applier.set_tables(tables);
        self.note_owed_work();
        self.note_tables_for_workers();
        self.table_counter = None;
        let tables = self.applier.tables().iter().map(|it| it.local_oid);
        self.table_counter = self
            .shared
            .table_counts()
            .open(self.subscription.id, tables);
        if let Some(filter) = &mut self.receiver.filter {
            self.is_mapping_stale |= !filter.reload()?;
        }
        let options = &self.subscription.options;
        if options.policies().any(|it| options.is_two_way(it)) {
            transaction(tombstones::keep_triggers)?;
        }
        Ok(())
    }

    /// Takes in what SQL functions can change without stopping the worker.
    pub fn reload(&mut self, skip_lsn: Option<Lsn>) -> Result<()> {
        self.subscription.skip_lsn = skip_lsn;
        transaction(|| self.quarantine.reload())?;
        self.reload_tables()
    }

    pub(super) fn note_pending(&self, source: SourceXact) {
        let statistics = self.shared.statistics();
        statistics.note_pending(source.lsn, source.time);
    }

    pub(super) fn after_commit(&mut self, position: Lsn, counts: Counts) -> Result<()> {
        self.after_commit_at(position, server::last_commit(), &counts)
    }

    /// `local_end` is where the commit ends in our WAL.
    pub(super) fn after_commit_at(
        &mut self,
        position: Lsn,
        local_end: Lsn,
        counts: &Counts,
    ) -> Result<()> {
        crash_point::reached("after_commit");
        let statistics = self.shared.statistics();
        statistics.add(Counter::Transactions, counts.transactions);
        for &(table, rows) in &counts.rows {
            statistics.add(Counter::Inserts, rows.inserts);
            statistics.add(Counter::Updates, rows.updates);
            statistics.add(Counter::Deletes, rows.deletes);
            self.table_counter.iter().for_each(|it| it.add(table, rows));
        }
        statistics.add(Counter::Conflicts, counts.conflicts);
        if counts.conflicts > 0 {
            self.retry.note_conflict();
        }
        let feedback = self.receiver.feedback();
        feedback.committed(position, local_end);
        self.committed_at = Instant::now();
        self.show_progress()?;
        process::report_statistics(false);
        Ok(())
    }

    /// An error that we are past is cleared first, for whoever waits for this position.
    fn show_progress(&mut self) -> Result<()> {
        let applied = self.applied();
        if self.retry.standing_error().is_some_and(|lsn| applied > lsn) {
            transaction(|| errors::clear(self.subscription.id, STREAM))?;
            self.retry.clear_standing_error();
        }
        if self.retry.standing_error().is_none() {
            self.shared.reset_backoff();
        }
        self.shared.statistics().note_applied(applied);
        Ok(())
    }

    pub fn applied(&mut self) -> Lsn {
        self.receiver.feedback().applied()
    }

    /// Does what is due once all that has arrived is committed. `is_awaited` says that the
    /// provider's commits may be waiting for our word, and `urgency` how soon to confirm a stretch
    /// with no change, from its start and its end. Returns how soon to call it again, if that
    /// matters.
    pub fn rest(
        &mut self,
        is_awaited: bool,
        urgency: impl FnOnce(Lsn, Lsn) -> Urgency,
    ) -> Result<Option<Duration>> {
        self.receiver.note_idle();
        self.shared.statistics().note_idle();
        self.show_progress()?;
        // A provider that shuts down asks again and again, until it hears that all is flushed.
        let is_asked = self.receiver.is_reply_wanted();
        let is_urgent = is_awaited || is_asked;
        let feedback = self.receiver.feedback();
        let urgency = if is_asked || feedback.applied() == feedback.recorded() {
            Urgency::Now
        } else {
            urgency(feedback.recorded(), feedback.applied())
        };
        if feedback.should_record(self.committed_at.elapsed(), urgency) {
            self.record_position()?;
        }
        if is_urgent {
            if self.receiver.feedback().awaits_flush() {
                // Reading it flushes the commit that holds it, whichever process made that.
                self.session.progress();
            }
            self.receiver.report();
        }
        let has_reported = is_urgent || self.receiver.report_if_due();
        let feedback = self.receiver.feedback();
        Ok(if !has_reported || feedback.awaits_flush() {
            Some(REPORT_INTERVAL)
        } else if feedback.applied() > feedback.recorded() {
            Some(if urgency == Urgency::Soon {
                REPORT_INTERVAL
            } else {
                Duration::from_secs(1)
            })
        } else {
            None
        })
    }

    /// Commits the position alone, for a stretch of the provider's WAL that held nothing for us.
    fn record_position(&mut self) -> Result<()> {
        let position = self.applied();
        let now = timestamp(server::now())?;
        transaction(|| self.session.set_transaction_origin(position, now))?;
        self.after_commit(position, Counts::default())
    }

    /// Sleeps until something may have arrived or the process is woken, for at most `limit`.
    pub fn wait(&mut self, limit: Duration) -> Result<()> {
        self.receiver.wait(limit)
    }

    /// Tells the provider at once how far we have come.
    pub fn report(&mut self) {
        self.receiver.report();
    }

    /// For long work between two steps, so that the provider does not give us up.
    pub fn keep_alive(&mut self) {
        self.receiver.keep_alive();
    }
}
