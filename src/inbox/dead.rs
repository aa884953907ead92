//! Events that have used up their attempts.

use super::{COLUMNS, Inbox, as_consumer, wake};
use crate::error::Result;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::user::LocalSettings;
use crate::{catalog, quote};

/// This many events are in memory at once. It is a guess at enough to hide a statement's own cost.
const REQUEUED_AT_ONCE: usize = 100;

/// A select list of an event's columns, in which some have a new value.
fn columns_with<const N: usize>(changed: [(&str, &str); N]) -> String {
    quote::list(COLUMNS.split(", "), |column| {
        let new = changed.iter().find(|(name, _)| *name == column);
        new.map_or(column, |(_, value)| value).to_owned()
    })
}

/// Between an inbox and the dead events, an event travels as text. So each table is written by a
/// role that may, and the inbox's code never runs as the extension's owner.
pub(super) fn bury(inbox: &Inbox, id: i64, error: &str) -> Result<()> {
    let _exact = LocalSettings::exact_text();
    let sql = format!(
        "DELETE FROM {} WHERE id = $1 RETURNING ROW({COLUMNS})::inflow.event_inbox::text",
        inbox.name
    );
    for event in spi::query::<String>(&sql, &[&id], Plan::Keep)? {
        let columns = columns_with([("last_error", "$3"), ("hold", "NULL"), ("receipt", "NULL")]);
        let sql = format!(
            "INSERT INTO inflow.dead_events ({COLUMNS}, inbox) SELECT {columns}, $2 FROM (SELECT ($1::inflow.event_inbox).*) AS e"
        );
        catalog::run(&sql, &[&event, &inbox.oid, &error])?;
    }
    // The next event of its row is free now.
    wake::at_commit(&inbox.name);
    Ok(())
}

/// They keep their ids, and so come before the later events of their rows that still wait.
pub fn requeue(inbox: &Inbox, ids: Option<Vec<i64>>) -> Result<u64> {
    let _exact = LocalSettings::exact_text();
    let mut count = 0;
    if let Some(ids) = ids {
        for batch in ids.chunks(REQUEUED_AT_ONCE) {
            count += requeue_batch(inbox, batch.to_vec())?;
        }
    } else {
        let sql = format!(
            "SELECT id FROM inflow.dead_events WHERE inbox = $1 AND id > $2 ORDER BY id LIMIT {REQUEUED_AT_ONCE}"
        );
        let mut after = i64::MIN;
        loop {
            let batch: Vec<i64> = catalog::query(&sql, &[&inbox.oid, &after])?;
            let Some(&last) = batch.last() else { break };
            after = last;
            count += requeue_batch(inbox, batch)?;
        }
    }
    if count > 0 {
        wake::at_commit(&inbox.name);
    }
    Ok(count)
}

fn requeue_batch(inbox: &Inbox, ids: Vec<i64>) -> Result<u64> {
    let sql = format!(
        "DELETE FROM inflow.dead_events WHERE inbox = $1 AND id = ANY ($2)
         RETURNING ROW({COLUMNS})::inflow.event_inbox::text"
    );
    let events: Vec<String> = catalog::query(&sql, &[&inbox.oid, &ids])?;
    let columns = columns_with([("attempts", "0"), ("available_at", "clock_timestamp()")]);
    let sql = format!(
        "INSERT INTO {} ({COLUMNS}) SELECT {columns} FROM unnest($1::inflow.event_inbox[])",
        inbox.name
    );
    as_consumer(|| spi::run(&sql, &[&events], Plan::Keep))
}

pub fn discard(inbox: &Inbox, ids: Option<Vec<i64>>) -> Result<u64> {
    const OF_INBOX: &str = "DELETE FROM inflow.dead_events WHERE inbox = $1";
    match ids {
        Some(ids) => catalog::run(
            &format!("{OF_INBOX} AND id = ANY ($2)"),
            &[&inbox.oid, &ids],
        ),
        None => catalog::run(OF_INBOX, &[&inbox.oid]),
    }
}
