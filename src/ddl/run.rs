//! Running a plan, and saying what to run by hand where that fails.

use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::Oid;

use super::dependents;
use super::plan::{IfRefused, Stage, Step, Stop};
use crate::catalog::run_as_user;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Report, Result};
use crate::error_class::ErrorClass;
use crate::pg::backend::{log, process, server};
use crate::pg::transaction::{subtransaction, transaction};
use crate::pg::user::LocalSettings;
use crate::relmap;

/// Whoever comes after us queues behind our request for a lock, so this is how long a reader may be
/// kept waiting for nothing.
const LOCK_MILLISECONDS: &str = "150";

/// Runs `work` in a transaction of the worker's that gives up soon on any lock.
pub fn politely<T>(subscription: &Subscription, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let usual = server::number_setting(c"lock_timeout");
    process::pin_setting(c"lock_timeout", LOCK_MILLISECONDS)?;
    let outcome = transaction(|| {
        let settings = LocalSettings::exact_text();
        // Autovacuum gives way only to one who has waited for this long.
        settings.set(c"deadlock_timeout", c"30ms");
        Subscription::lock(subscription.id)?;
        work()
    });
    process::pin_setting(c"lock_timeout", &usual.to_string())?;
    outcome
}

pub fn is_transient(error: &Error) -> bool {
    !ErrorClass::of(error.sqlstate()).is_lasting()
}

/// Runs the first of a step's ways that works. The error is that of the first.
pub fn attempt(step: &Step) -> Result<&str> {
    let mut first_error = None;
    for sql in [&step.sql].into_iter().chain(&step.fallbacks) {
        match subtransaction(|| run_as_user(sql)) {
            Ok(_) => return Ok(sql),
            Err(error) if is_transient(&error) => return Err(error),
            Err(error) => first_error.get_or_insert(error),
        };
    }
    Err(first_error.expect("a step has a statement"))
}

/// Runs steps in the order of their stages, each once. `owner` is that of the table they alter.
pub fn steps(subscription: &Subscription, owner: Option<Oid>, steps: Vec<Step>) -> Result<()> {
    let steps = in_order(steps);
    for step in &steps {
        // The server builds an index as the table's owner by itself.
        let runs_code = matches!(step.stage, Stage::Retype | Stage::Add);
        let role = match owner.filter(|_| runs_code) {
            Some(owner) => relmap::as_writer(subscription, owner)?,
            None => None,
        };
        let outcome = attempt(step);
        drop(role);
        match outcome {
            Ok(sql) => subscription.log(format_args!("follows the schema: {sql}")),
            Err(error) if is_transient(&error) => {
                let report = error.into_report();
                let message = format!("{}, in {}", report.message, step.sql);
                let hint = "It is tried again by itself. See pg_locks and pg_prepared_xacts.";
                return Err(Report { message, ..report }.hint(hint).into());
            }
            Err(error) if step.if_refused == IfRefused::GoOn => log::info(format!(
                "subscription \"{}\" does without {}: {error}",
                subscription.name, step.sql
            )),
            Err(error) => return Err(explain(&error, step, &steps)?),
        }
    }
    Ok(())
}

pub fn statement(subscription: &Subscription, sql: String) -> Result<()> {
    steps(subscription, None, vec![Step::new(Stage::Add, sql)])
}

/// Partitions of one table have the same plan for it. Of two that are equal, a needed one counts.
fn in_order(mut steps: Vec<Step>) -> Vec<Step> {
    steps.sort_by_key(|step| step.stage);
    let mut places = rustc_hash::FxHashMap::<String, usize>::default();
    let mut ordered: Vec<Step> = Vec::new();
    for step in steps {
        match places.get(&step.sql) {
            Some(&place) if ordered[place].if_refused == IfRefused::GoOn => ordered[place] = step,
            Some(_) => {}
            None => {
                places.insert(step.sql.clone(), ordered.len());
                ordered.push(step);
            }
        }
    }
    ordered
}

fn explain(error: &Error, step: &Step, all: &[Step]) -> Result<Error> {
    let problem = format!("{error}, in {}", step.sql);
    let dependents = match &step.column {
        Some((table, column)) => dependents::of(table, column)?,
        None => Vec::new(),
    };
    if !dependents.is_empty() {
        let (fix, remakes): (Vec<String>, Vec<Option<String>>) = dependents.into_iter().unzip();
        let remakes: Vec<String> = remakes.into_iter().rev().flatten().collect();
        let mut report = stop(Stop { problem, fix }, &[]).into_report();
        report.detail = (!remakes.is_empty()).then(|| {
            format!(
                "Afterwards, make these again, and views with their grants: {}",
                remakes.join(" ")
            )
        });
        return Ok(report.into());
    }
    let (fix, first) = match &step.if_refused {
        _ if error.sqlstate() == ERRCODE_INSUFFICIENT_PRIVILEGE => {
            (all.iter().map(|it| it.sql.clone()).collect(), &[][..])
        }
        _ if error.sqlstate() == ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST => {
            (vec![format!("{} CASCADE", step.sql)], &[][..])
        }
        IfRefused::Advise(fix) => (fix.clone(), all),
        IfRefused::Stop | IfRefused::GoOn => {
            let message = format!("cannot follow the provider's schema: {problem}");
            let hint = "Remove what is in the way, and the subscription goes on.";
            return Ok(Report::new(error.sqlstate(), message).hint(hint).into());
        }
    };
    Ok(stop(Stop { problem, fix }, first))
}

/// The error for a stop. Its statements begin with those of `steps` that drop a constraint: they
/// may rely on that, and a column that they rename is no longer known to have one.
pub fn stop(stop: Stop, steps: &[Step]) -> Error {
    let loosening = steps
        .iter()
        .filter(|it| it.stage <= Stage::AllowNulls && it.if_refused != IfRefused::GoOn);
    let loosening = in_order(loosening.cloned().collect());
    let mut statements: Vec<String> = Vec::new();
    for sql in loosening.into_iter().map(|it| it.sql).chain(stop.fix) {
        statements.extend((!statements.contains(&sql)).then_some(sql));
    }
    let message = format!("cannot follow the provider's schema: {}", stop.problem);
    let hint = format!(
        "Run this here, and the subscription goes on: {}",
        statements.join("; ")
    );
    Report::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .hint(hint)
        .into()
}
