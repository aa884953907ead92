//! What becomes of an event after it was claimed.
//!
//! A receipt stays on its event until the lease is ended or another begins, so a worker that is late
//! can still finish if nobody has taken over. An event's row lock does not tell whether somebody has:
//! it may be the worker's own, from another connection. So a call with a receipt waits for that lock,
//! unless a claim has marked the event as taken, or the wait may be part of a deadlock.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::{Inbox, as_consumer, dead, wake};
use crate::error::{Result, failure};
use crate::pg::backend::lock::Lock;
use crate::pg::backend::spi::{self, Plan, Time};
use crate::pg::backend::{process, server, trigger};
use crate::pg::transaction;

const FIRST_RETRY: i64 = 1_000_000;
const LONGEST_RETRY: i64 = 3_600_000_000;
const LOCK_POLL: Duration = Duration::from_millis(5);

/// An event, as the worker that has claimed it names it.
#[derive(Clone, Copy)]
pub struct Claimed {
    pub id: i64,
    pub receipt: Option<i64>,
}

/// Spares late workers the wait for a claim that stays open. The server has room for only so many
/// locks, and without a mark they get the same answer after their wait.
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

fn deadlock_timeout() -> Duration {
    Duration::from_millis(server::number_setting(c"deadlock_timeout"))
}

/// How long the client's statement has been trying locked events, this try included.
fn time_spent_trying() -> Duration {
    thread_local! {
        static FIRST_TRY: Cell<Option<(i64, Instant)>> = const { Cell::new(None) };
    }
    let statement = trigger::statement_start();
    let known = FIRST_TRY.get().filter(|first| first.0 == statement);
    let first = known.unwrap_or((statement, Instant::now()));
    FIRST_TRY.set(Some(first));
    first.1.elapsed()
}

/// Locks those of the events with a receipt that are still the worker's, and returns their ids.
///
/// Whoever has one locked may be waiting for a row that this transaction has written. So one that has
/// written stays out of the lock's queue, where either side could be a deadlock's victim. It tries for
/// as long as `patience` gives, and then does without the event, which is always safe.
fn lock_leased(inbox: &Inbox, events: &[Claimed], patience: fn() -> Duration) -> Result<Vec<i64>> {
    let mut wanted: Vec<(i64, i64)> = events
        .iter()
        .filter_map(|event| Some((event.id, event.receipt?)))
        .filter(|&(id, _)| !Lock::TakenEvent(id).is_taken())
        .collect();
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    wanted.sort_unstable();
    let (ids, receipts): (Vec<i64>, Vec<i64>) = wanted.into_iter().unzip();
    let find = |locking: &str| {
        let sql = format!(
            "SELECT e.id FROM unnest($1, $2) AS given (id, receipt), LATERAL (
                 SELECT id FROM {} WHERE id = given.id AND receipt = given.receipt {locking}
             ) AS e",
            inbox.name
        );
        spi::query::<i64>(&sql, &[&ids, &receipts], Plan::Keep)
    };
    if !transaction::has_id() {
        return find("FOR UPDATE");
    }
    loop {
        let locked = find("FOR UPDATE SKIP LOCKED")?;
        let has_all = locked.len() == ids.len() || locked.len() == find("")?.len();
        if has_all || time_spent_trying() >= patience() {
            return Ok(locked);
        }
        process::wait(LOCK_POLL, None);
    }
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
    as_consumer(|| {
        ids.extend(lock_leased(inbox, events, deadlock_timeout)?);
        let sql = format!("DELETE FROM {name} WHERE id = ANY ($1)");
        spi::run(&sql, &[&ids], Plan::Keep)
    })
}

/// Locks an event if it is still the worker's, and returns how many attempts came before this one.
fn earlier_attempts(inbox: &Inbox, event: Claimed) -> Result<Option<i64>> {
    if event.receipt.is_some() && lock_leased(inbox, &[event], deadlock_timeout)?.is_empty() {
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
    let sql = format!(
        "UPDATE {} SET (hold, available_at) = ('l', $2) WHERE id = ANY ($1)",
        inbox.name
    );
    let event = Claimed {
        id,
        receipt: Some(receipt),
    };
    as_consumer(|| {
        // A heartbeat gives way before the worker that it serves does.
        let ids = lock_leased(inbox, &[event], || deadlock_timeout() / 4)?;
        Ok(spi::run(&sql, &[&ids, &Time(server::now() + lease)], Plan::Keep)? > 0)
    })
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
