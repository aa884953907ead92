//! Claiming events.
//!
//! An event is *ready*, or on hold: leased, waiting for a retry, or parked behind its row. A claim
//! walks the ready ones by id, under one snapshot. An event is free if the walk has passed no other
//! of its row, and none is on hold before it.
//!
//! Events that are on hold cost a claim nothing. So when a walk has to step over many that are
//! blocked, it parks them. Claiming an event wakes the next of its row. In case that is missed, as
//! when the earlier one is deleted by hand, a parked event also comes due by itself: the later, the
//! further back it stands.

use std::ops::RangeInclusive;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashSet;

use super::order::{self, Passed};
use super::{COLUMNS, Inbox, as_consumer, consume};
use crate::error::Result;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::queue::{self, Index, Queue, QueuedEvent};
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

fn hashes(event: &QueuedEvent) -> impl Iterator<Item = i64> + use<> {
    [event.row_hash, event.old_row_hash].into_iter().flatten()
}

/// Looks up events that are on hold, with as few probes as it can.
struct Holds {
    /// Those that have any entry.
    indexes: Vec<Index>,
    /// Hashes that were found to have no event on hold.
    clear: FxHashSet<i64>,
}

impl Holds {
    fn new(queue: &mut Queue) -> Self {
        let indexes = [Index::HeldByRow, Index::HeldByOldRow]
            .into_iter()
            .filter(|&index| queue.next(index).is_some());
        Holds {
            indexes: indexes.collect(),
            clear: FxHashSet::default(),
        }
    }

    /// The earliest one in `range` that `wanted` accepts.
    fn first(
        &mut self,
        queue: &mut Queue,
        range: RangeInclusive<i64>,
        wanted: impl Fn(&QueuedEvent) -> bool,
    ) -> Option<QueuedEvent> {
        let one_hash = range.start() == range.end();
        if self.indexes.is_empty() || (one_hash && self.clear.contains(range.start())) {
            return None;
        }
        let mut any = false;
        let earliest = |&index: &Index| {
            queue.seek(index, range.clone());
            let mut events = std::iter::from_fn(|| queue.next(index))
                .inspect(|_| any = true)
                .filter(&wanted);
            if one_hash {
                events.next()
            } else {
                events.min_by_key(|event| event.id)
            }
        };
        let first = self
            .indexes
            .iter()
            .filter_map(earliest)
            .min_by_key(|event| event.id);
        self.clear
            .extend((one_hash && !any).then_some(*range.start()));
        first
    }

    /// One that `event` must wait for.
    fn before(&mut self, queue: &mut Queue, event: &QueuedEvent) -> Option<QueuedEvent> {
        let mut ranges = hashes(event).flat_map(order::predecessors);
        ranges.find_map(|range| {
            self.first(queue, range, |_| true)
                .filter(|held| held.id < event.id)
        })
    }
}

fn select(queue: &mut Queue, mut holds: Holds, wanted: usize, now: i64) -> Selection {
    let mut selection = Selection::default();
    let (mut passed, mut blocked, mut successors) = (Passed::default(), Vec::new(), Vec::new());
    while selection.claimed.len() < wanted
        && let Some(event) = queue.next(Index::Ready)
    {
        process::check_interrupts();
        let ahead = passed.add(hashes(&event));
        if ahead > 1 {
            blocked.push((
                event,
                now + (i64::from(ahead) * PARKING_STEP).min(LONGEST_PARKING),
            ));
            continue;
        }
        match holds.before(queue, &event) {
            Some(held) if held.hold == Some(RETRYING) => blocked.push((event, held.available_at)),
            // The next of a row that is being worked on stays ready, so that it goes as soon as its
            // turn comes.
            _ if ahead == 1 => {}
            Some(held) if held.hold == Some(PARKED) => {
                // It may be first in its row by now.
                successors.push(held);
                blocked.push((event, now + PARKING_STEP));
            }
            Some(_) => {}
            None if event.available_at > now => blocked.push((event, event.available_at)),
            None if queue.try_lock(&event) => {
                selection.claimed.push(event.id);
                for hash in hashes(&event) {
                    let range = order::predecessors(hash).swap_remove(0);
                    successors.extend(holds.first(queue, range, |held| held.hold == Some(PARKED)));
                }
            }
            None => {}
        }
    }
    if blocked.len() > TOLERATED {
        let lockable = blocked.iter().filter(|(event, _)| queue.try_lock(event));
        selection.parked = lockable
            .map(|(event, until)| (event.id, *until.max(&event.available_at)))
            .collect();
    }
    selection.woken = successors
        .iter()
        .filter(|event| queue.try_lock(event))
        .map(|event| event.id)
        .collect();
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
    let spent: Vec<Option<i64>> =
        spi::query(&sql, &[&Time(now), &limit, &inbox.max_attempts], Plan::Keep)?;
    spent
        .into_iter()
        .flatten()
        .try_for_each(|id| consume::dead_letter(inbox, id, "its last lease ran out"))
}

/// Most of the time no event is on hold, and one look at the inbox is enough.
fn release_and_select(inbox: &Inbox, wanted: usize, now: i64) -> Result<Selection> {
    let mut released = false;
    loop {
        let selection = queue::read(inbox.oid, |queue| {
            let holds = Holds::new(queue);
            (released || holds.indexes.is_empty()).then(|| select(queue, holds, wanted, now))
        })?;
        if let Some(selection) = selection {
            return Ok(selection);
        }
        release_due(inbox, wanted as i64, now)?;
        released = true;
    }
}

pub fn claim(call: &mut Call, inbox: Oid, wanted: usize, lease: Option<i64>) -> Result<Reply> {
    let inbox = Inbox::open(inbox)?;
    let (name, now) = (&inbox.name, server::now());
    as_consumer(|| {
        let Selection {
            claimed,
            parked,
            woken,
        } = release_and_select(&inbox, wanted, now)?;
        if !parked.is_empty() {
            let (ids, until): (Vec<i64>, Vec<i64>) = parked
                .into_iter()
                .map(|(id, until)| (id, until.saturating_sub(now)))
                .unzip();
            let sql = format!(
                "UPDATE {name} AS e SET hold = 'o', available_at = $3 + least(p.wait, 3e15) * interval '1 microsecond'
                 FROM unnest($1, $2) AS p (id, wait) WHERE e.id = p.id"
            );
            spi::run(&sql, &[&ids, &until, &Time(now)], Plan::Keep)?;
        }
        if !woken.is_empty() {
            let sql =
                format!("UPDATE {name} SET hold = NULL, available_at = $2 WHERE id = ANY ($1)");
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
