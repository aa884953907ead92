//! Shared memory as rows, for the views.

use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::function::{Call, Reply};
use crate::pg::backend::server;
use crate::shmem::{Field, SharedState};

fn entries() -> impl Iterator<Item = SharedState> {
    SharedState::in_use().filter(|entry| entry.database() == server::database())
}

pub fn workers(_call: &mut Call) -> Result<Reply> {
    let row = |entry: SharedState| {
        let known = |field| Some(entry.get(field)).filter(|&value| value != 0);
        let lag = known(Field::BehindSince)
            .map(|since| server::now().saturating_sub(since as i64).max(0));
        let lag = lag.or(known(Field::Streaming).map(|_| 0));
        let mut row = vec![
            Some(entry.id().to_string()),
            known(Field::Pid).map(|pid| pid.to_string()),
        ];
        row.extend(
            [Field::Streaming, Field::LacksWorker]
                .map(|field| Some(known(field).is_some().to_string())),
        );
        row.extend(
            [Field::Received, Field::Applied, Field::ProviderLsn]
                .map(|field| known(field).map(|lsn| Lsn::from(lsn).to_string())),
        );
        row.push(known(Field::Retained).map(|bytes| (bytes - 1).to_string()));
        row.push(lag.map(|micros| {
            format!(
                "{}.{:06} seconds",
                (micros / 1_000_000).min(i32::MAX.into()),
                micros % 1_000_000
            )
        }));
        let counts = [
            Field::Transactions,
            Field::Inserts,
            Field::Updates,
            Field::Deletes,
            Field::Conflicts,
            Field::Errors,
        ];
        row.extend(counts.map(|field| Some(entry.get(field).to_string())));
        row
    };
    Ok(Reply::Rows(entries().map(row).collect()))
}

pub fn copies(_call: &mut Call) -> Result<Reply> {
    let copies = entries()
        .flat_map(SharedState::copiers)
        .map(|copier| copier.progress())
        .filter(|[table, ..]| *table != 0);
    Ok(Reply::Rows(
        copies
            .map(|progress| progress.map(|number| Some(number.to_string())).to_vec())
            .collect(),
    ))
}
