//! Comparing a subscription's tables and sequences with the provider's, and putting them right.

use std::time::Duration;

use super::maintenance::not_subscribed;
use super::waiting::Wait;
use super::{duration, owned};
use crate::catalog::subscription::{Purpose, Subscription};
use crate::catalog::tables::{self, Table};
use crate::error::{Error, Result, failure};
use crate::pg::backend::function::{Call, Reply};
use crate::provider::publications::PublishedTable;
use crate::provider::usual_patience;
use crate::verify::{Findings, Mode, Verifier};
use crate::{quote, relmap, sequences};

/// However short the timeout, a healthy provider gets this long to connect and to answer.
const LEAST_PATIENCE: Duration = Duration::from_secs(2);
/// More names than this would bury the message.
const TABLES_NAMED: usize = 5;

pub fn sync_sequences(call: &mut Call) -> Result<Reply> {
    let margin = u64::try_from(call.get::<i64>("margin")?).map_err(|_| {
        failure!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            "Pass zero or more.",
            "argument \"margin\" must not be negative"
        )
    })?;
    sequences::sync(&owned(call)?, call.get("all_sequences")?, margin).map(Reply::of)
}

pub fn verify(call: &mut Call) -> Result<Reply> {
    let subscription = owned(call)?;
    let only = call.get::<Option<u32>>("relation")?;
    let timeout = Duration::from_micros(duration(call, "timeout")? as u64);
    let mode = if call.get("repair")? {
        let delete_extra = call.get("delete_extra")?;
        Mode::Repair { delete_extra }
    } else {
        Mode::Report
    };
    // Held changes are true differences, but repairing them would have their replay apply them
    // twice.
    let wait = Wait::new(call, &subscription, matches!(mode, Mode::Report))?;
    let patience = usual_patience().map_or(timeout, |usual| usual.min(timeout));
    let patience = Some(patience.max(LEAST_PATIENCE));
    let provider = subscription.connect_with_patience(Purpose::Check, patience)?;
    let mut verifier = Verifier::new(&subscription, provider, mode, timeout)?;

    wait.until_current(verifier.provider())?;
    let mut tables = choose(&subscription, verifier.published_tables()?, only)?;
    if tables.is_err() && subscription.options.follow_schema {
        // The table may have come or gone just now, and the worker follows while we wait.
        wait.until_current(verifier.provider())?;
        tables = choose(&subscription, verifier.published_tables()?, only)?;
    }
    let tables = tables?;
    let findings = verifier.run(&tables, |provider| wait.until_current(provider))?;
    let row = |((table, _), found): (&(Table, PublishedTable), Findings)| {
        let relation = table.local_oid.into();
        [
            relation,
            found.compared,
            found.missing,
            found.extra,
            found.different,
        ]
        .map(|number| Some(number.to_string()))
        .to_vec()
    };
    Ok(Reply::Rows(tables.iter().zip(findings).map(row).collect()))
}

/// The tables to compare. The inner error says that one cannot be, since leaving it out would pass
/// for finding it equal.
fn choose(
    subscription: &Subscription,
    published: Vec<PublishedTable>,
    only: Option<u32>,
) -> Result<Result<Vec<(Table, PublishedTable)>>> {
    let (paired, left_over) = relmap::pair(tables::load(subscription.id)?, &published)?;
    let is_wanted = |table: &Table| only.is_none_or(|only| table.local_oid == only);
    let mut chosen = Vec::new();
    let mut unsubscribed = Vec::new();
    for (table, remote) in paired.into_iter().zip(published) {
        match table {
            Some(table) if is_wanted(&table) => chosen.push((table, remote)),
            None if only.is_none() => unsubscribed.push(remote.label()),
            _ => {}
        }
    }
    let left_over = left_over.into_iter().filter(is_wanted);
    let unpublished: Vec<String> = left_over.map(|table| table.label()).collect();
    Ok(if !unpublished.is_empty() {
        let problem = "no longer published, or dropped here";
        Err(cannot_compare(subscription, problem, &unpublished))
    } else if !unsubscribed.is_empty() {
        let problem = "published, but not subscribed";
        Err(cannot_compare(subscription, problem, &unsubscribed))
    } else if let Some(relation) = only.filter(|_| chosen.is_empty()) {
        Err(not_subscribed(subscription, relation.into())?)
    } else {
        Ok(chosen)
    })
}

fn cannot_compare(subscription: &Subscription, problem: &str, tables: &[String]) -> Error {
    let mut names = quote::list(tables.iter().take(TABLES_NAMED), |it| format!("\"{it}\""));
    if tables.len() > TABLES_NAMED {
        names += &format!(" and {} more", tables.len() - TABLES_NAMED);
    }
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "Call inflow.refresh_subscription, or verify the other tables one by one.",
        "subscription \"{}\" cannot verify tables that are {problem}: {names}",
        subscription.name
    )
}
