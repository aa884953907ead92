//! Reading the ranges of one table from several connections in turn.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::pg::backend::connection::{self, Received};
use crate::pg::backend::process;
use crate::provider::Provider;

/// A turn ends at the first of these, so that no connection waits long with a full socket.
const ROWS_PER_TURN: usize = 1000;
const BYTES_PER_TURN: usize = 1 << 20;

pub(super) struct RangeReaders {
    /// Each is in the middle of a `COPY`.
    readers: Vec<Provider>,
    finished: Vec<Provider>,
    turn: usize,
    messages: u64,
}

impl RangeReaders {
    pub(super) fn new(readers: Vec<Provider>) -> Self {
        RangeReaders {
            readers,
            finished: Vec::new(),
            turn: 0,
            messages: 0,
        }
    }

    /// How many it has handed over. Each row is one.
    pub(super) fn messages(&self) -> u64 {
        self.messages
    }

    pub(super) fn into_finished(self) -> Vec<Provider> {
        self.finished
    }

    /// Hands over at least one message, or returns false at the end of every range.
    pub(super) fn read_some(&mut self, each: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        let since = Instant::now();
        let mut empty_turns = 0;
        while !self.readers.is_empty() {
            process::check_interrupts();
            self.turn = (self.turn + 1) % self.readers.len();
            if self.take_turn(each)? {
                return Ok(true);
            }
            empty_turns += 1;
            if empty_turns >= self.readers.len() {
                self.wait(since)?;
            }
        }
        Ok(false)
    }

    /// Returns whether the connection had anything.
    fn take_turn(&mut self, each: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        let mut count = 0;
        let mut bytes = 0;
        while count < ROWS_PER_TURN && bytes < BYTES_PER_TURN {
            match self.readers[self.turn].connection().receive() {
                Received::Message(message) => {
                    each(message)?;
                    count += 1;
                    bytes += message.len();
                }
                Received::NothingYet => break,
                Received::End => {
                    self.finished.push(self.readers.swap_remove(self.turn));
                    break;
                }
            }
        }
        self.messages += count as u64;
        Ok(count > 0)
    }

    fn wait(&mut self, silent_since: Instant) -> Result<()> {
        // A wait watches only one socket, so with several it must be short.
        let limit = Duration::from_millis(if self.readers.len() == 1 { 1000 } else { 1 });
        let Some(reader) = self.readers.get_mut(self.turn) else {
            return Ok(());
        };
        if let Some(patience) = reader.patience()
            && silent_since.elapsed() > patience
        {
            return Err(connection::silent(patience));
        }
        process::wait(limit, reader.connection().socket());
        Ok(())
    }
}
