//! What becomes of an event after it was claimed.
//!
//! A receipt stays on its event until the lease is ended or another begins, so a worker that is late
//! can still finish if nobody has taken over. An event's row lock does not tell whether somebody has:
//! it may be the worker's own, from another connection. So a call with a receipt waits for that lock,
//! unless a claim has marked the event as taken.

use std::cell::Cell;

use super::{Inbox, as_consumer, dead, wake};
use crate::error::{Result, failure};
use crate::pg::backend::lock::Lock;
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan, Time};

const FIRST_RETRY: i64 = 1_000_000;
const LONGEST_RETRY: i64 = 3_600_000_000;

/// An event, as the worker that has claimed it names it.
#[derive(Clone, Copy)]
pub struct Claimed {
    pub id: i64,
    pub receipt: Option<i64>,
}

/// Spares late workers the wait for a claim that stays open. The server has room for only so many
/// locks, and without a mark they get the same answer when the claim's transaction ends.
pub(super) fn mark_taken(ids: &[i64]) {
    thread_local! {
        /// A transaction, and how many marks it has made.
        static MARKS: Cell<(i64, usize)> = const { Cell::new((0, 0)) };
    }
    if ids.is_empty() {
        return;
    }
    let (transaction, (last, count)) = (server::transaction_start(), MARKS.get());
    let count = if last == transaction { count } else { 0 };
    let room =
        (server::number_setting(c"max_locks_per_transaction") as usize).saturating_sub(count);
    let marks = ids.iter().take(room).map(|&id| Lock::TakenEvent(id));
    MARKS.set((
        transaction,
        count + marks.filter(|mark| mark.try_take()).count(),
    ));
}

fn is_taken(id: i64) -> bool {
    Lock::TakenEvent(id).is_taken()
}

/// Microseconds: doubling with each attempt, and then anywhere between half of that and all of it.
fn backoff(attempts: i64, random: u64) -> i64 {
    let whole = (FIRST_RETRY << (attempts - 1).clamp(0, 20)).min(LONGEST_RETRY);
    whole - (random % (whole as u64 / 2)) as i64
}

pub fn acknowledge(inbox: &Inbox, events: &[Claimed]) -> Result<u64> {
    let name = &inbox.name;
    let unleased = events.iter().filter(|event| event.receipt.is_none());
    let mut ids: Vec<i64> = unleased.map(|event| event.id).collect();
    let (leased, receipts): (Vec<i64>, Vec<i64>) = events
        .iter()
        .filter_map(|event| Some((event.id, event.receipt?)))
        .filter(|&(id, _)| !is_taken(id))
        .unzip();
    as_consumer(|| {
        if !leased.is_empty() {
            let sql = format!(
                "SELECT e.id FROM unnest($1, $2) AS given (id, receipt), LATERAL (
                     SELECT id FROM {name} WHERE id = given.id AND receipt = given.receipt FOR UPDATE
                 ) AS e"
            );
            ids.extend(spi::query::<i64>(&sql, &[&leased, &receipts], Plan::Keep)?);
        }
        let sql = format!("DELETE FROM {name} WHERE id = ANY ($1)");
        spi::run(&sql, &[&ids], Plan::Keep)
    })
}

/// Locks an event if it is still the worker's, and returns how many attempts came before this one.
fn earlier_attempts(inbox: &Inbox, event: Claimed) -> Result<Option<i64>> {
    if event.receipt.is_some() && is_taken(event.id) {
        return Ok(None);
    }
    // A lease has counted its own attempt already.
    let sql = format!(
        "SELECT greatest(attempts - (hold IS NOT DISTINCT FROM 'l' OR $2 IS NOT NULL)::int, 0) FROM {}
         WHERE id = $1 AND ($2 IS NULL OR receipt = $2) FOR UPDATE",
        inbox.name
    );
    Ok(spi::query(&sql, &[&event.id, &event.receipt], Plan::Keep)?.pop())
}

fn give_back(inbox: &Inbox, id: i64, attempts: i64, wait: i64, error: Option<&str>) -> Result<()> {
    let sql = format!(
        "UPDATE {} SET (hold, receipt, attempts, available_at, last_error) = ('r', NULL, $2, $3, coalesce($4, last_error))
         WHERE id = $1",
        inbox.name
    );
    let due = Time(server::now() + wait);
    spi::run(&sql, &[&id, &attempts, &due, &error], Plan::Keep)?;
    if wait == 0 {
        wake::at_commit(&inbox.name);
    }
    Ok(())
}

pub fn fail(inbox: &Inbox, event: Claimed, error: &str, retry_in: Option<i64>) -> Result<()> {
    as_consumer(|| match earlier_attempts(inbox, event)? {
        Some(earlier) => {
            let attempts = earlier + 1;
            let wait = retry_in.unwrap_or_else(|| backoff(attempts, server::random()));
            give_back(inbox, event.id, attempts, wait, Some(error))?;
            if attempts >= inbox.max_attempts {
                dead::bury(inbox, event.id, error)?;
            }
            Ok(())
        }
        None if event.receipt.is_some() => Ok(()),
        None => Err(failure!(
            ERRCODE_NO_DATA_FOUND,
            "It may be in another inbox, or have been acknowledged or have died after its lease ran out.",
            "inbox {} has no event {}",
            inbox.name,
            event.id
        )),
    })
}

/// Returns whether the event was still the worker's.
pub fn release(inbox: &Inbox, event: Claimed, retry_in: i64) -> Result<bool> {
    as_consumer(|| match earlier_attempts(inbox, event)? {
        Some(earlier) => give_back(inbox, event.id, earlier, retry_in, None).map(|()| true),
        None => Ok(false),
    })
}

/// Returns whether the event was still the worker's.
pub fn extend_lease(inbox: &Inbox, id: i64, receipt: i64, lease: i64) -> Result<bool> {
    if is_taken(id) {
        return Ok(false);
    }
    let name = &inbox.name;
    let sql = format!(
        "UPDATE {name} SET (hold, available_at) = ('l', $3) WHERE id = $1 AND receipt = $2"
    );
    let end = Time(server::now() + lease);
    Ok(as_consumer(|| spi::run(&sql, &[&id, &receipt, &end], Plan::Keep))? > 0)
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
