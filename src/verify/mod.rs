//! Comparing tables with the provider's while both are busy.
//!
//! The hazard is a change in flight, which looks like a difference. Either side can be the one that
//! is ahead: the provider sends a commit before it shows it, long before if that waits for a
//! synchronous standby. A repair of such a row would undo the change for good.
//!
//! First only a sum for each bucket of keys travels. Where those differ, a *look* reads the rows'
//! hashes and versions here, waits until the provider shows all that we had applied, and reads them
//! there. Then the stream catches up, and we look again. A row that has changed on neither side
//! between two looks must be equal, so if it is not, it truly differs. A repair looks once more,
//! with the table locked, and writes only rows that have still not changed.

mod columns;
mod comparison;
mod local_table;
mod plan;
mod repair;

use std::ffi::{CStr, CString};
use std::time::Duration;

use comparison::Comparison;
pub use comparison::Findings;
use pgrx::{PgLogLevel, PgSqlErrorCode};

use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{Table, TableState};
use crate::error::{Error, Result, failure};
use crate::mapping::{self, Projector};
use crate::pg::backend::server;
use crate::pg::report;
use crate::pg::user::{EXACT_TEXT, LocalSettings};
use crate::provider::Provider;
use crate::provider::publications::PublishedTable;
use crate::provider::rows::milliseconds;
use crate::relmap::{ExtraRows, as_replica};

/// A guess: a row that has changed between each two of this many looks will go on changing.
const ROUNDS: usize = 3;
/// With no synchronous standby, a commit stays unseen only while its process waits for a processor.
const COMMIT_SHOWS_IN: Duration = Duration::from_secs(2);

/// Both sides print values alike under these, with [`EXACT_TEXT`]. The names of objects, in the
/// `reg*` types, follow the first two.
const NEUTRAL: [(&CStr, &CStr); 7] = [
    (c"search_path", c"pg_catalog, pg_temp"),
    (c"quote_all_identifiers", c"off"),
    (c"TimeZone", c"UTC"),
    (c"bytea_output", c"hex"),
    (c"lc_monetary", c"C"),
    (c"row_security", c"off"),
    (c"jit", c"off"),
];

#[derive(Clone, Copy)]
pub enum Mode {
    Report,
    Repair { delete_extra: Option<bool> },
}

/// One call of `verify`. While it lives, both servers print values alike, and neither waits for a
/// lock for longer than the timeout.
pub struct Verifier<'a> {
    subscription: &'a Subscription,
    provider: Provider,
    mode: Mode,
    timeout: Duration,
    /// The worker's.
    time_zone: String,
    /// Otherwise a writer that outlasts [`COMMIT_SHOWS_IN`] is taken for a long transaction.
    awaits_every_writer: bool,
    _settings: LocalSettings,
}

impl<'a> Verifier<'a> {
    pub fn new(
        subscription: &'a Subscription,
        mut provider: Provider,
        mode: Mode,
        timeout: Duration,
    ) -> Result<Self> {
        let own_limit = server::timeout_setting(c"lock_timeout");
        let lock_timeout = limit_setting(own_limit.map_or(timeout, |own| own.min(timeout)));
        let mut wanted = vec![(c"lock_timeout", lock_timeout.as_c_str())];
        wanted.extend(NEUTRAL);
        wanted.extend(EXACT_TEXT);
        provider.set_all(&wanted)?;
        let awaits_every_writer =
            matches!(mode, Mode::Repair { .. }) || provider.status()?.has_synchronous_standbys;
        let settings = LocalSettings::begin();
        for (name, value) in wanted {
            settings.set(name, value);
        }
        Ok(Verifier {
            subscription,
            provider,
            mode,
            timeout,
            time_zone: columns::worker_time_zone(subscription)?,
            awaits_every_writer,
            _settings: settings,
        })
    }

    pub fn provider(&mut self) -> &mut Provider {
        &mut self.provider
    }

    /// A newer provider locks the tables to list them.
    pub fn published_tables(&mut self) -> Result<Vec<PublishedTable>> {
        let tables = mapping::published_tables(self.subscription, &mut self.provider);
        tables.map_err(|error| as_timeout(error, "the published tables"))
    }

    /// Waits until the provider shows each change of the table that we have applied.
    fn await_committers(&mut self, remote: &PublishedTable) -> Result<()> {
        let limit = match self.awaits_every_writer {
            true => self.timeout,
            false => self.timeout.min(COMMIT_SHOWS_IN),
        };
        match self.provider.wait_for_committers(remote.oid, limit)? {
            Some(pid) if self.awaits_every_writer => Err(failure!(
                ERRCODE_QUERY_CANCELED,
                "Its commit may be waiting for a synchronous standby. See pg_stat_activity there.",
                "timed out waiting for process {pid} on the provider, which is writing to table \
                 \"{}\"",
                remote.label()
            )),
            _ => Ok(()),
        }
    }

    /// Returns the findings for each of `tables`. `catch_up` must return once all that the provider
    /// has committed is visible here.
    pub fn run(
        &mut self,
        tables: &[(Table, PublishedTable)],
        mut catch_up: impl FnMut(&mut Provider) -> Result<()>,
    ) -> Result<Vec<Findings>> {
        let mut comparisons = Vec::new();
        for (table, remote) in tables {
            comparisons.push(name_lock_wait(table, Comparison::new(self, table, remote))?);
        }
        for comparison in &mut comparisons {
            name_lock_wait(comparison.table(), comparison.first_look(self))?;
        }
        for _ in 0..ROUNDS {
            if !comparisons.iter().any(Comparison::has_suspects) {
                break;
            }
            catch_up(&mut self.provider)?;
            for comparison in &mut comparisons {
                name_lock_wait(comparison.table(), comparison.look_again(self))?;
            }
        }
        if let Mode::Repair { delete_extra } = self.mode {
            self.repair(&mut comparisons, delete_extra)?;
        }
        comparisons.iter().for_each(Comparison::warn_of_unjudged);
        Ok(comparisons.iter().map(Comparison::findings).collect())
    }

    fn repair(&mut self, comparisons: &mut [Comparison], delete_extra: Option<bool>) -> Result<()> {
        let options = &self.subscription.options;
        let mut to_write = Vec::new();
        for comparison in comparisons {
            let findings = comparison.findings();
            let extra_rows = ExtraRows::of(
                options,
                comparison.table(),
                comparison.remote(),
                delete_extra,
            )?;
            if let ExtraRows::Keep(reason) = &extra_rows
                && findings.extra > 0
            {
                let notice = failure!(
                    ERRCODE_SUCCESSFUL_COMPLETION,
                    "Pass delete_extra => true to remove them.",
                    "keeping {} rows of table \"{}\" that the provider lacks, because {reason}",
                    findings.extra,
                    comparison.table().label()
                );
                report::ereport(PgLogLevel::NOTICE, notice);
            }
            if comparison.needs_writing(&extra_rows) {
                to_write.push((comparison, extra_rows));
            }
        }
        if to_write.is_empty() {
            return Ok(());
        }
        let local: Vec<_> = to_write.iter().map(|(it, _)| it.local()).collect();
        local_table::lock_against_writes(&local, self.timeout)?;
        if to_write
            .iter()
            .any(|(it, _)| options.is_two_way(options.policy_of(it.table())))
        {
            local_table::await_subscribers(self.timeout)?;
        }

        // A write may cascade to another table, so all are judged before the first is written.
        let mut wanted = Vec::new();
        for (comparison, extra_rows) in &mut to_write {
            let table = comparison.table();
            wanted.push(name_lock_wait(
                table,
                comparison.last_look(self, extra_rows),
            )?);
        }
        let published = self.published_tables()?;
        for (comparison, _) in &to_write {
            require_unchanged(comparison.table(), comparison.remote(), &published)?;
        }
        let time_zone = CString::new(self.time_zone.as_str()).expect("text holds no zero byte");
        for ((comparison, extra_rows), (keys, mut theirs)) in to_write.iter().zip(wanted) {
            let ours = comparison.local_rows(&keys)?;
            let (table, remote) = (comparison.table(), comparison.remote());
            // Values, defaults and triggers must come out as they would in the worker.
            let settings = LocalSettings::begin();
            settings.set(c"TimeZone", &time_zone);
            as_replica(self.subscription, || {
                if let Some(projector) =
                    Projector::for_copy(&self.subscription.options, remote, table.local())?
                {
                    for row in &mut theirs {
                        row.values = projector.texts(&row.values)?;
                    }
                }
                Ok::<_, Error>(())
            })?;
            let plan = plan::Plan::new(ours, theirs);
            repair::write(self.subscription, table, remote, plan, extra_rows)?;
        }
        Ok(())
    }
}

fn name_lock_wait<T>(table: &Table, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| as_timeout(error, &format!("table \"{}\"", table.label())))
}

/// The server's own error for `lock_timeout` says neither what was awaited, nor whose limit it was.
fn as_timeout(error: Error, awaited: &str) -> Error {
    if error.sqlstate() != PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE {
        return error;
    }
    failure!(
        ERRCODE_QUERY_CANCELED,
        "See pg_locks on that server, or pass a longer timeout.",
        "timed out waiting to read {awaited}: {error}"
    )
}

fn limit_setting(limit: Duration) -> CString {
    CString::new(milliseconds(limit)).expect("digits hold no zero byte")
}

/// The provider's rows were read by the table's name and through its row filter. They are the right
/// ones only if both still mean what they did.
fn require_unchanged(table: &Table, then: &PublishedTable, now: &[PublishedTable]) -> Result<()> {
    let shape = |table: &PublishedTable| {
        let columns = table.columns.iter();
        let columns: Vec<_> = columns.map(|it| (it.number, it.name.clone())).collect();
        (table.source(), table.publishes_deletes, columns)
    };
    let now = now.iter().find(|now| now.oid == then.oid);
    if now.map(shape) == Some(shape(then)) && table.is_in_state(TableState::Ready)? {
        return Ok(());
    }
    Err(failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "Nothing has been repaired. Call inflow.verify again.",
        "table \"{}\" was altered or copied again while it was compared",
        table.label()
    ))
}
