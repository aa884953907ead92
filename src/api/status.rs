//! Shared memory as rows, for the views.

use crate::error::Result;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;
use crate::shmem::{Counter, Shared, SharedState, SyncProgress};

type Row = Vec<Option<String>>;

fn entries() -> impl Iterator<Item = Shared> {
    SharedState::in_use().filter(|entry| entry.database() == server::database())
}

fn text(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

fn interval(micros: i64) -> String {
    // Before 15, an interval's input takes no more seconds than fit in 32 bits.
    let seconds = (micros / 1_000_000).min(i32::MAX.into());
    format!("{seconds}.{:06} seconds", micros % 1_000_000)
}

fn worker_row(entry: Shared) -> Row {
    let statistics = entry.statistics();
    let mut row = vec![
        text(entry.id()),
        entry.worker_pid().and_then(text),
        text(statistics.is_streaming()),
        text(entry.lacks_worker()),
        statistics.received().and_then(text),
        statistics.applied().and_then(text),
        statistics.provider_end().and_then(text),
        statistics.retained_bytes().and_then(text),
        statistics.lag().map(interval),
    ];
    row.extend(Counter::ALL.map(|counter| text(statistics.count(counter))));
    row.push(text(statistics.missing_workers()));
    row
}

pub fn workers(_call: &mut Call) -> Result<Reply> {
    Ok(Reply::Rows(entries().map(worker_row).collect()))
}

pub fn copies(_call: &mut Call) -> Result<Reply> {
    let row = |copy: SyncProgress| {
        vec![
            text(copy.table_id),
            text(copy.rows_copied),
            text(copy.rows_expected),
        ]
    };
    let slots = entries().flat_map(SharedState::sync_slots);
    let copies = slots.filter_map(|slot| slot.progress());
    Ok(Reply::Rows(copies.map(row).collect()))
}
