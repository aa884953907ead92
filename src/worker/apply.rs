//! The apply worker: one process for each subscription, which makes the slot and keeps a stream
//! going. Between the stream's transactions it sees to the catalog, the copies and the provider.
//!
//! After an error that it cannot get past, it records the error and exits. The launcher starts it
//! again, with backoff.

use std::ffi::CStr;
use std::rc::Rc;
use std::time::Duration;

use super::monitor::ProviderMonitor;
use super::scheduler::SyncScheduler;
use super::{Assignment, enter, long_patience, report_error, slot, tablesync};
use crate::catalog::errors::{self, ErrorReport, STREAM};
use crate::catalog::message_store;
use crate::catalog::subscription::{Purpose, SlotState, Subscription};
use crate::ddl;
use crate::error::Result;
use crate::origin::{OriginSession, ReplicationOrigin};
use crate::pg::backend::process;
use crate::pg::report::catch;
use crate::pg::transaction::{self, transaction};
use crate::provider::{Provider, usual_patience};
use crate::receive::{REPORT_INTERVAL, WalSenderSource};
use crate::shmem::Shared;
use crate::stream::{ApplyLoop, Halt, RetryState, Step};

const WAITING: &CStr = c"waiting for changes";

pub(super) type Stream = ApplyLoop<WalSenderSource>;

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
        subscription,
        shared,
        session: None,
        scheduler: SyncScheduler::new(shared),
        monitor: ProviderMonitor::new(shared),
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
}

impl ApplyWorker {
    fn run(&mut self) -> Result<Exit, Box<ErrorReport>> {
        let id = self.subscription.id;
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
        process::report_activity(true, c"connecting");
        let mut provider = self.connect()?;
        if needs_slot {
            self.create_slot_and_copy(&origin, &mut provider)?;
        }
        if !self.subscription.enabled {
            transaction(|| errors::clear(id, STREAM))?;
            return Ok(Exit::NothingToDo);
        }
        let mut retry = RetryState::new(transaction(|| errors::standing(id))?);
        loop {
            let mut stream = self.start_stream(&origin, provider, retry)?;
            match self.follow(&mut stream) {
                Ok(()) => return Ok(Exit::SettingsChanged),
                Err(Halt::Failed(error)) => return Err(error),
                Err(Halt::Reconnect(reason)) => {
                    self.subscription
                        .log(format_args!("connects again, because {reason}"));
                }
            }
            retry = stream.stop();
            provider = self.connect()?;
        }
    }

    fn connect(&self) -> Result<Provider> {
        let mut provider = self.subscription.connect(Purpose::Stream)?;
        provider.require_publications(&self.subscription.publications)?;
        Ok(provider)
    }

    /// The first copy uses the slot's own snapshot, so the stream begins where the copy ends.
    fn create_slot_and_copy(
        &mut self,
        origin: &ReplicationOrigin,
        provider: &mut Provider,
    ) -> Result<()> {
        provider.set_patience(long_patience(self.shared));
        let snapshot = slot::create(&mut self.subscription, origin, provider)?;
        provider.set_patience(usual_patience());
        if self.subscription.enabled
            && let Some(sync_slot) = self.shared.claim_sync_slot()
        {
            tablesync::lead(&self.subscription, self.shared, sync_slot, &snapshot)?;
            sync_slot.release();
        }
        provider.run("COMMIT")
    }

    fn start_stream(
        &mut self,
        origin: &ReplicationOrigin,
        mut provider: Provider,
        mut retry: RetryState,
    ) -> Result<Stream> {
        let (slot, status) = slot::check(&mut self.subscription, origin, &mut provider)?;
        self.monitor.note(&status, Some(&slot));
        if self.subscription.options.follow_schema {
            retry.note_schema_known_to(ddl::follow::catch_up(&self.subscription)?);
        }
        let session = match &self.session {
            Some(session) => session,
            None => self.session.insert(Rc::new(origin.setup_session()?)),
        };
        ApplyLoop::start(
            &self.subscription,
            self.shared,
            session.clone(),
            retry,
            |request| WalSenderSource::start(provider, request),
        )
    }

    /// Returns `Ok` when the subscription has changed in a way that needs a new worker.
    fn follow(&mut self, stream: &mut Stream) -> Result<(), Halt> {
        transaction(message_store::delete_orphaned_backlogs)?;
        process::report_activity(false, WAITING);
        let mut generation_read = None;
        let mut last_step = Step::Idle;
        loop {
            process::check_interrupts();
            process::reload_settings();
            let ticket = self.shared.waiting_ticket();
            if ticket.is_some() && self.subscription.options.follow_schema {
                stream.refresh_schema()?;
            }
            let generation = self.shared.generation();
            if generation_read.replace(generation) != Some(generation) && !self.reload(stream)? {
                return Ok(());
            }
            if let Some(ticket) = ticket {
                self.shared.serve(ticket);
            }
            self.shared.statistics().set_streaming(true);
            self.scheduler
                .run_if_due(&self.subscription, stream, generation)?;
            self.monitor.probe_if_due(&self.subscription, stream)?;

            let step = stream.step()?;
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
        Ok(true)
    }

    fn rest(&mut self, stream: &mut Stream, generation: u64) -> Result<()> {
        let mut limit = stream.rest(self.monitor.is_awaited())?;
        if self.scheduler.has_work() {
            limit = Some(REPORT_INTERVAL);
        }
        if limit.is_none() {
            process::report_statistics(true);
        }
        // A wait on the provider may have swallowed the signal that came with a request.
        if self.shared.waiting_ticket().is_some() || self.shared.generation() != generation {
            return Ok(());
        }
        stream.wait(limit.unwrap_or(Duration::MAX))
    }
}
