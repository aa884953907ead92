//! Moving tables towards `ready` while the stream goes on. Mirrors
//! `process_syncing_tables_for_apply`.

use std::time::Instant;

use super::apply::Stream;
use super::{report_error, tablesync};
use crate::catalog::message_store::MessageStore;
use crate::catalog::ranges;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Table, TableState};
use crate::error::{Result, failure};
use crate::pg::backend::process::Child;
use crate::pg::transaction::transaction;
use crate::provider::Provider;
use crate::relmap::SubscribedTables;
use crate::settings;
use crate::shmem::Shared;

pub(super) struct SyncScheduler {
    shared: Shared,
    /// Some table is not ready.
    has_work: bool,
    /// The tablesync worker that leads the present batch of copies.
    leader: Option<Child>,
    /// The connection that holds the snapshot of the first batch, while that runs.
    snapshot_holder: Option<Provider>,
    /// Batches and failures since all tables were last ready or a new one came, for the backoff.
    attempts: u64,
    next_attempt: Instant,
}

impl SyncScheduler {
    pub(super) fn new(shared: Shared) -> Self {
        SyncScheduler {
            shared,
            has_work: false,
            leader: None,
            snapshot_holder: None,
            attempts: 0,
            next_attempt: Instant::now(),
        }
    }

    /// Takes over the first batch, which goes on beside the stream.
    pub(super) fn adopt(&mut self, leader: Child, snapshot_holder: Provider) {
        (self.leader, self.snapshot_holder) = (Some(leader), Some(snapshot_holder));
    }

    pub(super) fn has_work(&self) -> bool {
        self.has_work
    }

    pub(super) fn note_tables(&mut self, tables: &SubscribedTables) {
        self.has_work = tables.iter().any(|table| table.state != TableState::Ready);
        if !self.has_work {
            self.attempts = 0;
            self.next_attempt = Instant::now();
        }
    }

    /// `generation` is that of the catalog from which the stream has its tables.
    pub(super) fn run_if_due(
        &mut self,
        subscription: &Subscription,
        stream: &mut Stream,
        generation: u64,
    ) -> Result<()> {
        if self.leader.take_if(|it| it.has_exited()).is_some() || !self.has_work {
            self.snapshot_holder = None;
        }
        if !self.has_work {
            return Ok(());
        }
        let is_copying = self.leader.is_some() || self.shared.sync_slots().next().is_some();
        // A batch's snapshot must be younger than the start of each backlog, so tables join only
        // between batches.
        let can_join = !is_copying && stream.tables().iter().any(|it| it.can_begin_copy());
        if Instant::now() < self.next_attempt && !can_join {
            return Ok(());
        }
        // A worker announces its copy before it exits, so this must be read after `is_copying`.
        let is_up_to_date = self.shared.generation() == generation;

        let mut has_changed = self.hand_over_copied(subscription, stream)?;
        // A copy may have failed because its table was altered or dropped.
        let has_failed = !is_copying
            && is_up_to_date
            && stream
                .tables()
                .in_state(TableState::Copying)
                .next()
                .is_some();
        if has_failed && subscription.options.follow_schema {
            stream.refresh_schema()?;
        }
        // A transaction that is prepared here could commit rows that the snapshot holds too.
        if can_join && transaction(|| subscription.prepared())?.is_empty() {
            transaction(|| tables::begin_copying(subscription))?;
            self.attempts = 0;
            has_changed = true;
        }
        if has_changed {
            stream.reload_tables()?;
            self.note_tables(stream.tables());
        }
        if !is_copying
            && (has_changed || is_up_to_date)
            && let Some(first) = stream.tables().in_state(TableState::Copying).next()
        {
            // The next snapshot will hold all that a failed batch has let pile up. A heal needs
            // those changes themselves, and so does a copy that resumes.
            transaction(|| {
                let split = ranges::split_tables(subscription.id)?;
                let due = stream.tables().in_state(TableState::Copying);
                due.filter(|table| !table.is_heal && !split.contains(&table.id))
                    .try_for_each(|table| MessageStore::Backlog.delete(table.id))
            })?;
            self.start_batch(subscription, first.id)?;
        }
        Ok(())
    }

    /// Returns whether any table has become ready.
    fn hand_over_copied(
        &mut self,
        subscription: &Subscription,
        stream: &mut Stream,
    ) -> Result<bool> {
        let copied: Vec<_> = stream
            .tables()
            .in_state(TableState::Copied)
            .cloned()
            .collect();
        let mut failures = 0;
        for table in &copied {
            if let Err(error) = stream.hand_over(table) {
                report_error(subscription, self.shared, table.id, &error)?;
                require_room(table)?;
                failures += 1;
            }
        }
        if failures > 0 {
            self.back_off();
        }
        Ok(copied.len() > failures)
    }

    /// If no worker is free, that shows as an error of the table with this id.
    fn start_batch(&mut self, subscription: &Subscription, table_id: i64) -> Result<()> {
        self.leader = tablesync::start_leader(self.shared, None);
        if self.leader.is_none() {
            let error = failure!(
                ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
                "Raise max_worker_processes and restart the server.",
                "no background worker is free to copy a table"
            );
            report_error(subscription, self.shared, table_id, &Box::from(error))?;
        }
        // A second batch for the same tables means that the first has failed.
        if self.attempts > 0 || self.leader.is_none() {
            self.back_off();
        } else {
            self.attempts = 1;
        }
        Ok(())
    }

    fn back_off(&mut self) {
        self.attempts += 1;
        self.next_attempt = Instant::now() + settings::retry_delay(self.attempts);
    }
}

/// The backlog of a table that cannot be handed over would grow for ever. Past the limit the stream
/// stops, and the provider keeps the changes.
fn require_room(table: &Table) -> Result<()> {
    let limit = settings::max_quarantine_bytes();
    if transaction(|| MessageStore::Backlog.bytes(table.id))? <= limit {
        return Ok(());
    }
    Err(failure!(
        ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
        "Mend the error that inflow.tables shows for it, or raise inflow.max_quarantine_size.",
        "over {} kB of changes wait for table \"{}\", and cannot be applied",
        limit >> 10,
        table.label()
    ))
}
