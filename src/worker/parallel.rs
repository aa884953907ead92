//! Parallel apply workers, which `apply_workers` asks for. `stream/parallel` says what they do.

use super::{Assignment, enter};
use crate::error::Result;
use crate::pg::backend::dsm::{Channel, Handle};
use crate::pg::backend::process::Child;
use crate::pg::transaction::transaction;
use crate::shmem::Shared;
use crate::stream;

pub(super) fn start(shared: Shared, channel: Handle) -> Option<Child> {
    let assignment = Assignment {
        channel: Some(channel),
        ..Assignment::new(shared)
    };
    assignment.start("pg_inflow parallel worker", "inflow_parallel_main")
}

/// An error only goes to the log, since the leader can do without this worker.
pub fn main(argument: &str) -> Result<()> {
    let assignment = Assignment::read(argument);
    let Some(shared) = assignment.shared().filter(|it| it.become_parallel_worker()) else {
        return Ok(());
    };
    let Some(subscription) = enter(shared, assignment.subscription)? else {
        return Ok(());
    };
    let Some((channel, leader)) = assignment
        .channel
        .and_then(Channel::attach)
        .zip(shared.worker_pid())
    else {
        return Ok(());
    };
    let session = transaction(|| {
        subscription
            .home_origin()?
            .setup_session_beside(Some(leader))
    })?;
    stream::serve(&subscription, &session, channel)
}
