//! Keeping a row's events in the order of its changes, whatever other triggers it has.
//!
//! AFTER triggers fire when their statement ends. If one of them changes a row again, that inner
//! statement's triggers fire at once, so its event can be logged before that of the outer change. We
//! remember such events. When the outer one comes, those that truly follow it get new ids. Nobody has
//! seen the old ones, since all this happens in one transaction.

use std::cell::RefCell;

use pgrx::pg_sys::{Oid, SubTransactionId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::as_consumer;
use super::route::Route;
use crate::error::Result;
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::backend::trigger::{Succession, TriggerCall};
use crate::pg::events::{self, Event, Listener};
use crate::pg::transaction;

/// A row in the events of one inbox, by its hash.
type Row = (Oid, i64);

#[derive(Clone, Copy)]
struct Change {
    /// Before the change, and after it.
    rows: [Option<Row>; 2],
    succession: Succession,
}

impl Change {
    fn rows(&self) -> impl Iterator<Item = Row> + use<> {
        let [old, new] = self.rows;
        old.into_iter().chain(new.filter(|_| new != old))
    }
}

struct Logged {
    change: Change,
    id: i64,
    level: SubTransactionId,
}

#[derive(Default)]
struct Remembered {
    /// In the order in which they were logged.
    events: Vec<Logged>,
    /// Places in `events`, in the order of their ids.
    by_row: FxHashMap<Row, Vec<usize>>,
}

thread_local! {
    static REMEMBERED: RefCell<Remembered> = RefCell::default();
}

impl Remembered {
    fn add(&mut self, event: Logged) {
        for row in event.change.rows() {
            let places = self.by_row.entry(row).or_default();
            let at = places.partition_point(|&place| self.events[place].id < event.id);
            places.insert(at, self.events.len());
        }
        self.events.push(event);
    }

    fn roll_back(&mut self, level: SubTransactionId) {
        while let Some(event) = self.events.pop_if(|event| event.level >= level) {
            for row in event.change.rows() {
                let places = self.by_row.entry(row).or_default();
                let at = places.iter().rposition(|&place| place == self.events.len());
                places.remove(at.expect("each event is listed under its rows"));
            }
        }
    }

    /// The last events of `row` for which `is_later` holds, from the last backwards.
    fn last_of<'a>(
        &'a self,
        row: Option<Row>,
        is_later: impl Fn(&Logged) -> bool + 'a,
    ) -> impl Iterator<Item = usize> + 'a {
        let places = row.and_then(|row| self.by_row.get(&row));
        let backwards = places.into_iter().flatten().rev().copied();
        backwards.take_while(move |&place| is_later(&self.events[place]))
    }

    /// The places of the events that must come after `outer`, in the order of their ids.
    fn followers(&self, outer: &Change) -> Vec<usize> {
        let Succession {
            command, written, ..
        } = outer.succession;
        let is_later = |event: &Logged| event.change.succession.command > command;
        // A later command can still be the earlier change: a BEFORE trigger may delete the row that
        // an insert is about to replace. So under the new key, only the very version counts.
        let replaces_it = |&place: &usize| self.events[place].change.succession.replaced == written;
        let [old, new] = outer.rows;
        let mut pending: Vec<usize> = self.last_of(old, is_later).collect();
        pending.extend(self.last_of(new, is_later).filter(replaces_it));
        // Whatever came after those in their rows moves with them.
        let mut found = FxHashSet::default();
        let mut moved_from: FxHashMap<Row, i64> = FxHashMap::default();
        while let Some(place) = pending.pop() {
            if !found.insert(place) {
                continue;
            }
            let Logged { change, id, .. } = &self.events[place];
            for row in change.rows() {
                if moved_from.get(&row).is_none_or(|first| id < first) {
                    moved_from.insert(row, *id);
                    pending.extend(self.last_of(Some(row), |event| event.id > *id));
                }
            }
        }
        let mut followers = Vec::from_iter(found);
        followers.sort_unstable_by_key(|&place| self.events[place].id);
        followers
    }

    /// Gives the followers of `outer` new ids, and returns their old and new ones.
    fn make_room(&mut self, outer: &Change, mut new_id: impl FnMut() -> i64) -> Vec<[i64; 2]> {
        let followers = self.followers(outer);
        let renumber = |place: usize| {
            let id = new_id();
            [std::mem::replace(&mut self.events[place].id, id), id]
        };
        followers.into_iter().map(renumber).collect()
    }
}

fn on_event(event: Event) -> Result<()> {
    match event {
        Event::RolledBack(level) => REMEMBERED.with_borrow_mut(|known| known.roll_back(level)),
        Event::Committed | Event::Aborted => REMEMBERED.set(Remembered::default()),
        Event::BeforeCommit | Event::BeforePrepare | Event::BeforeRelease(_) => {}
    }
    Ok(())
}

/// Has `write` log the trigger's event, with the id that it is given if any, and moves behind it
/// those that were logged too early. `rows` are the row's hashes before and after the change.
pub fn in_order(
    call: &TriggerCall,
    route: &Route,
    rows: [Option<i64>; 2],
    write: impl FnOnce(Option<i64>) -> Result<()>,
) -> Result<()> {
    let (Some(sequence), Some(succession)) = (route.sequence, call.succession()) else {
        return write(None);
    };
    let change = Change {
        rows: rows.map(|hash| Some((route.inbox, hash?))),
        succession,
    };
    let is_nested = call.is_nested();
    let may_be_early = REMEMBERED.with_borrow_mut(|known| {
        let last = known
            .events
            .last()
            .map(|last| last.change.succession.command);
        if !is_nested && last.is_some_and(|last| last < succession.command) {
            // The statement that they were nested in has ended.
            *known = Remembered::default();
        }
        let continues_one = || change.rows().any(|row| known.by_row.contains_key(&row));
        is_nested && (call.shares_its_table() || continues_one())
    });
    let id = may_be_early.then(|| server::nextval(sequence));
    write(id)?;
    let moves = REMEMBERED.with_borrow_mut(|known| {
        let moves = known.make_room(&change, || server::nextval(sequence));
        if let Some(id) = id {
            events::listen(Listener::NestedEvents, on_event);
            let level = transaction::current_level();
            known.add(Logged { change, id, level });
        }
        moves
    });
    let sql = || format!("UPDATE {} SET id = $2 WHERE id = $1", route.inbox_name);
    for [old, new] in moves {
        as_consumer(|| spi::run(&sql(), &[&old, &new], Plan::Keep))?;
    }
    Ok(())
}
