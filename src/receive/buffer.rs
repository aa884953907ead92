//! Messages that have arrived, kept until the local transaction that applies them has ended.
//!
//! ```text
//!   spent │ applied in the open group │ whole transactions │ the start of one more
//!        mark                       cursor              whole_end
//! ```
//!
//! After an error the cursor goes back to the mark, so the group can be applied again without
//! asking the provider.

use std::ops::Range;

use crate::protocol::framing::{self, LENGTH_BYTES};
use crate::protocol::pgoutput;

/// A group that grows past this loses its mark, which bounds memory for a transaction of any size.
const LONGEST_REWIND: usize = 8 << 20;

#[derive(Default)]
pub struct ChangeBuffer {
    bytes: Vec<u8>,
    mark: Option<usize>,
    /// Where the next message starts.
    cursor: usize,
    /// The message that `advance` last moved to.
    current: Range<usize>,
    /// Where the last transaction or stream block ends that has arrived whole.
    whole_end: usize,
}

impl ChangeBuffer {
    #[inline]
    pub fn push(&mut self, message: &[u8]) {
        framing::append(&mut self.bytes, message);
        if pgoutput::ends_transaction_or_block(message) {
            self.whole_end = self.bytes.len();
        }
    }

    /// The bytes that have arrived and are not yet read.
    #[inline]
    pub fn unread(&self) -> usize {
        self.bytes.len() - self.cursor
    }

    /// Whether what comes next can be read to its end without waiting.
    #[inline]
    pub fn next_is_whole(&self) -> bool {
        self.whole_end > self.cursor
    }

    /// The message that `advance` would move to.
    #[inline]
    pub fn peek(&self) -> Option<&[u8]> {
        framing::messages(&self.bytes[self.cursor..]).next()?.ok()
    }

    /// The messages that are yet to be read.
    pub fn ahead(&self) -> impl Iterator<Item = &[u8]> {
        framing::messages(&self.bytes[self.cursor..]).map_while(Result::ok)
    }

    /// What has arrived whole and is yet to be read, framed.
    pub fn whole(&self) -> &[u8] {
        &self.bytes[self.cursor..self.whole_end.max(self.cursor)]
    }

    /// Passes over the first `bytes` of that.
    pub fn skip(&mut self, bytes: usize) {
        assert!(bytes <= self.whole().len());
        self.cursor += bytes;
    }

    /// Moves to the next message. False if there is none.
    #[inline]
    pub fn advance(&mut self) -> bool {
        let Some(length) = self.peek().map(<[u8]>::len) else {
            return false;
        };
        let start = self.cursor + LENGTH_BYTES;
        self.current = start..start + length;
        self.cursor = self.current.end;
        true
    }

    #[inline]
    pub fn message(&self) -> &[u8] {
        &self.bytes[self.current.clone()]
    }

    /// Makes the current message the one to which `rewind` goes back.
    pub fn set_mark(&mut self) {
        self.mark = Some(self.current.start - LENGTH_BYTES);
    }

    pub fn clear_mark(&mut self) {
        self.mark = None;
    }

    /// `None` if the mark is lost.
    pub fn bytes_since_mark(&self) -> Option<usize> {
        self.mark.map(|mark| self.cursor - mark)
    }

    /// Has `advance` give the marked message again. False if the mark is lost.
    pub fn rewind(&mut self) -> bool {
        let Some(mark) = self.mark.take() else {
            return false;
        };
        self.cursor = mark;
        true
    }

    /// Drops what will not be read again, which may include the current message. It waits until
    /// that is half of the buffer, or a large part of it, so that each byte is moved only a few times.
    pub fn compact(&mut self) {
        self.mark = self.mark.filter(|mark| self.cursor - mark < LONGEST_REWIND);
        let spent = self.mark.unwrap_or(self.cursor);
        if spent > (self.bytes.len() / 2).min(2 * LONGEST_REWIND) {
            self.bytes.drain(..spent);
            if self.bytes.len() < LONGEST_REWIND {
                self.bytes.shrink_to(3 * LONGEST_REWIND);
            }
            self.mark = self.mark.map(|_| 0);
            self.cursor -= spent;
            self.whole_end = self.whole_end.saturating_sub(spent);
            self.current = 0..0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(messages: &[&str]) -> ChangeBuffer {
        let mut buffer = ChangeBuffer::default();
        for message in messages {
            buffer.push(message.as_bytes());
        }
        buffer
    }

    fn next(buffer: &mut ChangeBuffer) -> Option<String> {
        let moved = buffer.advance();
        moved.then(|| String::from_utf8_lossy(buffer.message()).into_owned())
    }

    #[test]
    fn a_rewind_gives_the_marked_message_again_also_after_compacting() {
        let mut buffer = holding(&["B first", "I a rather long row", "C", "B second", "C"]);
        for _ in 0..4 {
            buffer.advance();
        }
        buffer.set_mark();
        buffer.advance();
        buffer.compact();
        assert_eq!(buffer.bytes.len(), buffer.bytes_since_mark().unwrap());
        assert!(buffer.rewind() && buffer.next_is_whole());
        assert_eq!(next(&mut buffer).as_deref(), Some("B second"));
        assert_eq!(next(&mut buffer).as_deref(), Some("C"));
        assert_eq!(next(&mut buffer), None);
    }

    #[test]
    fn a_transaction_is_whole_only_once_its_commit_has_arrived() {
        let mut buffer = holding(&["B", "C", "B", "I"]);
        assert!(buffer.next_is_whole());
        assert!(buffer.advance() && buffer.advance() && !buffer.next_is_whole());
        buffer.push(b"C");
        assert!(buffer.next_is_whole());
    }

    #[test]
    fn a_group_that_is_too_long_to_keep_cannot_be_rewound() {
        let mut buffer = holding(&["B", &"I".repeat(LONGEST_REWIND)]);
        buffer.advance();
        buffer.set_mark();
        buffer.advance();
        buffer.compact();
        assert!(!buffer.rewind() && buffer.bytes.is_empty());
    }
}
