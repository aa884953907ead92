//! Shared memory as rows, for the views.

use super::owned;
use crate::catalog::{self, errors};
use crate::error::Result;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;
use crate::quote;
use crate::shmem::{Counter, RowCounts, Shared, SharedState, SyncProgress};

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
    let provider = statistics.provider();
    let mut row = vec![
        text(entry.id()),
        entry.worker_pid().and_then(text),
        text(statistics.is_streaming()),
        text(entry.lacks_worker()),
        statistics.received().and_then(text),
        statistics.applied().and_then(text),
        provider.end().and_then(text),
        provider.retained_bytes().and_then(text),
        statistics.lag().map(interval),
    ];
    row.extend(Counter::ALL.map(|counter| text(statistics.count(counter))));
    row.extend([
        text(statistics.missing_workers()),
        provider.asked_at().and_then(text),
        provider.wal_status().and_then(text),
        provider.safe_wal_size().and_then(text),
        provider.closing_rate().and_then(text),
        text(format!(
            "{{{}}}",
            quote::list(entry.pids(), |pid| pid.to_string())
        )),
    ]);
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
            text(copy.rows_per_second()),
            text(copy.is_indexing),
        ]
    };
    let slots = entries().flat_map(SharedState::sync_slots);
    let copies = slots.filter_map(|slot| slot.progress());
    Ok(Reply::Rows(copies.map(row).collect()))
}

pub fn table_counts(_call: &mut Call) -> Result<Reply> {
    let rows = entries().flat_map(|entry| {
        let row = move |(table, counts): (u32, RowCounts)| {
            vec![
                text(entry.id()),
                text(table),
                text(counts.inserts),
                text(counts.updates),
                text(counts.deletes),
            ]
        };
        entry.table_counts().read(entry.id()).into_iter().map(row)
    });
    Ok(Reply::Rows(rows.collect()))
}

pub fn probe_findings(call: &mut Call) -> Result<Reply> {
    let mut rows = Vec::new();
    // Anyone may call this, and the findings name the provider and its tables.
    if let Some(entry) = SharedState::find(server::database(), call.get("id")?)
        && (server::acts_for(entry.owner()) || catalog::is_monitor()?)
    {
        let provider = entry.statistics().provider();
        let strays = provider.strays.iter().map(|it| ("unsubscribed", it));
        let strays = strays.filter(|_| provider.strays_hold_for(entry.generation()));
        for (kind, finding) in strays.chain([("no_contact", &provider.silence)]) {
            rows.extend(
                finding
                    .get()
                    .map(|(report, _)| vec![text(kind), text(errors::storable(&report.message))]),
            );
        }
    }
    Ok(Reply::Rows(rows))
}

pub fn reset_counts(call: &mut Call) -> Result<Reply> {
    let id = owned(call)?.id;
    catalog::conflicts::acknowledge(id)?;
    catalog::tables::acknowledge_gaps(id)?;
    if let Some(entry) = SharedState::find(server::database(), id) {
        entry.statistics().reset_counts();
        entry.table_counts().reset();
    }
    Ok(Reply::Nothing)
}
