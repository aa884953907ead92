//! What a worker sees to between the stream's transactions: changes to the catalog, copies, and
//! feedback.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use super::{disable_if_asked, record, tablesync};
use crate::catalog::errors::ErrorReport;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::catalog::{conflicts, message_store};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::process::{self, Child};
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::provider::slot::Slot;
use crate::provider::{Provider, ProviderStatus};
use crate::quarantine::Quarantine;
use crate::receive::walsender::LEISURE;
use crate::settings;
use crate::shmem::{Field, SharedState};
use crate::stream::apply_loop::{ApplyLoop, Halt};

/// How often a second connection asks the provider about the slot, and how long it may keep the
/// stream waiting.
const PROBE_INTERVAL: Duration = Duration::from_secs(15);
const PROBE_PATIENCE: Duration = Duration::from_secs(2);

const WAITING: &CStr = c"waiting for changes";

pub fn show_provider(entry: SharedState, status: &ProviderStatus, slot: Option<&Slot>) {
    entry.set(Field::ProviderLsn, status.position.into());
    let retained = slot
        .and_then(|slot| slot.restart)
        .map(|restart| u64::from(status.position).saturating_sub(restart.into()));
    entry.set(Field::Retained, retained.map_or(0, |bytes| bytes + 1));
}

/// Does what is due between the stream's transactions.
pub struct Supervisor<'a> {
    stream: ApplyLoop<'a>,
    /// The provider's commits may be waiting for our word.
    is_awaited: bool,
    changes_seen: Option<u64>,
    /// Some table is not ready.
    unsettled: bool,
    round: Option<Child>,
    /// Rounds of copies and hand-overs since all tables were last ready, and when the next may be.
    attempts: u64,
    next_attempt: Instant,
    probed_at: Instant,
    probed_lsn: Lsn,
    is_idle: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(stream: ApplyLoop<'a>, is_awaited: bool) -> Self {
        let now = Instant::now();
        Supervisor {
            stream,
            is_awaited,
            changes_seen: None,
            unsettled: false,
            round: None,
            attempts: 0,
            next_attempt: now,
            probed_at: now,
            probed_lsn: Lsn::ZERO,
            is_idle: true,
        }
    }

    pub fn run(mut self) -> Result<(), Halt> {
        let entry = self.stream.entry;
        transaction(message_store::delete_orphaned_backlogs)?;
        process::report_activity(false, WAITING);
        loop {
            process::check_interrupts();
            process::reload_settings();
            let asked = entry.get(Field::SchemaAsked);
            if asked != entry.get(Field::SchemaDone)
                && self.stream.subscription.options.follow_schema
            {
                self.stream.follow_schema()?;
            }
            let changes = entry.get(Field::Changes);
            if self.changes_seen.replace(changes) != Some(changes) && !self.reload()? {
                entry.set(Field::NextLaunch, 0);
                return Ok(());
            }
            entry.set(Field::SchemaDone, asked);
            entry.set(Field::Streaming, 1);
            if self.unsettled {
                self.see_to_tables()?;
            }
            if self.probed_at.elapsed() >= PROBE_INTERVAL {
                self.probe()?;
            }
            if !self.stream.step()? {
                self.idle()?;
            } else if std::mem::take(&mut self.is_idle) {
                process::report_activity(true, c"applying changes");
            } else if self.is_awaited {
                self.stream.feed.report();
            }
        }
    }

    /// False if the subscription has changed in a way that needs a new worker.
    fn reload(&mut self) -> Result<bool> {
        let ApplyLoop {
            subscription,
            applier,
            quarantine,
            ..
        } = &mut self.stream;
        transaction(|| {
            let Some(stored) = Subscription::by_id(subscription.id)? else {
                return Ok(false);
            };
            subscription.skip_lsn = stored.skip_lsn;
            if stored != **subscription {
                return Ok(false);
            }
            applier.set_tables(tables::load(subscription.id)?);
            *quarantine = Quarantine::load(subscription.id)?;
            self.unsettled = applier
                .tables
                .all
                .iter()
                .any(|table| table.state != TableState::Ready);
            if !self.unsettled {
                (self.attempts, self.next_attempt) = (0, Instant::now());
            }
            Ok(true)
        })
    }

    /// Hands copied tables over to the stream, and has the others copied.
    fn see_to_tables(&mut self) -> Result<()> {
        let (entry, id, now) = (
            self.stream.entry,
            self.stream.subscription.id,
            Instant::now(),
        );
        let in_state = |stream: &ApplyLoop, state| {
            stream
                .applier
                .tables
                .all
                .iter()
                .filter(|t| t.state == state)
                .cloned()
                .collect::<Vec<_>>()
        };
        self.round = self.round.take().filter(|round| !round.has_exited());
        let is_copying = self.round.is_some() || entry.copiers().next().is_some();
        let pending = !is_copying && !in_state(&self.stream, TableState::Pending).is_empty();
        if now < self.next_attempt && !pending {
            return Ok(());
        }
        let (mut changed, mut failed) = (false, false);
        for table in in_state(&self.stream, TableState::Copied) {
            match self.stream.drain_backlog(&table) {
                Ok(()) => changed = true,
                Err(trouble) => {
                    record(entry, &self.stream.subscription.name, table.id, &trouble);
                    disable_if_asked(self.stream.subscription, entry, &trouble)?;
                    failed = true;
                }
            }
        }
        // A round's snapshot must be younger than the start of each backlog, so tables join only
        // between rounds. And a transaction that is prepared here could commit rows that the
        // snapshot holds too.
        if pending && transaction(|| Ok(self.stream.subscription.prepared()?.is_empty()))? {
            transaction(|| tables::begin_copying(id))?;
            (changed, self.attempts) = (true, 0);
        }
        if changed {
            self.stream
                .applier
                .set_tables(transaction(|| tables::load(id))?);
            entry.add(Field::Changes, 1);
        }
        let due = in_state(&self.stream, TableState::Copying);
        if let Some(first) = due.first().filter(|_| {
            !is_copying
                && self
                    .changes_seen
                    .is_some_and(|seen| changed || seen == entry.get(Field::Changes))
        }) {
            self.round = tablesync::start(entry, None);
            if self.round.is_none() {
                let hint = "Raise max_worker_processes and restart the server.";
                let error = failure!(
                    ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
                    hint,
                    "no background worker is free to copy a table"
                );
                record(
                    entry,
                    &self.stream.subscription.name,
                    first.id,
                    &Box::<ErrorReport>::from(error),
                );
            }
            failed |= self.attempts > 0 || self.round.is_none();
            self.attempts += 1;
        }
        if failed {
            self.attempts += 1;
            self.next_attempt = now + settings::retry_delay(self.attempts);
        }
        Ok(())
    }

    fn probe(&mut self) -> Result<(), Halt> {
        let (entry, applied) = (self.stream.entry, self.stream.feed.progress.applied());
        self.probed_at = Instant::now();
        while transaction(|| conflicts::prune(entry.id()))? {
            self.stream.feed.keep_alive();
        }
        process::report_statistics(true);
        // A provider that has written nothing has nothing new to say.
        if std::mem::replace(&mut self.probed_lsn, applied) == applied {
            return Ok(());
        }
        let subscription = &*self.stream.subscription;
        // The stream does not depend on this, so a provider with no connection to spare is no
        // error.
        let asked = Provider::connect(subscription, Some("probe"), Some(PROBE_PATIENCE)).and_then(
            |mut provider| {
                let status = provider.status()?;
                show_provider(
                    entry,
                    &status,
                    provider.slot(&subscription.slot_name)?.as_ref(),
                );
                self.is_awaited = status.has_synchronous_standbys;
                Ok(provider.require_publications(&subscription.publications))
            },
        );
        match asked {
            Ok(Err(missing)) if missing.sqlstate() == "42704" => Err(missing.into()),
            Ok(Ok(())) if subscription.options.follow_schema => self.stream.follow_schema(),
            _ => Ok(()),
        }
    }

    /// All that has arrived is committed.
    fn idle(&mut self) -> Result<()> {
        let stream = &mut self.stream;
        stream.feed.progress.caught_up(stream.feed.keepalive);
        stream.entry.set(Field::BehindSince, 0);
        stream.publish()?;
        // A provider that shuts down asks again and again, until it hears that all is flushed.
        let urgent = self.is_awaited || stream.feed.reply_wanted;
        if stream
            .feed
            .progress
            .should_record(stream.last_commit.elapsed(), urgent)
        {
            stream.record_position()?;
        }
        if urgent {
            if stream.feed.progress.awaits_flush() {
                server::flush_last_commit();
            }
            stream.feed.report();
        }
        let has_told = urgent || stream.feed.report_at_leisure();
        if !std::mem::replace(&mut self.is_idle, true) {
            process::report_activity(false, WAITING);
        }
        let progress = &stream.feed.progress;
        let mut limit = PROBE_INTERVAL;
        if !has_told || progress.awaits_flush() || self.unsettled {
            limit = LEISURE;
        } else if progress.applied() > progress.recorded() {
            limit = Duration::from_secs(1);
        } else {
            process::report_statistics(true);
        }
        // A wait on the provider may have swallowed the signal that came with a request.
        let entry = stream.entry;
        let is_asked = entry.get(Field::SchemaAsked) != entry.get(Field::SchemaDone);
        if is_asked || self.changes_seen != Some(entry.get(Field::Changes)) {
            Ok(())
        } else {
            stream.feed.wait(limit)
        }
    }
}
