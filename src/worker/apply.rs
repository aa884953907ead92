//! The apply worker: one process for each subscription, which makes the slot and keeps a stream
//! going. Between the stream's transactions it sees to the catalog, the copies and the provider.
//!
//! After an error that it cannot get past, it records the error and exits. The launcher starts it
//! again, with backoff.

use std::ffi::CStr;
use std::rc::Rc;
use std::time::Duration;

use super::monitor::ProviderMonitor;
use super::owner::OwnerWatch;
use super::scheduler::SyncScheduler;
use super::source::{Batching, Source};
use super::{
    Assignment, enter, long_patience, parallel, publications, report_error, slot, tablesync,
};
use crate::catalog::errors::{self, ErrorReport, STREAM};
use crate::catalog::options::Format;
use crate::catalog::provider_record::{ProviderRecord, PublicationChange};
use crate::catalog::subscription::{Purpose, SlotState, Subscription};
use crate::catalog::tables::TableState;
use crate::catalog::{message_store, tables};
use crate::error::{Report, Result};
use crate::error_class::ErrorClass;
use crate::lsn::Lsn;
use crate::migrate::steps::Steps;
use crate::migrate::switch;
use crate::origin::{OriginSession, ReplicationOrigin};
use crate::pg::backend::{process, server};
use crate::pg::report::catch;
use crate::pg::transaction::{self, transaction};
use crate::provider::slot::StreamRequest;
use crate::provider::{Capability, Provider, Refusal, usual_patience};
use crate::receive::{Batches, CAUGHT_UP, ChangeStream, REPORT_INTERVAL, Urgency};
use crate::settings;
use crate::shmem::{Counter, Shared, TextCause};
use crate::stream::{ApplyLoop, Halt, RetryState, Step, await_departure};

const WAITING: &CStr = c"waiting for changes";

const MIGRATION_HAS_WORK: &str = "its migration has work";

pub(super) type Stream = ApplyLoop<Source>;

pub fn main(argument: &str) -> Result<()> {
    let assignment = Assignment::read(argument);
    let Some(shared) = assignment.shared().filter(|shared| shared.become_worker()) else {
        return Ok(());
    };
    let generation = shared.generation();
    let Some(subscription) = enter(shared, assignment.subscription)? else {
        shared.remove(assignment.subscription);
        return Ok(());
    };
    if subscription.owner() != shared.owner() {
        shared.set_owner(subscription.owner());
        return Ok(());
    }
    let mut worker = ApplyWorker {
        owner: OwnerWatch::new(subscription.owner())?,
        detour: None,
        detoured_to: Lsn::ZERO,
        copied_to: Lsn::ZERO,
        migration: Steps::of(&subscription)?,
        subscription,
        shared,
        session: None,
        scheduler: SyncScheduler::new(shared),
        monitor: ProviderMonitor::new(shared),
        batching: Batching::new(),
    };
    let outcome = catch(|| worker.run()).unwrap_or_else(|caught| {
        transaction::abandon();
        Err(caught.into_error().into())
    });
    match outcome {
        Ok(Exit::NothingToDo) => shared.set_idle_in(generation),
        Ok(Exit::SettingsChanged) => shared.launch_at_once(),
        Err(error) => report_error(&worker.subscription, shared, STREAM, &error)?,
    }
    Ok(())
}

enum Exit {
    /// The subscription is disabled, or belongs to another database.
    NothingToDo,
    SettingsChanged,
}

struct ApplyWorker {
    subscription: Subscription,
    shared: Shared,
    /// It is set up once the slot's starting point is in the origin, which cannot be set while a
    /// session holds it.
    session: Option<Rc<OriginSession>>,
    scheduler: SyncScheduler,
    monitor: ProviderMonitor,
    batching: Batching,
    owner: OwnerWatch,
    /// The stream must reach this change with the earlier publications.
    detour: Option<PublicationChange>,
    /// Where the last one ended. The origin may be short of that, if nothing came.
    detoured_to: Lsn,
    /// The position of the latest copy.
    copied_to: Lsn,
    migration: Option<Steps>,
}

/// What the present connection was opened with.
struct Terms {
    record: ProviderRecord,
    /// We chose the binary format, which the user did not ask for.
    chose_binary: bool,
    in_batches: bool,
}

impl ApplyWorker {
    fn run(&mut self) -> Result<Exit, Box<ErrorReport>> {
        let id = self.subscription.id;
        await_departure(self.shared);
        let Some(origin) = transaction(|| self.subscription.origin())? else {
            return Ok(Exit::NothingToDo);
        };
        self.shared
            .statistics()
            .note_applied(origin.progress(false)?);
        let needs_slot = matches!(
            self.subscription.slot_state,
            SlotState::Wanted | SlotState::Creating
        );
        if !self.subscription.enabled && !needs_slot {
            return Ok(Exit::NothingToDo);
        }
        self.subscription.log("has started its apply worker");
        if let Some(steps) = &mut self.migration {
            process::report_activity(true, c"restoring the schema");
            switch::settle_if_abandoned(&self.subscription)?;
            steps.begin(&self.subscription)?;
            if needs_slot {
                transaction(|| errors::clear(id, STREAM))?;
            }
        }
        process::report_activity(true, c"connecting");
        let mut provider = self.connect()?;
        if needs_slot {
            provider = self.create_slot_and_copy(&origin, provider)?;
        }
        if !self.subscription.enabled {
            transaction(|| errors::clear(id, STREAM))?;
            return Ok(Exit::NothingToDo);
        }
        let mut retry = RetryState::new(transaction(|| errors::standing(id))?);
        loop {
            let (mut stream, terms) = self.start_stream(&origin, provider, retry)?;
            let outcome = catch(|| self.follow(&mut stream, &terms.record));
            let outcome = outcome.unwrap_or_else(|caught| {
                transaction::abandon();
                Err(caught.into_error().into())
            });
            let position = stream.applied();
            retry = stream.stop();
            await_departure(self.shared);
            let reason = match outcome {
                Ok(()) => return Ok(Exit::SettingsChanged),
                Err(Halt::Reconnect(reason)) => reason,
                Err(Halt::Failed(error)) => self.get_past(error, position, &terms, &mut retry)?,
            };
            self.subscription
                .log(format_args!("connects again, because {reason}"));
            if let Some(steps) = self
                .migration
                .as_mut()
                .filter(|_| reason == MIGRATION_HAS_WORK)
            {
                process::report_activity(true, c"restoring the schema");
                steps.run(&self.subscription)?;
            }
            provider = self.connect()?;
        }
    }

    /// If the provider has refused a stream that we can ask for in another way, gets ready for that
    /// and says why. Otherwise it gives the error back.
    fn get_past(
        &mut self,
        error: Box<ErrorReport>,
        position: Lsn,
        terms: &Terms,
        retry: &mut RetryState,
    ) -> Result<&'static str, Box<ErrorReport>> {
        if terms.in_batches && ErrorClass::of(error.report.sqlstate) == ErrorClass::Connection {
            self.give_up_batches(&error.report);
            return Ok("batches have failed");
        }
        match Refusal::of(&error.report) {
            Some(Refusal::MissingPublication) => {
                let session = self.session.as_ref().expect("a stream has a session");
                let start = session.progress();
                match terms.record.changes.iter().find(|it| it.lsn > start) {
                    Some(change) if self.detour.is_none() => {
                        self.detour = Some(change.clone());
                        Ok("a publication is younger than its position")
                    }
                    _ => Err(publications::missing(error.report, position)),
                }
            }
            Some(Refusal::DifferentColumns) => {
                Err(publications::different_columns(error.report, position))
            }
            Some(Refusal::Other) if terms.chose_binary => {
                retry.note_needs_text(TextCause::Unsendable);
                Ok("the provider could not send a change in binary")
            }
            Some(Refusal::Other) if Refusal::position_in(&error.report.message).is_some() => {
                Err(publications::with_way_out(error))
            }
            _ => Err(error),
        }
    }

    /// That is no error: if the cause is not peculiar to batches, the stream meets it too.
    fn give_up_batches(&mut self, cause: &Report) {
        self.batching.note_ended(false);
        self.subscription
            .log(format_args!("gives up batches: {}", cause.message));
    }

    fn connect(&self) -> Result<Provider> {
        let mut provider = self.subscription.connect(Purpose::Stream)?;
        provider.require_publications(&self.subscription.publications)?;
        Ok(provider)
    }

    /// The first copy uses the slot's own snapshot. While the provider writes little, the stream
    /// waits and begins where the copy ends. Otherwise it begins at once, so that the slot holds no
    /// WAL for the length of the copy. Returns the connection for it.
    fn create_slot_and_copy(
        &mut self,
        origin: &ReplicationOrigin,
        mut provider: Provider,
    ) -> Result<Provider> {
        provider.set_patience(long_patience(self.shared));
        let snapshot = slot::create(&mut self.subscription, origin, &mut provider)?;
        provider.set_patience(usual_patience());
        self.shared.statistics().note_applied(snapshot.lsn);
        self.shared.statistics().note_idle();
        let id = self.subscription.id;
        let has_work = self.subscription.enabled && !transaction(|| tables::all_ready(id))?;
        let start = || tablesync::start_leader(self.shared, Some(&snapshot));
        if let Some(leader) = has_work.then(start).flatten() {
            let limit = Lsn::from(u64::from(snapshot.lsn) + settings::batch_threshold_bytes());
            while !leader.has_exited() {
                if provider.status()?.position > limit {
                    self.scheduler.adopt(leader, provider);
                    return self.connect();
                }
                process::wait(Duration::from_millis(250), None);
            }
        } else if has_work && let Some(sync_slot) = self.shared.claim_sync_slot() {
            tablesync::lead(&self.subscription, self.shared, sync_slot, &snapshot)?;
            sync_slot.release();
        }
        provider.run("COMMIT")?;
        Ok(provider)
    }

    fn start_stream(
        &mut self,
        origin: &ReplicationOrigin,
        mut provider: Provider,
        mut retry: RetryState,
    ) -> Result<(Stream, Terms)> {
        if !provider.has(Capability::Binary) {
            retry.note_needs_text(TextCause::OldProvider);
        }
        let (slot, status, record) = slot::check(&mut self.subscription, origin, &mut provider)?;
        // The stream begins by confirming the origin's position. The worker that committed it may
        // have been stopped while it waited for our own standbys.
        server::wait_for_standbys(server::flushed_wal());
        self.monitor.note(&status, Some(&slot));
        self.monitor.post_lookout(&self.subscription);
        let session = match &self.session {
            Some(session) => session.clone(),
            None => self
                .session
                .insert(Rc::new(origin.setup_session()?))
                .clone(),
        };
        let start = session.progress().max(self.detoured_to);
        if self.detour.is_none() {
            self.detour = publications::needed_detour(&record, start);
        }
        let wants_batches = self.batching.is_possible(&self.subscription, &record)
            && Batching::suits(&status, &slot, session.progress());
        let (subscription, shared) = (self.subscription.clone(), self.shared);
        let mut is_binary = false;
        let open = |request: &StreamRequest| {
            is_binary = request.binary;
            if wants_batches {
                let begin = |second| Batches::start(provider, second, request, Batching::limits());
                match subscription.connect(Purpose::Probe).and_then(begin) {
                    Ok(batches) => {
                        subscription.log("is far behind, and catches up in batches");
                        return Ok(Source::Batches(Box::new(batches)));
                    }
                    Err(error) => self.give_up_batches(&error.into_report()),
                }
                provider = self.connect()?;
                slot::check(&mut self.subscription, origin, &mut provider)?;
            }
            let mut request = *request;
            if let Some(change) = &self.detour {
                request.publications = &change.earlier;
                request.streaming = false;
            }
            let stream = ChangeStream::start(provider, &request)?
                .overlooking(publications::excused(&record, start))
                .ending_at(self.detour.as_ref().map(|change| change.lsn));
            Ok(Source::Stream(Box::new(stream)))
        };
        let mut stream = ApplyLoop::start(&subscription, shared, session, retry, open)?;
        stream.allow_workers(Box::new(move |channel| parallel::start(shared, channel)));
        let terms = Terms {
            record,
            chose_binary: is_binary && subscription.options.format == Format::Auto,
            in_batches: stream.source().batches().is_some(),
        };
        Ok((stream, terms))
    }

    /// Returns `Ok` when the subscription has changed in a way that needs a new worker.
    fn follow(&mut self, stream: &mut Stream, record: &ProviderRecord) -> Result<(), Halt> {
        transaction(message_store::delete_orphaned_backlogs)?;
        process::report_activity(false, WAITING);
        let mut generation_read = None;
        let mut last_step = Step::Idle;
        loop {
            process::check_interrupts();
            process::reload_settings();
            if self.owner.has_changed()? {
                return Ok(());
            }
            let ticket = self.shared.waiting_ticket();
            if ticket.is_some() && self.subscription.options.follow_schema {
                stream.refresh_schema()?;
            }
            let generation = self.shared.generation();
            if generation_read.replace(generation) != Some(generation) && !self.reload(stream)? {
                return Ok(());
            }
            self.tend_migration(stream, ticket.is_some())?;
            if let Some(ticket) = ticket {
                self.shared.serve(ticket);
            }
            self.shared.statistics().set_streaming(true);
            self.scheduler
                .run_if_due(&self.subscription, stream, generation)?;
            stream.tend_schema()?;
            self.monitor
                .probe_if_due(&self.subscription, record, stream)?;

            let step = stream.step()?;
            self.choose_source(stream, record, &step)?;
            match (&last_step, &step) {
                (Step::Idle, Step::Worked) => process::report_activity(true, c"applying changes"),
                (Step::Worked, Step::Idle) => process::report_activity(false, WAITING),
                (Step::Worked, Step::Worked) if self.monitor.is_awaited() => stream.report(),
                _ => {}
            }
            if step == Step::Idle {
                self.rest(stream, generation)?;
            }
            last_step = step;
        }
    }

    /// Ends the connection if the migration has work, for which no table may be busy.
    fn tend_migration(&mut self, stream: &mut Stream, is_awaited: bool) -> Result<(), Halt> {
        let Some(steps) = &mut self.migration else {
            return Ok(());
        };
        let is_settled = !self.scheduler.has_work() && stream.applied() >= self.copied_to;
        if steps.is_due(&self.subscription, is_settled, is_awaited)? {
            // A new table may have taken the name of one that we have yet to rename.
            stream.refresh_schema()?;
            if stream
                .tables()
                .iter()
                .all(|it| it.state == TableState::Ready && it.remote_layout.left_at.is_none())
            {
                return Err(Halt::Reconnect(MIGRATION_HAS_WORK));
            }
        }
        Ok(())
    }

    /// Ends the connection if the other source is now the better one.
    fn choose_source(
        &mut self,
        stream: &mut Stream,
        record: &ProviderRecord,
        step: &Step,
    ) -> Result<(), Halt> {
        if let Some(batches) = stream.source().batches() {
            let statistics = self.shared.statistics();
            statistics.add(Counter::Batches, batches.take_count());
            if let Some(reason) = batches.end().filter(|_| *step == Step::Idle) {
                // Whoever waits for this position need not wait for the new connection too.
                stream.rest(false, |_, _| Urgency::Now)?;
                self.batching.note_ended(reason == CAUGHT_UP);
                return Err(Halt::Reconnect(reason));
            }
        } else if stream.is_far_behind() && self.batching.is_possible(&self.subscription, record) {
            if Batching::would_suit(&self.subscription, stream.applied()) {
                return Err(Halt::Reconnect("it has fallen far behind"));
            }
            self.batching.note_unsuited();
        }
        Ok(())
    }

    /// Reads the catalog again. False if the subscription's settings have changed.
    fn reload(&mut self, stream: &mut Stream) -> Result<bool> {
        let Some(stored) = transaction(|| Subscription::by_id(self.subscription.id))? else {
            return Ok(false);
        };
        self.subscription.skip_lsn = stored.skip_lsn;
        if stored != self.subscription {
            return Ok(false);
        }
        stream.reload(stored.skip_lsn)?;
        self.scheduler.note_tables(stream.tables());
        let copies = stream.tables().iter().map(|table| table.copied_at_lsn);
        self.copied_to = copies.max().unwrap_or_default();
        Ok(true)
    }

    fn rest(&mut self, stream: &mut Stream, generation: u64) -> Result<(), Halt> {
        // Only once the origin is past a copy can the subscription be handed to the built-in.
        let mut limit = stream.rest(self.monitor.is_awaited(), |from, to| {
            if from < self.copied_to && self.copied_to <= to {
                Urgency::Now
            } else {
                self.monitor.urgency(to)
            }
        })?;
        if self
            .detour
            .take_if(|it| it.lsn <= stream.applied())
            .is_some()
        {
            self.detoured_to = stream.applied();
            return Err(Halt::Reconnect("it has reached its new publications"));
        }
        let has_steps = self.migration.as_ref().is_some_and(Steps::has_work);
        if self.scheduler.has_work() || stream.has_schema_work() || has_steps {
            limit = Some(REPORT_INTERVAL);
        }
        if limit.is_none() {
            process::report_statistics(true);
        }
        // A wait on the provider may have swallowed the signal that came with a request.
        if self.shared.waiting_ticket().is_some() || self.shared.generation() != generation {
            return Ok(());
        }
        let until_probe = self.monitor.time_until_probe();
        Ok(stream.wait(limit.map_or(until_probe, |limit| limit.min(until_probe)))?)
    }
}
