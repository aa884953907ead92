//! Claiming events, with a lease or until the transaction ends.
//!
//! A lease that runs out may mean that the worker died, and any event of its batch may be the cause.
//! So an event whose leases keep running out is leased alone, and only a lease that it had alone can
//! be its last.

use super::select::{Holds, Request, Selection, select};
use super::{COLUMNS, Inbox, as_consumer, consume, dead};
use crate::error::Result;
use crate::pg::backend::function::ResultSet;
use crate::pg::backend::spi::{self, Plan, Time};
use crate::pg::backend::{queue, server};

/// One lease that ran out is usually a worker that was restarted, and no reason to give up batches.
const ALONE_FROM_ATTEMPT: i64 = 2;

/// The lowest bit says that the lease has one event. A double holds the whole number, as clients in
/// JavaScript need.
fn new_receipt(is_alone: bool) -> i64 {
    ((server::random() >> 12) as i64 & !1) | i64::from(is_alone)
}

/// Makes events ready whose hold has run out, at most `limit` of each kind.
fn release_due(inbox: &Inbox, limit: i64, now: i64) -> Result<()> {
    let name = &inbox.name;
    let due = |hold: char| {
        format!(
            "ARRAY(SELECT id FROM {name} WHERE hold = '{hold}' AND available_at <= $1
                 ORDER BY available_at, id LIMIT $2 FOR UPDATE SKIP LOCKED)"
        )
    };
    let (leases, retries, parked) = (due('l'), due('r'), due('o'));
    let sql = format!(
        "UPDATE {name} SET hold = NULL WHERE id = ANY ({leases} || {retries} || {parked})
         RETURNING CASE WHEN attempts >= $3 AND receipt & 1 = 1 THEN id END"
    );
    let spent: Vec<Option<i64>> =
        spi::query(&sql, &[&Time(now), &limit, &inbox.max_attempts], Plan::Keep)?;
    spent
        .into_iter()
        .flatten()
        .try_for_each(|id| dead::bury(inbox, id, "its last lease ran out"))
}

/// Most of the time no event is on hold, and one look at the inbox is enough. Also says whether the
/// claimed events are in `result` already.
fn release_and_select(
    inbox: &Inbox,
    request: &Request,
    mut result: Option<&mut ResultSet>,
) -> Result<(Selection, bool)> {
    let mut released = false;
    loop {
        let outcome = queue::read(inbox.oid, |queue| {
            let holds = Holds::new(queue);
            (released || holds.is_empty()).then(|| {
                let outlet = result.as_deref_mut().and_then(|set| queue.outlet(set));
                let is_returned = outlet.is_some();
                (select(queue, holds, request, outlet), is_returned)
            })
        })?;
        if let Some(outcome) = outcome {
            return Ok(outcome);
        }
        as_consumer(|| release_due(inbox, request.wanted as i64, request.now))?;
        released = true;
    }
}

fn park_and_wake(inbox: &Inbox, selection: &Selection, now: i64) -> Result<()> {
    let name = &inbox.name;
    if !selection.parked.is_empty() {
        let wait = |&(id, until): &(i64, i64)| (id, until.saturating_sub(now));
        let (ids, waits): (Vec<i64>, Vec<i64>) = selection.parked.iter().map(wait).unzip();
        let sql = format!(
            "UPDATE {name} AS e SET hold = 'o', available_at = $3 + least(p.wait, 3e15) * interval '1 microsecond'
             FROM unnest($1, $2) AS p (id, wait) WHERE e.id = p.id"
        );
        as_consumer(|| spi::run(&sql, &[&ids, &waits, &Time(now)], Plan::Keep))?;
    }
    if !selection.woken.is_empty() {
        let sql = format!("UPDATE {name} SET hold = NULL, available_at = $2 WHERE id = ANY ($1)");
        as_consumer(|| spi::run(&sql, &[&selection.woken, &Time(now)], Plan::Keep))?;
    }
    Ok(())
}

pub fn claim(
    inbox: &Inbox,
    wanted: usize,
    lease: Option<i64>,
    result: &mut ResultSet,
) -> Result<()> {
    let (name, now) = (&inbox.name, server::now());
    let request = Request {
        wanted,
        now,
        alone_from_attempt: lease.map(|_| inbox.max_attempts.min(ALONE_FROM_ATTEMPT)),
    };
    let as_stored = lease.is_none().then_some(&mut *result);
    let (selection, is_returned) = release_and_select(inbox, &request, as_stored)?;
    park_and_wake(inbox, &selection, now)?;
    if lease.is_none() {
        consume::mark_taken(&selection.taken_over);
    }
    let claimed = selection.claimed;
    match lease {
        _ if is_returned || claimed.is_empty() => Ok(()),
        None => {
            let sql = format!("SELECT {COLUMNS} FROM {name} WHERE id = ANY ($1) ORDER BY id");
            as_consumer(|| result.add_query(&sql, &[&claimed]))
        }
        Some(lease) => {
            let sql = format!(
                "WITH leased AS (
                     UPDATE {name} SET hold = 'l', attempts = attempts + 1, available_at = $2, receipt = $3
                     WHERE id = ANY ($1) RETURNING {COLUMNS}
                 ) SELECT * FROM leased ORDER BY id"
            );
            let receipt = new_receipt(claimed.len() == 1);
            as_consumer(|| result.add_query(&sql, &[&claimed, &Time(now + lease), &receipt]))
        }
    }
}
