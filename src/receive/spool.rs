//! One source transaction, kept until it can be applied: in memory while it is small, then in a
//! temporary file.

use rustc_hash::FxHashSet;

use crate::crash_point;
use crate::error::Result;
use crate::pg::backend::process;
use crate::pg::backend::temp_file::TempFile;
use crate::protocol::pgoutput::{Change, Message, Xid};
use crate::protocol::{Malformed, framing};

const KEPT_IN_MEMORY: usize = 256 << 10;

/// A tape whose entries are a subtransaction's id and then a message.
#[derive(Default)]
pub struct Spool {
    file: Option<TempFile>,
    /// The length of each part in the file.
    parts: Vec<usize>,
    tail: Vec<u8>,
    aborted: FxHashSet<Xid>,
}

impl Spool {
    /// `subxid` is 0 for a transaction that is not streamed. Nothing may be added once it has been
    /// read.
    pub fn push(&mut self, subxid: Xid, message: &[u8]) {
        self.tail.extend(
            (message.len() as u32 + 4)
                .to_be_bytes()
                .into_iter()
                .chain(subxid.to_be_bytes()),
        );
        self.tail.extend_from_slice(message);
        if self.tail.len() >= KEPT_IN_MEMORY {
            self.file
                .get_or_insert_with(TempFile::create)
                .write(&self.tail);
            self.parts.push(std::mem::take(&mut self.tail).len());
            crash_point::reached("in_spool");
        }
    }

    pub fn abort_subtransaction(&mut self, subxid: Xid) {
        self.aborted.insert(subxid);
    }

    pub fn bytes(&self) -> u64 {
        (self.parts.iter().sum::<usize>() + self.tail.len()) as u64
    }

    /// Hands over each change that was not rolled back, with its bytes. It can be read any number
    /// of times.
    pub fn read(&mut self, mut each: impl FnMut(&[u8], Change) -> Result<()>) -> Result<()> {
        let mut read_part = |part: &[u8]| {
            framing::messages(part).try_for_each(|entry| {
                process::check_interrupts();
                let (subxid, bytes) = entry?.split_first_chunk().ok_or(Malformed::Truncated)?;
                match Message::parse(bytes)? {
                    // The provider takes a table's layout as sent, whatever became of the
                    // subtransaction.
                    Message::Change(change @ Change::Relation(_)) => each(bytes, change),
                    Message::Change(change)
                        if !self.aborted.contains(&Xid::from_be_bytes(*subxid)) =>
                    {
                        each(bytes, change)
                    }
                    _ => Ok(()),
                }
            })
        };
        if let Some(file) = &mut self.file {
            file.rewind();
            let mut part = Vec::new();
            for &length in &self.parts {
                part.resize(length, 0);
                file.read(&mut part);
                read_part(&part)?;
            }
        }
        read_part(&self.tail)
    }
}
