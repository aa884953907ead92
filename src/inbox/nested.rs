//! Keeping a row's events in the order of its changes, whatever else its statement sets off.
//!
//! AFTER triggers fire when their statement ends. If a trigger or a function changes a row again before
//! that, the inner statement's triggers fire at once, so its event is logged before the outer one. We
//! remember such events. When the outer one comes, those that truly follow it get new ids. Nobody has
//! seen the old ones, since all this happens in one transaction.

use std::cell::RefCell;

use pgrx::pg_sys::{CommandId, Oid, SubTransactionId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::route::Route;
use super::{as_consumer, fence, order};
use crate::error::Result;
use crate::pg::backend::server;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::backend::trigger::{self, Operation, Succession, TriggerCall};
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
    /// When the client's statement began in which they were logged.
    statement: i64,
    /// No event's command is later.
    last_command: CommandId,
    /// Places in `events`, in the order of their ids. Most statements never need them, so they are
    /// listed on demand, and only the first `listed` events are here.
    by_row: FxHashMap<Row, Vec<usize>>,
    listed: usize,
}

thread_local! {
    static REMEMBERED: RefCell<Remembered> = RefCell::default();
}

impl Remembered {
    fn add(&mut self, event: Logged) {
        self.last_command = self.last_command.max(event.change.succession.command);
        self.events.push(event);
    }

    fn list_all(&mut self) {
        for (new, event) in self.events.iter().enumerate().skip(self.listed) {
            for row in event.change.rows() {
                let places = self.by_row.entry(row).or_default();
                let at = places.partition_point(|&place| self.events[place].id < event.id);
                places.insert(at, new);
            }
        }
        self.listed = self.events.len();
    }

    fn roll_back(&mut self, level: SubTransactionId) {
        while let Some(event) = self.events.pop_if(|event| event.level >= level) {
            if self.listed <= self.events.len() {
                continue;
            }
            self.listed -= 1;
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
    fn followers(&mut self, outer: &Change) -> Vec<usize> {
        let Succession {
            command,
            replaced,
            superseded_by,
            ..
        } = outer.succession;
        if self.last_command <= command {
            return Vec::new();
        }
        self.list_all();
        let is_later = |event: &Logged| event.change.succession.command > command;
        // A later command can still be the earlier change: a BEFORE trigger may delete the row that
        // an insert is about to replace. So the new key counts only from the command that changed
        // the very version, whether that change was logged or not.
        let follows_it = |&place: &usize| {
            superseded_by.is_some_and(|first| self.events[place].change.succession.command >= first)
        };
        let [old, new] = outer.rows;
        // The old row of an insert is only a guess at where it came from.
        let mut pending: Vec<usize> = self.last_of(replaced.and(old), is_later).collect();
        pending.extend(self.last_of(new, is_later).filter(follows_it));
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

    /// The same for a TRUNCATE: all that has happened to its table since.
    fn followers_of_truncate(&mut self, call: &TriggerCall, route: &Route) -> Vec<usize> {
        let Some(first) = call.first_command_since() else {
            return Vec::new();
        };
        self.list_all();
        let table = (route.inbox, order::table_hash(route.table_token));
        let follows = |&place: &usize| {
            let change = &self.events[place].change;
            let is_in_table = |(inbox, hash): Row| (inbox, order::table_hash(hash as u64)) == table;
            change.succession.command >= first && change.rows().any(is_in_table)
        };
        let mut followers: Vec<usize> = (0..self.events.len()).filter(follows).collect();
        followers.sort_unstable_by_key(|&place| self.events[place].id);
        followers
    }

    /// Gives events new ids, and returns their old and new ones.
    fn renumber(&mut self, places: Vec<usize>, sequence: Oid) -> Vec<[i64; 2]> {
        let renumber = |place: usize| {
            let id = server::nextval(sequence);
            [std::mem::replace(&mut self.events[place].id, id), id]
        };
        places.into_iter().map(renumber).collect()
    }

    /// Whether an earlier change of the same row may still be waiting for its trigger.
    fn may_be_early(&self, call: &TriggerCall, route: &Route, change: &Change) -> bool {
        // That change wrote the version which this one replaces, or freed the key which it takes.
        let [old, new] = change.rows;
        let takes_a_key = new.is_some() && (new != old || change.succession.replaced.is_none());
        // A statement keeps its table open until its triggers have fired. Only a foreign key's
        // action leaves them to the statement around it. And a row may have left the open partition.
        (change.succession.replaces_own || takes_a_key)
            && (call.shares_its_table()
                || (route.follows_foreign_key && call.is_nested())
                || (route.is_partition && !self.events.is_empty()))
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
    let Some(sequence) = route.sequence else {
        return write(None);
    };
    let change = call.succession().map(|succession| Change {
        rows: rows.map(|hash| Some((route.inbox, hash?))),
        succession,
    });
    let statement = trigger::statement_start();
    let may_be_early = REMEMBERED.with_borrow_mut(|known| {
        if known.statement != statement {
            *known = Remembered {
                statement,
                ..Remembered::default()
            };
        }
        change.is_some_and(|change| known.may_be_early(call, route, &change))
    });
    let id = may_be_early.then(|| server::nextval(sequence));
    write(id)?;
    let moves = REMEMBERED.with_borrow_mut(|known| {
        let followers = match &change {
            _ if known.events.is_empty() => Vec::new(),
            Some(change) => known.followers(change),
            None if call.operation() == Operation::Truncate => {
                known.followers_of_truncate(call, route)
            }
            None => Vec::new(),
        };
        let moves = known.renumber(followers, sequence);
        if let (Some(id), Some(change)) = (id, change) {
            events::listen(Listener::NestedEvents, on_event);
            let level = transaction::current_level();
            known.add(Logged { change, id, level });
        }
        moves
    });
    moves
        .into_iter()
        .try_for_each(|[old, new]| move_event(route, old, new))
}

fn move_event(route: &Route, old: i64, new: i64) -> Result<()> {
    let sql = format!("UPDATE {} SET id = $2 WHERE id = $1", route.inbox_name);
    as_consumer(|| spi::run(&sql, &[&old, &new], Plan::Keep))?;
    fence::after_move(route, old, new)
}

/// For when no statement is running.
#[inline]
pub fn forget() {
    REMEMBERED.with_borrow_mut(|known| {
        if !known.events.is_empty() {
            *known = Remembered::default();
        }
    });
}
