//! Choosing the events of a claim.
//!
//! An event is *ready*, or on hold: leased, waiting for a retry, or parked behind its row. A claim
//! walks the ready ones by id, under one snapshot. An event is free if the walk has passed no other
//! of its row, and none is on hold before it.
//!
//! Events that are on hold cost a claim nothing. So when a walk has to step over many that are
//! blocked, it parks them. Claiming an event wakes the next of its row. In case that is missed, as
//! when the earlier one is deleted by hand, a parked event also comes due by itself: the later, the
//! further back it stands.
//!
//! A TRUNCATE frees all of its table at once, and waking as many events would be slow. So they are
//! parked only while it waits for a retry, and come due with it.

use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};

use super::order::{self, Passed};
use crate::pg::backend::process;
use crate::pg::backend::queue::{Index, Outlet, Queue, QueuedEvent};

/// A walk that steps over more blocked events than this parks them.
const TOLERATED: usize = 500;
/// How much longer each further event of a row stays parked, and the longest that any does.
const PARKING_STEP: i64 = 100_000;
const LONGEST_PARKING: i64 = 3_600_000_000;

const LEASED: u8 = b'l';
const PARKED: u8 = b'o';
const RETRYING: u8 = b'r';

pub struct Request {
    pub wanted: usize,
    pub now: i64,
    /// An event whose lease ran out at this attempt, or a later one, is claimed with no other.
    pub alone_from_attempt: Option<i64>,
}

#[derive(Default)]
pub struct Selection {
    pub claimed: Vec<i64>,
    /// Those of them for which a late worker still has a receipt.
    pub taken_over: Vec<i64>,
    /// Ids, and when each comes due.
    pub parked: Vec<(i64, i64)>,
    pub woken: Vec<i64>,
}

fn hashes(event: &QueuedEvent) -> impl Iterator<Item = i64> + use<> {
    event.hashes.into_iter().flatten()
}

fn is_truncate(event: &QueuedEvent) -> bool {
    event.hashes[0].is_some_and(order::is_truncate)
}

/// Looks up events that are on hold, with as few probes as it can.
pub struct Holds {
    /// Those that have any entry.
    indexes: Vec<Index>,
    /// Hashes that were found to have no event on hold.
    clear: FxHashSet<i64>,
}

impl Holds {
    pub fn new(queue: &mut Queue) -> Self {
        let indexes = Index::HELD
            .into_iter()
            .filter(|&index| queue.next(index).is_some());
        Holds {
            indexes: indexes.collect(),
            clear: FxHashSet::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.indexes.is_empty()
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

#[derive(Clone, Copy)]
enum Verdict {
    Free,
    /// Its turn is near, so it stays ready.
    Next,
    BlockedUntil(i64),
}

struct Walk<'a> {
    queue: &'a mut Queue,
    holds: Holds,
    now: i64,
    passed: Passed,
    /// For each table with a TRUNCATE that was passed, what becomes of the events behind it.
    truncated: FxHashMap<i64, Verdict>,
    /// Parked events that may be first in their rows by now.
    successors: Vec<QueuedEvent>,
}

impl Walk<'_> {
    fn judge(&mut self, event: &QueuedEvent) -> Verdict {
        let ahead = self.passed.add(hashes(event));
        let table = event.hashes[0].map(|hash| order::table_hash(hash as u64));
        if let Some(&verdict) = table.and_then(|table| self.truncated.get(&table)) {
            return verdict;
        }
        let verdict = self.judge_in_its_row(event, ahead);
        if let Some(table) = table.filter(|_| is_truncate(event)) {
            let behind = match verdict {
                Verdict::Free => Verdict::Next,
                waiting => waiting,
            };
            self.truncated.insert(table, behind);
        }
        verdict
    }

    fn judge_in_its_row(&mut self, event: &QueuedEvent, ahead: u32) -> Verdict {
        if ahead > 1 {
            let wait = (i64::from(ahead) * PARKING_STEP).min(LONGEST_PARKING);
            return Verdict::BlockedUntil(self.now + wait);
        }
        match self.holds.before(self.queue, event) {
            Some(held) if held.hold == Some(LEASED) => Verdict::Next,
            Some(held) if held.hold == Some(RETRYING) || is_truncate(&held) => {
                Verdict::BlockedUntil(held.available_at)
            }
            _ if ahead == 1 => Verdict::Next,
            Some(held) => {
                self.successors.push(held);
                if is_truncate(event) {
                    Verdict::Next
                } else {
                    Verdict::BlockedUntil(self.now + PARKING_STEP)
                }
            }
            None if event.available_at > self.now => Verdict::BlockedUntil(event.available_at),
            None => Verdict::Free,
        }
    }

    fn note_successors(&mut self, claimed: &QueuedEvent) {
        if self.holds.is_empty() {
            return;
        }
        for hash in hashes(claimed) {
            let range = order::predecessors(hash).swap_remove(0);
            let is_parked = |held: &QueuedEvent| held.hold == Some(PARKED);
            let next = self.holds.first(self.queue, range, is_parked);
            self.successors.extend(next);
        }
    }
}

/// Locks what it selects. With an `outlet`, it also returns the claimed events there.
pub fn select(
    queue: &mut Queue,
    holds: Holds,
    request: &Request,
    mut outlet: Option<Outlet>,
) -> Selection {
    let mut walk = Walk {
        queue,
        holds,
        now: request.now,
        passed: Passed::default(),
        truncated: FxHashMap::default(),
        successors: Vec::new(),
    };
    let (mut selection, mut blocked) = (Selection::default(), Vec::new());
    while selection.claimed.len() < request.wanted
        && let Some(event) = walk.queue.next(Index::READY)
    {
        process::check_interrupts();
        match walk.judge(&event) {
            Verdict::Free => {}
            Verdict::Next => continue,
            Verdict::BlockedUntil(time) => {
                blocked.push((event, time));
                continue;
            }
        }
        // Every way to end a lease, other than letting it run out, clears the receipt.
        let is_suspect = |attempt| event.receipt.is_some() && event.attempts >= attempt;
        let goes_alone = request.alone_from_attempt.is_some_and(is_suspect);
        if (goes_alone && !selection.claimed.is_empty()) || !walk.queue.try_lock(&event) {
            continue;
        }
        if let Some(outlet) = &mut outlet {
            outlet.add_locked(walk.queue);
        }
        selection.claimed.push(event.id);
        selection.taken_over.extend(event.receipt.map(|_| event.id));
        walk.note_successors(&event);
        if goes_alone {
            break;
        }
    }
    let Walk {
        queue, successors, ..
    } = walk;
    if blocked.len() > TOLERATED {
        let lockable = blocked.iter().filter(|(event, _)| queue.try_lock(event));
        selection.parked = lockable
            .map(|(event, until)| (event.id, *until.max(&event.available_at)))
            .collect();
    }
    let lockable = successors.iter().filter(|event| queue.try_lock(event));
    selection.woken = lockable.map(|event| event.id).collect();
    selection
}
