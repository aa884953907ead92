//! Moving the real slot along while changes come in batches, so that the provider can free its WAL.
//! It takes a connection of its own, since a batch may wait for long to be read.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::copy_out::{Arrival, CopyOut};
use crate::provider::batches::BatchCommands;

/// A move has the provider read the WAL once more. So the pause after it is this many times as long
/// as it took, within these bounds.
const PAUSES_TO_A_MOVE: u32 = 10;
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct SlotMover {
    connection: CopyOut,
    /// Where the slot is, or is being moved to.
    position: Lsn,
    moving_since: Option<Instant>,
    not_before: Instant,
}

impl SlotMover {
    pub(super) fn new(connection: CopyOut, position: Lsn) -> Self {
        SlotMover {
            connection,
            position,
            moving_since: None,
            not_before: Instant::now() + SHORTEST_PAUSE,
        }
    }

    /// Call this often. It never waits.
    pub(super) fn follow(&mut self, flushed: Lsn, commands: &BatchCommands) -> Result<()> {
        if let Some(since) = self.moving_since {
            if self.connection.poll()? == Arrival::EndOfCommand {
                let pause = since.elapsed() * PAUSES_TO_A_MOVE;
                self.not_before = Instant::now() + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                self.moving_since = None;
            }
        } else if flushed > self.position && Instant::now() >= self.not_before {
            self.connection.send(&commands.advance(flushed))?;
            (self.position, self.moving_since) = (flushed, Some(Instant::now()));
        }
        Ok(())
    }
}
