//! Keeping the order when a table's rows come to be hashed in another way, as after a change of key.
//!
//! The events from before and after cannot be matched by row. So the first one after is a fence: it
//! has the hash of a TRUNCATE, and takes its turn after all earlier events and before all later ones.
//! The record of the new way commits with it. Writers that overlap may each make a fence, and so
//! none waits for another.

use std::cell::{Cell, RefCell};

use pgrx::pg_sys::Oid;

use super::route::Route;
use super::{INBOXES, as_consumer, order};
use crate::catalog;
use crate::error::Result;
use crate::pg::backend::spi::{self, Plan};
use crate::pg::backend::untracked;
use crate::pg::events::{self, Event, Listener};

thread_local! {
    /// Goes up whenever a record that this session wrote may have been undone.
    static EPOCH: Cell<u64> = const { Cell::new(1) };
    /// The inboxes in which this transaction has made a fence.
    static FENCED: RefCell<Vec<Oid>> = RefCell::default();
    static HAS_RECORDED: Cell<bool> = const { Cell::new(false) };
}

fn on_event(event: Event) -> Result<()> {
    let may_undo = matches!(
        event,
        Event::Aborted | Event::RolledBack(_) | Event::BeforePrepare
    );
    if may_undo && HAS_RECORDED.get() {
        EPOCH.set(EPOCH.get() + 1);
    }
    if matches!(event, Event::Committed | Event::Aborted) {
        HAS_RECORDED.set(false);
        FENCED.with_borrow_mut(Vec::clear);
    }
    Ok(())
}

/// If the event that is about to be written must be a fence, the table's hashes before and after.
#[inline]
pub fn due(route: &Route) -> Result<Option<[Option<i64>; 2]>> {
    if route.checked_in_epoch.get() == EPOCH.get() {
        return Ok(None);
    }
    let fence = check(route)?;
    FENCED.with_borrow_mut(|inboxes| inboxes.extend(fence.map(|_| route.inbox)));
    route.checked_in_epoch.set(EPOCH.get());
    Ok(fence)
}

/// The version, table hash and scheme of the records for an inbox: one table's, or all.
fn records(keys: Oid, inbox: Oid, table: Option<Oid>) -> impl Iterator<Item = (i64, i64, i64)> {
    let rows = untracked::rows(keys, table).into_iter();
    rows.filter(move |row| row[1] as u32 == inbox.to_u32())
        .map(|[_, _, version, _, table_hash, scheme]| (version, table_hash, scheme))
}

fn check(route: &Route) -> Result<Option<[Option<i64>; 2]>> {
    // Writers go on before the extension is updated, and nobody claims from a table of the user's own.
    let sql = format!(
        "SELECT keys::oid::int8 FROM ({INBOXES}) AS known, to_regclass('inflow.inbox_key') AS keys
         WHERE inbox = $1 AND keys IS NOT NULL"
    );
    let Some(keys) = catalog::first::<u32>(&sql, &[&route.inbox])?.map(Oid::from) else {
        return Ok(None);
    };
    let (table, scheme) = (order::table_hash(route.table_token), route.encoder.scheme());
    let last = records(keys, route.inbox, Some(route.table)).max();
    if last.is_some_and(|last| (last.1, last.2) == (table, scheme)) {
        return Ok(None);
    }
    events::listen(Listener::Fences, on_event);
    HAS_RECORDED.set(true);
    let (version, id) = (last.map_or(1, |last| last.0 + 1), catalog::new_id());
    catalog::run(
        "INSERT INTO inflow.inbox_key VALUES ($1, $2, $3, $4, $5, $6)",
        &[&route.table, &route.inbox, &version, &id, &table, &scheme],
    )?;
    // A partition that has not logged yet may hold rows that another has logged.
    let of_another =
        || records(keys, route.inbox, None).find(|other| other.1 == table && other.2 != scheme);
    let Some((_, former, _)) = last.or_else(of_another) else {
        return Ok(None);
    };
    let rows = order::predecessors(former).swap_remove(0);
    let sql = format!(
        "SELECT FROM {} WHERE row_hash BETWEEN $1 AND $2 LIMIT 1",
        route.inbox_name
    );
    let count = || spi::run(&sql, &[rows.start(), rows.end()], Plan::Once);
    Ok((catalog::with_safe_names(count)? > 0).then_some([Some(former), Some(table)]))
}

/// An event has been given a later id. If it is a fence, the next event of its table after `old_id`
/// becomes one too. One that is locked has been claimed, and is none of this transaction's.
pub fn after_move(route: &Route, old_id: i64, new_id: i64) -> Result<()> {
    if !FENCED.with_borrow(|inboxes| inboxes.contains(&route.inbox)) {
        return Ok(());
    }
    let name = &route.inbox_name;
    let rows = order::predecessors(order::table_hash(route.table_token)).swap_remove(0);
    let sql = format!(
        "UPDATE {name} SET (row_hash, old_row_hash) = (SELECT row_hash, old_row_hash FROM {name} WHERE id = $2)
         WHERE (SELECT row_hash FROM {name} WHERE id = $2) = $3
             AND id = (SELECT id FROM {name} WHERE id > $1 AND row_hash BETWEEN $3 AND $4
                     ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED)"
    );
    as_consumer(|| {
        spi::run(
            &sql,
            &[&old_id, &new_id, rows.start(), rows.end()],
            Plan::Keep,
        )
    })?;
    Ok(())
}
