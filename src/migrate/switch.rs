//! The cut-over, the cut-back and the end.
//!
//! One commit here, of the phase, decides which database is the live one. Before it, the other is
//! made read-only and drained. `is_switching` is set first, and cleared only once both databases are
//! as the phase says. So after a failure or a crash at any point, [`Mover::settle`] knows what to do.
//! The session that makes these commits holds a lock, so none can still be on its way.

use std::time::{Duration, Instant};

use pgrx::PgLogLevel;

use super::schema::{Dump, Scope};
use super::{Mover, Side, freeze, leftovers, preflight, publication, way_back};
use crate::catalog::choice::Choice;
use crate::catalog::migration::{Migration, Phase};
use crate::catalog::subscription::Subscription;
use crate::crash_point;
use crate::ddl::diff::Difference;
use crate::error::{Error, Report, Result, failure};
use crate::pg::backend::process;
use crate::pg::report::{self, catch};
use crate::pg::{transaction, user};
use crate::provider::slot::STOPPING_TIME;
use crate::provider::usual_patience;
use crate::quote::{identifier, literal};

/// For putting things in order, which the caller's timeout does not bound.
const SETTLING_TIME: Duration = Duration::from_secs(10);

/// Changes with any definition, and with some that do not matter, such as a temporary table's.
const SCHEMA_VERSION: &str = "SELECT concat_ws(' ', count(*), sum(xmin::text::int8)) FROM (
    SELECT xmin FROM pg_class UNION ALL SELECT xmin FROM pg_attribute UNION ALL SELECT xmin FROM pg_depend
    UNION ALL SELECT xmin FROM pg_proc UNION ALL SELECT xmin FROM pg_type UNION ALL SELECT xmin FROM pg_enum
    UNION ALL SELECT xmin FROM pg_constraint UNION ALL SELECT xmin FROM pg_trigger UNION ALL SELECT xmin FROM pg_rewrite
    UNION ALL SELECT xmin FROM pg_policy UNION ALL SELECT xmin FROM pg_namespace UNION ALL SELECT xmin FROM pg_sequence
    UNION ALL SELECT xmin FROM pg_default_acl UNION ALL SELECT xmin FROM pg_description UNION ALL SELECT xmin FROM pg_index
) AS rows";

pub struct Request {
    pub timeout: Duration,
    /// The objects that may differ, as `schema_diff` names them.
    pub accept: Vec<String>,
}

pub struct StepTaken {
    pub name: &'static str,
    pub duration: Duration,
    pub detail: String,
}

struct Diary {
    steps: Vec<StepTaken>,
    since: Instant,
}

impl Diary {
    fn note(&mut self, name: &'static str, detail: impl Into<String>) {
        let duration = std::mem::replace(&mut self.since, Instant::now()).elapsed();
        self.steps.push(StepTaken {
            name,
            duration,
            detail: detail.into(),
        });
        crash_point::reached(&format!("switch_{name}"));
    }
}

pub fn cut_over(
    subscription: &Subscription,
    request: &Request,
    fall_back: Option<&str>,
) -> Result<Vec<StepTaken>> {
    switch(subscription, request, Phase::CutOver, |mover, diary| {
        mover.cut_over(request, fall_back, diary)
    })
}

pub fn cut_back(subscription: &Subscription, request: &Request) -> Result<Vec<StepTaken>> {
    switch(subscription, request, Phase::CutBack, |mover, diary| {
        mover.cut_back(request, diary)
    })
}

fn switch(
    subscription: &Subscription,
    request: &Request,
    goal: Phase,
    work: impl FnOnce(&mut Mover, &mut Diary) -> Result<()>,
) -> Result<Vec<StepTaken>> {
    let mut diary = Diary {
        steps: Vec::new(),
        since: Instant::now(),
    };
    let mut mover = Mover::alone(subscription, request.timeout)?;
    let found = mover.state()?;
    if found.is_switching {
        mover.settle()?;
        diary.note("recover", "an earlier call was cut short");
        if found.phase == goal {
            return Ok(diary.steps);
        }
    }
    let outcome = catch(|| work(&mut mover, &mut diary));
    let Err(error) = outcome.unwrap_or_else(|caught| Err(caught.into_error())) else {
        return Ok(diary.steps);
    };
    // A connection may be broken, or in the middle of a statement.
    drop(mover);
    let settled = Mover::alone(subscription, SETTLING_TIME).and_then(|mut mover| {
        mover.settle()?;
        Ok(mover.state()?.phase)
    });
    let mut report = error.into_report();
    let state = match settled {
        Ok(phase) if phase == goal && found.phase != goal => {
            diary.note("recover", report.message);
            return Ok(diary.steps);
        }
        Ok(Phase::CutOver) => "The new database is the live one.".to_owned(),
        Ok(_) => "The old database is the live one.".to_owned(),
        Err(second) => {
            format!("Both databases may be read-only until this is called again: {second}")
        }
    };
    report.detail = Some(
        report
            .detail
            .map_or(state.clone(), |detail| format!("{detail}\n{state}")),
    );
    Err(report.into())
}

/// For the apply worker. It undoes a cut-over whose caller is gone.
pub fn settle_if_abandoned(subscription: &Subscription) -> Result<()> {
    let state = transaction::ensure(|| Migration::load(subscription.id))?;
    if state.is_some_and(|it| it.is_switching) {
        let mut mover = Mover::connect(subscription)?;
        if mover.try_lock()? {
            subscription.log("undoes a cut-over that was cut short");
            mover.settle()?;
        }
    }
    Ok(())
}

pub fn finish(subscription: &Subscription) -> Result<()> {
    let mut mover = Mover::alone(subscription, SETTLING_TIME)?;
    mover.settle()?;
    mover.remove_way_back()?;
    let (phase, name, id) = (
        mover.state()?.phase,
        literal(&subscription.name),
        subscription.id,
    );
    let (database, operator) = (mover.here.database()?, operator(subscription)?);
    let here = &mut mover.here.session;
    here.perform(&format!("SELECT inflow.disable_subscription({name})::text"))?;
    let publication = identifier(&publication::name(id));
    mover
        .there
        .session
        .run(&format!("DROP PUBLICATION IF EXISTS {publication}"))?;
    here.run("BEGIN")?;
    here.run(&format!(
        "DELETE FROM inflow.migration WHERE subscription_id = {id}"
    ))?;
    here.perform(&format!("SELECT inflow.drop_subscription({name})::text"))?;
    if !phase.is_after_cut_over() {
        here.run(&freeze::open_up(&database, &operator).join("; "))?;
        let warning = failure!(
            ERRCODE_WARNING,
            "The old database is still the live one. What was copied stays here.",
            "migration \"{}\" ends with no cut-over",
            subscription.name
        );
        report::ereport(PgLogLevel::WARNING, warning);
    }
    here.run("COMMIT")
}

/// For a provider that is gone for good.
pub fn abandon_way_back(subscription: &Subscription) -> Result<()> {
    way_back::remove_here(&mut Side::here()?.session, subscription.id)
}

/// The role that may write to the new database before the cut-over, as SQL.
pub fn operator(subscription: &Subscription) -> Result<String> {
    transaction::ensure(|| Ok(identifier(&user::name(subscription.owner()))))
}

fn refusal(subscription: &Subscription, verb: &str, problem: &str, hint: &str) -> Error {
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        hint,
        "cannot {verb} \"{}\": {problem}",
        subscription.name
    )
}

impl<'a> Mover<'a> {
    fn alone(subscription: &'a Subscription, patience: Duration) -> Result<Self> {
        let (mut mover, since) = (Mover::connect(subscription)?, Instant::now());
        while !mover.try_lock()? {
            if since.elapsed() > patience {
                return Err(failure!(
                    ERRCODE_OBJECT_IN_USE,
                    "Wait for that call to end.",
                    "another session is switching migration \"{}\"",
                    subscription.name
                ));
            }
            process::wait(Duration::from_millis(20), None);
        }
        Ok(mover)
    }

    fn try_lock(&mut self) -> Result<bool> {
        let id = self.subscription.id;
        self.here
            .session
            .value(&format!("SELECT pg_try_advisory_lock({id})"))
    }

    /// No answer or program is awaited past `deadline`, but for a moment in which to say why.
    fn set_deadline(&mut self, deadline: Option<Instant>) {
        let left = deadline
            .map(|it| it.saturating_duration_since(Instant::now()) + Duration::from_secs(1));
        self.deadline = deadline;
        self.here.session.set_patience(left);
        self.there.session.set_patience(left.or(usual_patience()));
    }

    fn settle(&mut self) -> Result<()> {
        let state = self.state()?;
        if !state.is_switching {
            return Ok(());
        }
        let deadline = Instant::now() + SETTLING_TIME;
        self.set_deadline(Some(deadline));
        if state.phase == Phase::CutOver {
            self.here
                .thaw(&format!("pid = {}", process::own_pid()), deadline)?;
            if let Some(position) = state.cut_over_at.filter(|_| state.has_way_back) {
                self.start_way_back(position)?;
            }
            // It would hold the WAL of all that comes the way back.
            let slot = &self.subscription.slot_name;
            if self
                .there
                .session
                .released_slot(slot, STOPPING_TIME)?
                .is_some()
            {
                self.there.session.drop_slot(slot)?;
            }
        } else {
            self.there.thaw("false", deadline)?;
            if !state.phase.is_after_cut_over() {
                let [_, exempt] =
                    freeze::reserve(&self.here.database()?, &operator(self.subscription)?);
                self.here.session.run(&exempt)?;
            }
            self.remove_way_back()?;
        }
        self.set_state("is_switching = false")?;
        self.set_deadline(None);
        Ok(())
    }

    fn await_stream(&mut self, deadline: Instant) -> Result<()> {
        let left = deadline
            .saturating_duration_since(Instant::now())
            .as_millis();
        let name = literal(&self.subscription.name);
        let sql = format!("SELECT inflow.wait_until_current({name}, '{left} ms')::text");
        self.here.session.perform(&sql)
    }

    fn require_no_difference(
        &self,
        verb: &str,
        mut found: Vec<Difference>,
        request: &Request,
    ) -> Result<()> {
        const LISTED: usize = 20;
        found.retain(|it| !request.accept.contains(&it.object));
        let Some(first) = found.first() else {
            return Ok(());
        };
        let problem = format!("{} {}", first.object, first.difference);
        let hint = "inflow.schema_diff lists each difference with its fix. To go on with one, name its object in accept.";
        let lines = found
            .iter()
            .take(LISTED)
            .map(|it| format!("{} {}: {}", it.object, it.difference, it.fix));
        let report: Report = refusal(self.subscription, verb, &problem, hint).into_report();
        Err(report.detail(Vec::from_iter(lines).join("\n")).into())
    }

    fn cut_over(
        &mut self,
        request: &Request,
        fall_back: Option<&str>,
        diary: &mut Diary,
    ) -> Result<()> {
        let (subscription, state) = (self.subscription, self.state()?);
        if state.phase.is_after_cut_over() {
            let hint = "inflow.finish_migration ends it.";
            let problem = format!("its phase is {} already", state.phase.word());
            return Err(refusal(subscription, "cut over", &problem, hint));
        }
        self.there.claim()?;
        preflight::require_fit_to_cut_over(self, &state, fall_back.is_some())?;
        let (version, mut theirs) = self.bring_schema_up_to_date(request)?;
        diary.note("check", format!("{} objects agree", theirs.entries.len()));
        self.set_state(&format!(
            "is_switching = true, has_way_back = {}",
            fall_back.is_some()
        ))?;
        if let Some(connection) = fall_back {
            self.set_deadline(Some(Instant::now() + request.timeout));
            self.prepare_way_back(connection)?;
            diary.note("prepare_way_back", way_back::name(subscription.id));
        }
        // What has piled up meanwhile would be part of the outage.
        self.set_deadline(None);
        self.await_stream(Instant::now() + request.timeout)?;
        diary.note("approach", "the application still writes");

        let deadline = Instant::now() + request.timeout;
        self.set_deadline(Some(deadline));
        // The application may have the operator's role, and looks for a database that takes writes.
        let (database, operator) = (self.here.database()?, operator(subscription)?);
        let [_, end_exemption] = freeze::open_up(&database, &operator);
        let closed_at: String = self.here.session.value("SELECT clock_timestamp()::text")?;
        self.here.session.run(&end_exemption)?;
        let ended = self.there.freeze("false", deadline)?;
        diary.note(
            "read_only",
            format!("{ended} sessions of the old database were ended"),
        );
        self.await_stream(deadline)?;
        if self.there.session.value::<String>(SCHEMA_VERSION)? != version {
            theirs = self.dump(&self.there)?;
            let found = self.differences_between(&theirs, &self.dump(&self.here)?)?;
            self.require_no_difference("cut over", found, request)?;
        }
        self.bring_globals()?;
        diary.note("catch_up", "every commit is here");
        bring_leftovers(&mut self.there, &mut self.here, deadline, diary)?;

        let name = literal(&subscription.name);
        self.here.session.run("BEGIN")?;
        self.restore_last(&theirs)?;
        self.here
            .session
            .perform(&format!("SELECT inflow.disable_subscription({name})::text"))?;
        self.set_state("phase = 'cut_over', cut_over_at = pg_current_wal_insert_lsn()")?;
        self.here
            .session
            .run(&freeze::open_up(&database, &operator).join("; "))?;
        self.here.session.run("COMMIT")?;
        let spared = format!(
            "pid = {} OR (usesysid = {} AND backend_start < {})",
            process::own_pid(),
            subscription.owner_oid,
            literal(&closed_at)
        );
        self.here
            .end_earlier_sessions(&spared, Instant::now() + SETTLING_TIME)?;
        diary.note("switch", "the new database takes writes");
        self.settle()?;
        diary.note(
            "tidy",
            if fall_back.is_some() {
                "the old database follows"
            } else {
                "there is no way back"
            },
        );
        Ok(())
    }

    /// Returns the provider's [`SCHEMA_VERSION`] and its dump.
    fn bring_schema_up_to_date(&mut self, request: &Request) -> Result<(String, Dump)> {
        // The worker takes in new tables, which alters the publication.
        self.await_stream(Instant::now() + request.timeout)?;
        let version = self.there.session.value(SCHEMA_VERSION)?;
        let theirs = self.dump(&self.there)?;
        // A constraint may refuse rows that are older than it.
        self.await_stream(Instant::now() + request.timeout)?;
        let (ours, failure) = self.restore(&theirs, Scope::Current)?;
        let found = self.differences_between(&theirs, &ours)?;
        let found = super::diff::with_those_of_tables(self.subscription, found)?;
        self.require_no_difference("cut over", found, request)
            .map_err(|error| failure.unwrap_or(error))?;
        self.note_own_objects(&theirs, &ours)?;
        Ok((version, theirs))
    }

    fn cut_back(&mut self, request: &Request, diary: &mut Diary) -> Result<()> {
        let (subscription, state) = (self.subscription, self.state()?);
        if state.phase != Phase::CutOver || !state.has_way_back {
            let hint = "That needs a cut-over with fall_back.";
            let problem = format!(
                "its phase is {}, and it has no way back",
                state.phase.word()
            );
            return Err(refusal(subscription, "cut back", &problem, hint));
        }
        let version: String = self.here.session.value(SCHEMA_VERSION)?;
        self.require_old_schema(request)?;
        self.drain_way_back(Instant::now() + request.timeout)?;
        diary.note("check", "the old database has followed");
        self.set_state("is_switching = true")?;

        let deadline = Instant::now() + request.timeout;
        self.set_deadline(Some(deadline));
        let ended = self
            .here
            .freeze(&format!("pid = {}", process::own_pid()), deadline)?;
        diary.note(
            "read_only",
            format!("{ended} sessions of the new database were ended"),
        );
        self.drain_way_back(deadline)?;
        if self.here.session.value::<String>(SCHEMA_VERSION)? != version {
            self.require_old_schema(request)?;
        }
        diary.note("catch_up", "every commit is there");
        self.silence_old_triggers()?;
        bring_leftovers(&mut self.here, &mut self.there, deadline, diary)?;
        self.set_state("phase = 'cut_back'")?;
        crash_point::reached("switch_decided");
        self.there.thaw("false", Instant::now() + SETTLING_TIME)?;
        diary.note("switch", "the old database takes writes");
        self.settle()?;
        diary.note("tidy", "the new database stays read-only");
        Ok(())
    }

    /// The built-in subscriber follows no change of the schema, and no new table.
    fn require_old_schema(&mut self, request: &Request) -> Result<()> {
        let mut found = self.differences()?;
        let name = way_back::name(self.subscription.id);
        let new_tables = publication::unpublished(&mut self.here.session, &name)?;
        let mut note = |table: &str, difference: &str| {
            found.push(Difference {
                object: format!("table {table}"),
                difference: difference.to_owned(),
                fix: "-- Copy it by hand.".to_owned(),
            })
        };
        for table in new_tables {
            note(
                &table.name,
                "is not part of the way back, so its rows would stay here",
            );
        }
        for table in self.lost_on_way_back()? {
            note(
                &table,
                "is no longer subscribed by the old database, which may lack its changes",
            );
        }
        self.require_no_difference("cut back", found, request)
    }
}

fn bring_leftovers(
    from: &mut Side,
    to: &mut Side,
    deadline: Instant,
    diary: &mut Diary,
) -> Result<()> {
    diary.note(
        "unlogged_tables",
        format!("{} copied", leftovers::tables(from, to, deadline)?),
    );
    diary.note(
        "large_objects",
        format!("{} copied", leftovers::large_objects(from, to, deadline)?),
    );
    diary.note(
        "sequences",
        format!("{} set", leftovers::sequences(from, to)?),
    );
    diary.note(
        "materialized_views",
        format!("{} refreshed", leftovers::materialized_views(from, to)?),
    );
    if Instant::now() > deadline {
        return Err(failure!(
            ERRCODE_QUERY_CANCELED,
            "Pass a longer timeout.",
            "timed out before the switch"
        ));
    }
    Ok(())
}
