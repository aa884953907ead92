//! One source transaction, kept until it can be applied: in memory while it is small, then in
//! temporary files.

use std::collections::BTreeSet;

use crate::crash_point;
use crate::error::{Error, Result};
use crate::pg::backend::process;
use crate::pg::backend::temp_files::TempFiles;
use crate::protocol::pgoutput::{Change, Message};
use crate::protocol::{Malformed, framing};

/// The provider may stream many transactions at once, and each takes up to this much memory.
const KEPT_IN_MEMORY: usize = 256 << 10;

/// A subtransaction, by how much its id is greater than its transaction's. That keeps their order
/// where ids wrap around. The transaction itself is 0.
pub type Subxact = u32;

/// Each framed entry is a [`Subxact`] and then a message.
#[derive(Default)]
pub struct Spool {
    files: TempFiles,
    tail: Vec<u8>,
    /// The subtransactions that have changes here, and have not rolled back.
    live: BTreeSet<Subxact>,
}

impl Spool {
    pub fn push(&mut self, subxact: Subxact, message: &[u8]) -> Result<()> {
        self.live.insert(subxact);
        let length = size_of::<Subxact>() + message.len();
        self.tail.extend((length as u32).to_be_bytes());
        self.tail.extend(subxact.to_be_bytes());
        self.tail.extend_from_slice(message);
        if self.tail.len() >= KEPT_IN_MEMORY {
            self.files.add(&std::mem::take(&mut self.tail))?;
            crash_point::reached("in_spool");
        }
        Ok(())
    }

    /// The provider may send no abort for the subtransactions inside this one. Those are exactly
    /// the ones so far that have a greater id, since an id is given only after its parent's.
    pub fn abort_subtransaction(&mut self, subxact: Subxact) {
        self.live.split_off(&subxact);
    }

    /// Hands over each change that was not rolled back, with its bytes.
    pub fn read<E: From<Error> + From<Malformed>>(
        &self,
        mut each: impl FnMut(&[u8], Change) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut part = Vec::new();
        for number in 0..self.files.count() {
            self.files.read(number, &mut part)?;
            self.read_part(&part, &mut each)?;
        }
        self.read_part(&self.tail, &mut each)
    }

    fn read_part<E: From<Malformed>>(
        &self,
        part: &[u8],
        each: &mut impl FnMut(&[u8], Change) -> Result<(), E>,
    ) -> Result<(), E> {
        for entry in framing::messages(part) {
            process::check_interrupts();
            let (subxact, bytes) = entry?.split_first_chunk().ok_or(Malformed::Truncated)?;
            let is_live = self.live.contains(&Subxact::from_be_bytes(*subxact));
            // The provider takes a Relation message as sent, whatever became of its subtransaction.
            if let Message::Change(change) = Message::parse(bytes)?
                && (is_live || matches!(change, Change::Relation(_)))
            {
                each(bytes, change)?;
            }
        }
        Ok(())
    }
}
