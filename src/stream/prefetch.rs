//! When to announce the pages that the next changes will need.
//!
//! Announcing costs a second search of an index for each change, so it is done only while this
//! process reads from a disk. What it announces counts as read, which keeps it going.

use crate::apply::{ApplyError, LocalXact};
use crate::pg::backend::process;
use crate::protocol::framing;
use crate::protocol::pgoutput::{Change, Message};

/// The changes whose pages are announced together. Few disks take more requests at once.
const WINDOW: usize = 256;
/// Reading one page of 8 kB for every 16 changes costs about as much as announcing does.
const LEAST_SECTORS: u64 = WINDOW as u64;

#[derive(Default)]
pub(super) struct Prefetcher {
    changes: usize,
    sectors_read: u64,
}

impl Prefetcher {
    /// Call this after each change. If it returns true, call [`announce`].
    #[inline]
    pub(super) fn is_due(&mut self) -> bool {
        self.changes += 1;
        self.changes.is_multiple_of(WINDOW) && {
            let before = std::mem::replace(&mut self.sectors_read, process::sectors_read());
            self.sectors_read - before >= LEAST_SECTORS
        }
    }
}

/// `ahead` are the messages that have arrived and are yet to be applied.
pub(super) fn announce<'a>(
    xact: &mut LocalXact,
    ahead: impl Iterator<Item = &'a [u8]>,
) -> Result<(), ApplyError> {
    let mut changes = Vec::with_capacity(WINDOW);
    for message in ahead {
        match Message::parse(message) {
            // Its key may be yet to be computed.
            _ if framing::pending(message).is_some() => {}
            Ok(Message::Change(Change::Row(id, change))) => changes.push((id, change)),
            Ok(Message::Begin(..) | Message::Commit(_) | Message::Remark(_)) => {}
            // After this, a table may have other columns.
            _ => break,
        }
        if changes.len() == WINDOW {
            break;
        }
    }
    xact.prefetch(&changes)
}
