//! Claiming events.
//!
//! An event is *ready*, or on hold: leased, waiting for a retry, or parked behind its row. A claim walks the ready ones
//! by id, under one snapshot. An event is free if the walk has passed no other of its row, and none is on hold before it.
//!
//! Events that are on hold cost a claim nothing. So when a walk has to step over many that are blocked, it parks them.
//! Claiming an event wakes the next of its row. In case that is missed, as when the earlier one is deleted by hand, a
//! parked event also comes due by itself: the later, the further back it stands.

use pgrx::pg_sys::Oid;

use super::order::{self, Passed};
use super::{COLUMNS, Inbox, as_consumer, consume};
use crate::error::Result;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::queue::{self, Entry, Index, Queue};
use crate::pg::backend::spi::{self, Plan, Time};
use crate::pg::backend::{process, server};

/// A walk that steps over more blocked events than this parks them.
const TOLERATED: usize = 500;
/// How much longer each further event of a row stays parked, and the longest that any does.
const PARKING_STEP: i64 = 100_000;
const LONGEST_PARKING: i64 = 3_600_000_000;

const PARKED: u8 = b'o';
const RETRYING: u8 = b'r';

#[derive(Default)]
struct Selection {
    claimed: Vec<i64>,
    /// Ids, and when each comes due.
    parked: Vec<(i64, i64)>,
    woken: Vec<i64>,
}

fn hashes(event: &Entry) -> impl Iterator<Item = i64> + use<> {
    [event.row_hash, event.old_row_hash].into_iter().flatten()
}

/// The earliest event on hold, in `range`, that `wanted` accepts.
fn first_held(
    queue: &mut Queue,
    range: std::ops::RangeInclusive<i64>,
    wanted: impl Fn(&Entry) -> bool,
) -> Option<Entry> {
    let one_row = range.start() == range.end();
    let earliest = |index| {
        queue.seek(index, range.clone());
        let mut events = std::iter::from_fn(|| queue.next(index)).filter(&wanted);
        if one_row { events.next() } else { events.min_by_key(|event| event.id) }
    };
    [Index::HeldByRow, Index::HeldByOldRow].map(earliest).into_iter().flatten().min_by_key(|event| event.id)
}

fn select(queue: &mut Queue, wanted: usize, now: i64) -> Selection {
    let has_holds = queue.next(Index::HeldByRow).is_some();
    let mut selection = Selection::default();
    let (mut passed, mut blocked, mut successors) = (Passed::default(), Vec::new(), Vec::new());
    while selection.claimed.len() < wanted
        && let Some(event) = queue.next(Index::Ready)
    {
        process::check_interrupts();
        let ahead = passed.add(hashes(&event));
        let mut ranges = hashes(&event).filter(|_| has_holds && ahead == 0).flat_map(order::predecessors);
        let earlier = ranges.find_map(|range| first_held(queue, range, |_| true).filter(|held| held.id < event.id));
        match earlier {
            Some(held) if held.hold == Some(RETRYING) => blocked.push((event, held.available_at)),
            Some(held) if held.hold == Some(PARKED) => {
                // It may be first in its row by now.
                successors.push(held);
                blocked.push((event, now + PARKING_STEP));
            }
            // The next of a row that is being worked on stays ready, so that it goes as soon as its turn comes.
            Some(_) => {}
            None if ahead > 1 => blocked.push((event, now + (i64::from(ahead) * PARKING_STEP).min(LONGEST_PARKING))),
            None if ahead == 1 => {
                let retry =
                    hashes(&event).filter(|_| has_holds).find_map(|hash| first_held(queue, hash..=hash, |_| true));
                let retry = retry.filter(|held| held.id < event.id && held.hold == Some(RETRYING));
                blocked.extend(retry.map(|held| (event, held.available_at)));
            }
            None if event.available_at > now => blocked.push((event, event.available_at)),
            None if queue.try_lock(&event) => {
                selection.claimed.push(event.id);
                for hash in hashes(&event).filter(|_| has_holds) {
                    let range = order::predecessors(hash).swap_remove(0);
                    successors.extend(first_held(queue, range, |held| held.hold == Some(PARKED)));
                }
            }
            None => {}
        }
    }
    if blocked.len() > TOLERATED {
        let lockable = blocked.iter().filter(|(event, _)| queue.try_lock(event));
        selection.parked = lockable.map(|(event, until)| (event.id, *until.max(&event.available_at))).collect();
    }
    selection.woken = successors.iter().filter(|event| queue.try_lock(event)).map(|event| event.id).collect();
    selection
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
         RETURNING CASE WHEN attempts >= $3 THEN id END"
    );
    let spent: Vec<Option<i64>> = spi::query(&sql, &[&Time(now), &limit, &inbox.max_attempts], Plan::Keep)?;
    spent.into_iter().flatten().try_for_each(|id| consume::bury(inbox, id, "its last lease ran out"))
}

pub fn claim(call: &mut Call, inbox: Oid, wanted: usize, lease: Option<i64>) -> Result<Reply> {
    let inbox = Inbox::open(inbox)?;
    let (name, now) = (&inbox.name, server::now());
    as_consumer(|| {
        if queue::read(inbox.oid, |queue| queue.next(Index::HeldByRow).is_some())? {
            release_due(&inbox, wanted as i64, now)?;
        }
        let Selection { claimed, parked, woken } = queue::read(inbox.oid, |queue| select(queue, wanted, now))?;
        if !parked.is_empty() {
            let (ids, until): (Vec<i64>, Vec<i64>) =
                parked.into_iter().map(|(id, until)| (id, until.saturating_sub(now))).unzip();
            let sql = format!(
                "UPDATE {name} AS e SET hold = 'o', available_at = $3 + least(p.wait, 3e15) * interval '1 microsecond'
                 FROM unnest($1, $2) AS p (id, wait) WHERE e.id = p.id"
            );
            spi::run(&sql, &[&ids, &until, &Time(now)], Plan::Keep)?;
        }
        if !woken.is_empty() {
            let sql = format!("UPDATE {name} SET hold = NULL, available_at = $2 WHERE id = ANY ($1)");
            spi::run(&sql, &[&woken, &Time(now)], Plan::Keep)?;
        }
        match lease {
            None => call.reply_with_query(
                &format!("SELECT {COLUMNS} FROM {name} WHERE id = ANY ($1) ORDER BY id"),
                &[&claimed],
            ),
            Some(lease) => {
                let sql = format!(
                    "WITH leased AS (
                         UPDATE {name} SET hold = 'l', attempts = attempts + 1, available_at = $2
                         WHERE id = ANY ($1) RETURNING {COLUMNS}
                     ) SELECT * FROM leased ORDER BY id"
                );
                call.reply_with_query(&sql, &[&claimed, &Time(now + lease)])
            }
        }
    })
}
