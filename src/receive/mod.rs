//! Receiving the provider's changes, and telling it how far we have come.
//!
//! ```text
//! ChangeSource ─► Receiver ─► ChangeBuffer ─► whoever applies
//!       ▲            │
//!       └─ Feedback ◄┘
//! ```
//!
//! The source is a [`ChangeStream`], which other extensions use too, or while we are far behind,
//! `Batches`.

#![cfg_attr(not(feature = "extension"), allow(dead_code))]

#[cfg(feature = "extension")]
mod batch_size;
#[cfg(feature = "extension")]
mod batches;
#[cfg(feature = "extension")]
mod buffer;
mod change_stream;
#[cfg(feature = "extension")]
mod feedback;
mod messages;
mod options;
#[cfg(feature = "extension")]
mod pace;
#[cfg(feature = "extension")]
mod receiver;
#[cfg(feature = "extension")]
mod slot_mover;
#[cfg(feature = "extension")]
mod spool;

use std::time::Duration;

pub use change_stream::ChangeStream;
pub use options::StreamOptions;
#[cfg(feature = "extension")]
pub use {
    batch_size::{Backlog, BatchLimits, CAUGHT_UP},
    batches::Batches,
    feedback::Urgency,
    messages::timestamp,
    receiver::{Filter, REPORT_INTERVAL, Receiver},
    spool::Spool,
};

use crate::error::Result;
use crate::protocol::frame::{Frame, Status};

/// Where pgoutput's messages come from, in the provider's commit order.
pub trait ChangeSource {
    /// The next frame, if one has arrived. It never waits.
    fn next_frame(&mut self) -> Result<Option<Frame<'_>>>;

    /// Sleeps until a frame may have arrived or the process is woken, for at most `limit`. A source
    /// that has long been silent is sent `status`, to see whether it is still there.
    fn wait(&mut self, limit: Duration, status: Status) -> Result<()>;

    fn send_status(&mut self, status: Status);

    /// The longest time that may pass between two statuses.
    fn status_interval(&self) -> Duration;

    /// For a source that sends in bulk and then pauses: how many bytes to take ahead of their turn.
    fn bulk_read_ahead(&self) -> Option<usize> {
        None
    }
}
