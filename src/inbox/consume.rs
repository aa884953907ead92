//! What becomes of an event after it was claimed.

use super::{COLUMNS, Inbox, as_consumer, wake};
use crate::error::{Result, failure};
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan, Time};
use crate::pg::user::LocalSettings;
use crate::{catalog, quote};

const FIRST_RETRY: i64 = 1_000_000;
const LONGEST_RETRY: i64 = 3_600_000_000;
/// This many events are in memory at once. It is a guess at enough to hide a statement's own cost.
const REQUEUED_AT_ONCE: usize = 100;

/// Microseconds: doubling with each attempt, and then anywhere between half of that and all of it.
fn backoff(attempts: i64, random: u64) -> i64 {
    let whole = (FIRST_RETRY << (attempts - 1).clamp(0, 20)).min(LONGEST_RETRY);
    whole - (random % (whole as u64 / 2)) as i64
}

/// A select list of an event's columns, in which some have a new value.
fn columns_with<const N: usize>(changed: [(&str, &str); N]) -> String {
    quote::list(COLUMNS.split(", "), |column| {
        let new = changed.iter().find(|(name, _)| *name == column);
        new.map_or(column, |(_, value)| value).to_owned()
    })
}

pub fn acknowledge(inbox: &Inbox, ids: Vec<i64>) -> Result<u64> {
    as_consumer(|| {
        spi::run(
            &format!("DELETE FROM {} WHERE id = ANY ($1)", inbox.name),
            &[&ids],
            Plan::Keep,
        )
    })
}

pub fn fail(inbox: &Inbox, id: i64, error: &str, retry_in: Option<i64>) -> Result<()> {
    let name = &inbox.name;
    as_consumer(|| {
        // A lease has counted its attempt already.
        let sql = format!(
            "SELECT attempts + (hold IS DISTINCT FROM 'l')::int FROM {name} WHERE id = $1 FOR UPDATE"
        );
        let Some(attempts) = spi::query::<i64>(&sql, &[&id], Plan::Keep)?.pop() else {
            let hint = "It may have been acknowledged, or have died, after its lease ran out.";
            return Err(failure!(
                ERRCODE_NO_DATA_FOUND,
                hint,
                "inbox {name} has no event {id}"
            ));
        };
        let due =
            Time(server::now() + retry_in.unwrap_or_else(|| backoff(attempts, server::random())));
        let sql = format!(
            "UPDATE {name} SET (hold, attempts, available_at, last_error) = ('r', $2, $3, $4) WHERE id = $1"
        );
        spi::run(&sql, &[&id, &attempts, &due, &error], Plan::Keep)?;
        if attempts >= inbox.max_attempts {
            dead_letter(inbox, id, error)
        } else {
            Ok(())
        }
    })
}

/// Between an inbox and the dead events, an event travels as text. So each table is written by a
/// role that may, and the inbox's code never runs as the extension's owner.
pub(super) fn dead_letter(inbox: &Inbox, id: i64, error: &str) -> Result<()> {
    let _exact = LocalSettings::exact_text();
    let sql = format!(
        "DELETE FROM {} WHERE id = $1 RETURNING ROW({COLUMNS})::inflow.event_inbox::text",
        inbox.name
    );
    for event in spi::query::<String>(&sql, &[&id], Plan::Keep)? {
        let columns = columns_with([("last_error", "$3"), ("hold", "NULL")]);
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
        "INSERT INTO {} ({COLUMNS}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM unnest($1::inflow.event_inbox[])",
        inbox.name
    );
    as_consumer(|| spi::run(&sql, &[&events], Plan::Keep))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_an_hour_and_jitter_takes_off_at_most_half() {
        assert_eq!(
            [1, 2, 3, 13, 1000].map(|attempts| backoff(attempts, 0) / 1_000_000),
            [1, 2, 4, 3600, 3600]
        );
        assert_eq!(backoff(1, 499_999), 500_001);
        assert_eq!(backoff(1, 500_000), 1_000_000);
    }
}
