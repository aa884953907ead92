//! The stream's side of following the schema: when to look at the provider's catalog, what to do
//! about a change that no longer fits, and the work that waits for a position.

use std::rc::Rc;
use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;

use super::apply_loop::{ApplyLoop, Halt};
use crate::catalog::errors::{self, ErrorReport, SCHEMA};
use crate::catalog::tables::{Table, TableState};
use crate::ddl::follow::{self, Look, Unsettled};
use crate::ddl::gaps;
use crate::ddl::owed;
use crate::error::{Report, Result};
use crate::error_class::ErrorClass;
use crate::lsn::Lsn;
use crate::pg::backend::{log, process};
use crate::pg::transaction::transaction;
use crate::receive::ChangeSource;
use crate::settings;
use crate::shmem::Counter;

/// Each try at a lock makes readers wait for a moment, so most of the time must lie between tries.
const LEAST_PAUSE: Duration = Duration::from_millis(300);
/// A change waits for this long for its table's lock before that becomes an error of the stream.
const PATIENCE: Duration = Duration::from_secs(10);
/// A provider that keeps changing could give another hint at each look.
const MOST_LOOKS: usize = 4;

#[derive(Default)]
pub(super) struct SchemaWatch {
    unsettled: Vec<Unsettled>,
    /// The position from which some table is owed work.
    due_at: Option<Lsn>,
    /// The position from which some partition can be attached.
    attach_at: Option<Lsn>,
    /// Failures in a row, of a look or of owed work.
    failures: u64,
    next_try: Option<Instant>,
    /// The message of the error that stands in the catalog. `None` until we have written there.
    shown: Option<String>,
}

impl SchemaWatch {
    fn cause_for(&self, table: Option<Oid>) -> Option<&Report> {
        let unsettled = self
            .unsettled
            .iter()
            .find(|it| table.is_some_and(|table| it.tables.contains(&table)));
        unsettled.map(|it| &it.cause)
    }

    fn back_off(&mut self) {
        self.failures += 1;
        self.next_try =
            Some(Instant::now() + settings::retry_delay(self.failures).max(LEAST_PAUSE));
    }
}

impl<S: ChangeSource> ApplyLoop<S> {
    /// With `follow_schema`, brings the local tables up to the provider's present ones.
    pub fn refresh_schema(&mut self) -> Result<()> {
        if !self.subscription.options.follow_schema {
            return self.show_schema_error(None);
        }
        let look = self.look_until_hints_agree()?;
        self.retry.note_schema_known_to(look.position);
        let first = look.unsettled.first();
        self.show_schema_error(first.map(|it| (it.cause.clone(), it.tables.first().copied())))?;
        match first {
            Some(_) => self.schema.back_off(),
            None => (self.schema.failures, self.schema.next_try) = (0, None),
        }
        self.schema.unsettled = look.unsettled;
        self.share_schema_knowledge();
        self.announce_tables()
    }

    /// A user who runs a hint during a look can leave it with a new hint that fits no moment, and
    /// that would do harm. So a new one is shown only once the next look has given it too.
    fn look_until_hints_agree(&mut self) -> Result<Look> {
        let hints = |unsettled: &[Unsettled]| -> Vec<String> {
            let causes = unsettled.iter().map(|it| &it.cause);
            let lasting = causes.filter(|it| ErrorClass::of(it.sqlstate).is_lasting());
            lasting.filter_map(|it| it.hint.clone()).collect()
        };
        let (applied, mut before) = (self.applied(), hints(&self.schema.unsettled));
        let mut looks = 0;
        loop {
            let look = follow::catch_up(&self.subscription, applied)?;
            let now = hints(&look.unsettled);
            looks += 1;
            if now.iter().all(|it| before.contains(it)) || looks == MOST_LOOKS {
                return Ok(look);
            }
            before = now;
            self.receiver.keep_alive();
        }
    }

    pub(super) fn share_schema_knowledge(&mut self) {
        let unsettled = self.schema.unsettled.iter().flat_map(|it| &it.tables);
        self.applier.set_unsettled(unsettled.copied().collect());
        self.applier
            .set_schema_known_to(self.retry.schema_known_to());
    }

    /// Tables may need a copy now, which the worker starts once it hears of a change.
    fn announce_tables(&mut self) -> Result<()> {
        self.reload_tables()?;
        self.shared.announce_change();
        Ok(())
    }

    fn show_schema_error(&mut self, error: Option<(Report, Option<Oid>)>) -> Result<()> {
        let message = error.as_ref().map_or(String::new(), |(report, _)| {
            format!("{report}{:?}", report.hint)
        });
        if self.schema.shown.as_ref() == Some(&message) {
            return Ok(());
        }
        let (id, name) = (self.subscription.id, &self.subscription.name);
        transaction(|| {
            let Some((report, relation)) = error else {
                return errors::clear(id, SCHEMA);
            };
            self.shared.statistics().add(Counter::Errors, 1);
            let message = format!("subscription \"{name}\": {report}");
            log::error(&Report {
                message,
                ..report.clone()
            });
            errors::record(
                id,
                SCHEMA,
                &ErrorReport {
                    report,
                    relation,
                    row_key: None,
                    lsn: None,
                },
            )
        })?;
        self.schema.shown = Some(message);
        Ok(())
    }

    /// Whether a look at the provider's catalog could not help a change that has failed.
    pub(super) fn is_schema_known(&self, lsn: Lsn, table: Option<Oid>) -> bool {
        lsn < self.retry.schema_known_to() && self.schema.cause_for(table).is_none()
    }

    /// Follows the schema for the change at `lsn`, which cannot be applied until `table` is settled.
    pub(super) fn await_schema(&mut self, lsn: Lsn, table: Option<Oid>) -> Result<(), Halt> {
        let since = Instant::now();
        // The provider's catalog is at least as new as a transaction that it has sent.
        self.retry.note_schema_known_to((u64::from(lsn) + 1).into());
        loop {
            self.refresh_schema()?;
            let Some(cause) = self.schema.cause_for(table) else {
                return Ok(());
            };
            if ErrorClass::of(cause.sqlstate).is_lasting() || since.elapsed() > PATIENCE {
                let report = cause.clone();
                return Err(Halt::Failed(Box::new(ErrorReport {
                    report,
                    relation: table,
                    row_key: None,
                    lsn: Some(lsn),
                })));
            }
            let until = Instant::now() + LEAST_PAUSE;
            while let Some(left) = until.checked_duration_since(Instant::now()) {
                self.receiver.keep_alive();
                process::wait(left, None);
            }
        }
    }

    /// The table, if the change at `lsn` was made under a schema that it no longer has.
    pub(super) fn outgrown(&self, lsn: Lsn, table: Option<Oid>) -> Option<Table> {
        let found = self.tables().iter().find(|it| Some(it.local()) == table)?;
        let layout = &found.remote_layout;
        let is_older = lsn < layout.changed_at || layout.left_at.is_some();
        (self.subscription.options.follow_schema && is_older && found.has_had_copy())
            .then(|| Table::clone(found))
    }

    /// Gets past changes that the table no longer takes: a heal brings what came of them. A table
    /// that is no longer published has no rows to be made equal to, and is let go.
    pub(super) fn overtake(&mut self, table: &Table, cause: &Report) -> Result<()> {
        let subscription = &self.subscription;
        let reason = format!("a change from before its present schema has failed: {cause}");
        transaction(|| match table.lock_if_unchanged(subscription.id)? {
            Some(table) if table.remote_layout.left_at.is_some() => {
                let message = format!(
                    "subscription \"{}\" gives up the last changes of table \"{}\", which is no longer published: {cause}",
                    subscription.name,
                    table.label()
                );
                crate::pg::report::ereport(
                    pgrx::PgLogLevel::WARNING,
                    Report {
                        message,
                        ..cause.clone()
                    }
                    .into(),
                );
                owed::retire(subscription, &table)
            }
            Some(table) => follow::start_heal(subscription, &table, &reason),
            None => Ok(()),
        })?;
        self.announce_tables()
    }

    /// For changes of a partition that came and went unseen. Its rows must go here too, if they may.
    pub(super) fn heal_lost_partition(&mut self, table: Option<Oid>) -> Result<()> {
        let Some(table) = self
            .tables()
            .iter()
            .find(|it| Some(it.local()) == table)
            .cloned()
        else {
            return Ok(());
        };
        let subscription = &self.subscription;
        transaction(|| {
            if !follow::removes_rows(subscription, &table, None)? {
                self.applier.overlook_lost_partitions(table.local());
            } else if let Some(table) = table.lock_if_unchanged(subscription.id)? {
                follow::start_heal(subscription, &table, "a partition has come and gone")?;
            }
            Ok(())
        })?;
        self.announce_tables()
    }

    /// For tables whose changes were sent for a partition of theirs, or for a table above them.
    pub(super) fn heal_bypassed(&mut self, locals: &[Oid]) -> Result<()> {
        let subscription = &self.subscription;
        let reason = "some of its changes were sent for another table of its partition tree";
        transaction(|| {
            for table in self
                .tables()
                .iter()
                .filter(|it| locals.contains(&it.local()))
            {
                if let Some(mut table) = table.lock_if_unchanged(subscription.id)? {
                    gaps::note_unsent(subscription, &mut table, None)?;
                    follow::start_heal(subscription, &table, reason)?;
                }
            }
            Ok(())
        })?;
        self.announce_tables()
    }

    /// Call this when the tables have been read again.
    pub(super) fn note_owed_work(&mut self) {
        self.schema.due_at = self.settleable().filter_map(|it| owed::due_at(it)).min();
        let layouts = self.tables().iter().map(|it| &it.remote_layout);
        let published = layouts.filter(|it| it.left_at.is_none());
        self.schema.attach_at = published.filter_map(|it| it.attach_at).min();
    }

    /// Indexes wait for every copy. A table that has left waits only for its own backlog.
    fn settleable(&self) -> impl Iterator<Item = &Rc<Table>> {
        let is_ready = |table: &Rc<Table>| table.state == TableState::Ready;
        let are_ready = self.tables().iter().all(is_ready);
        self.tables()
            .iter()
            .filter(move |it| are_ready || (is_ready(it) && it.remote_layout.left_at.is_some()))
    }

    pub fn has_schema_work(&self) -> bool {
        self.schema.due_at.or(self.schema.attach_at).is_some() || !self.schema.unsettled.is_empty()
    }

    /// Tries again what could not be followed, and does the work that is due. Call it between
    /// transactions.
    pub fn tend_schema(&mut self) -> Result<()> {
        if !self.has_schema_work() || self.schema.next_try.is_some_and(|at| Instant::now() < at) {
            return Ok(());
        }
        let applied = self.applied();
        let can_attach = |schema: &SchemaWatch| schema.attach_at.is_some_and(|at| at <= applied);
        if !self.schema.unsettled.is_empty() || can_attach(&self.schema) {
            self.refresh_schema()?;
            if self.schema.unsettled.is_empty() && can_attach(&self.schema) {
                self.schema.back_off();
            }
        }
        if self.schema.due_at.is_none_or(|due| applied < due) {
            return Ok(());
        }
        for table in &self.settleable().cloned().collect::<Vec<_>>() {
            if owed::due_at(table).is_some_and(|due| due <= applied) {
                match owed::settle(&self.subscription, table) {
                    Err(error) if ErrorClass::of(error.sqlstate()) == ErrorClass::Transient => {
                        self.schema.back_off()
                    }
                    outcome => outcome?,
                }
                self.receiver.keep_alive();
            }
        }
        self.announce_tables()
    }

    /// Call this when a transaction that we prepared has ended, since it may have held the lock.
    pub(super) fn retry_unsettled(&mut self) -> Result<()> {
        self.schema.next_try = None;
        match self.schema.unsettled.is_empty() {
            true => Ok(()),
            false => self.refresh_schema(),
        }
    }
}
