//! The replication connection: messages in, status out.
//!
//! Messages are copied to a tape as they arrive. The tape goes back to the start of the open group,
//! so after an error the group can be applied again without asking the provider, unless it has
//! grown too long to keep.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::crash_point;
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::connection::{self, Received};
use crate::pg::backend::{process, server};
use crate::protocol::frame::{Frame, Status};
use crate::protocol::{Micros, framing};
use crate::provider::Provider;
use crate::receive::feedback::Feedback;
use crate::receive::pace::{FARTHEST_READ_AHEAD, Pace};

const LONGEST_REWIND: usize = 8 << 20;

pub const LEISURE: Duration = Duration::from_millis(100);

pub struct WalSenderSource {
    provider: Provider,
    pub progress: Feedback,
    tape: Vec<u8>,
    /// Where the open group starts, while the tape still has that.
    mark: Option<usize>,
    cursor: usize,
    current: Range<usize>,
    taken: u32,
    read_at: Instant,
    /// The last read took all that the socket had.
    emptied: bool,
    pace: Pace,
    /// The provider's clock when it sent the latest message.
    pub sent_at: Micros,
    /// The provider has sent all that committed before this.
    pub keepalive: Lsn,
    pub reply_wanted: bool,
    told: Status,
    told_at: Instant,
    heard_at: Instant,
    pinged_at: Option<Instant>,
    status_interval: Duration,
}

impl WalSenderSource {
    /// `provider` must be streaming from `start`.
    pub fn new(provider: Provider, start: Lsn, sender_timeout: Option<Duration>) -> Self {
        // The provider's own pings queue behind data, so we must speak unasked, well within its
        // timeout.
        let asked = Duration::from_secs(
            server::number_setting(c"wal_receiver_status_interval").clamp(1, 10),
        );
        WalSenderSource {
            pace: Pace::new(provider.connection.prepare_for_stream()),
            provider,
            progress: Feedback::starting_at(start),
            tape: Vec::new(),
            mark: None,
            cursor: 0,
            current: 0..0,
            taken: 0,
            read_at: Instant::now(),
            emptied: true,
            sent_at: 0,
            keepalive: start,
            reply_wanted: false,
            told: Status::default(),
            told_at: Instant::now(),
            heard_at: Instant::now(),
            pinged_at: None,
            status_interval: sender_timeout.map_or(asked, |limit| asked.min(limit / 4)),
        }
    }

    /// Moves to the next message, if one has arrived.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        self.taken = self.taken.wrapping_add(1);
        let is_due = self.is_drained()
            || (self.taken.is_multiple_of(16) && self.read_at.elapsed() >= self.pace.pause);
        if is_due && !self.receive()? {
            return Ok(false);
        }
        let length = framing::messages(&self.tape[self.cursor..])
            .next()
            .expect("the tape is not at its end")?
            .len();
        self.current = self.cursor + 4..self.cursor + 4 + length;
        self.cursor = self.current.end;
        Ok(true)
    }

    /// Like `advance`, but first lets the socket fill if there is nothing else to do.
    #[inline]
    pub fn advance_unhurried(&mut self, far_behind: bool) -> Result<bool> {
        if self.is_drained() && self.emptied {
            std::thread::sleep(
                self.pace
                    .when_idle(far_behind)
                    .saturating_sub(self.read_at.elapsed()),
            );
        }
        self.advance()
    }

    /// For long work between two messages: reads the socket if that is due, so that the provider
    /// need not wait.
    pub fn read_ahead(&mut self) -> Result<()> {
        if self.read_at.elapsed() >= self.pace.pause {
            self.receive().map(drop)
        } else {
            Ok(())
        }
    }

    #[inline]
    fn is_drained(&self) -> bool {
        self.cursor == self.tape.len()
    }

    #[inline]
    pub fn message(&self) -> &[u8] {
        &self.tape[self.current.clone()]
    }

    /// Has `advance` give the current message again.
    pub fn put_back(&mut self) {
        self.cursor = self.current.start - 4;
    }

    /// The next message is where `rewind` goes.
    pub fn set_mark(&mut self) {
        self.mark = Some(self.cursor);
    }

    pub fn clear_mark(&mut self) {
        self.mark = None;
    }

    pub fn bytes_since_mark(&self) -> usize {
        self.mark.map_or(usize::MAX, |mark| self.cursor - mark)
    }

    /// False if the tape no longer reaches back to the mark.
    pub fn rewind(&mut self) -> bool {
        self.mark
            .take()
            .inspect(|&mark| self.cursor = mark)
            .is_some()
    }

    fn receive(&mut self) -> Result<bool> {
        self.mark = self.mark.filter(|mark| self.cursor - mark < LONGEST_REWIND);
        let spent = self.mark.unwrap_or(self.cursor);
        if spent > self.tape.len() / 2 {
            self.tape.drain(..spent);
            self.tape
                .shrink_to(2 * (LONGEST_REWIND + FARTHEST_READ_AHEAD));
            (self.cursor, self.mark, self.current) =
                (self.cursor - spent, self.mark.map(|_| 0), 0..0);
        }
        let (mut count, began, before) = (0, Instant::now(), self.tape.len());
        while self.tape.len() - self.cursor < self.pace.read_ahead() {
            match self.provider.connection.receive() {
                Received::Message(frame) => match Frame::parse(frame)? {
                    Frame::Data { sent_at, message } => {
                        framing::append(&mut self.tape, message);
                        self.sent_at = sent_at;
                    }
                    Frame::Keepalive {
                        position,
                        wants_reply,
                    } => {
                        self.keepalive = self.keepalive.max(position);
                        self.reply_wanted |= wants_reply;
                    }
                },
                Received::NothingYet => break,
                Received::End => {
                    let hint =
                        "It may be shutting down. The subscription connects again by itself.";
                    return Err(failure!(
                        ERRCODE_CONNECTION_FAILURE,
                        hint,
                        "the provider ended the stream"
                    ));
                }
            }
            count += 1;
        }
        if count > 0 {
            (self.heard_at, self.pinged_at) = (began, None);
            self.pace.note_read(count, self.tape.len() - before);
        }
        (self.read_at, self.emptied) = (
            began,
            self.tape.len() - self.cursor < self.pace.read_ahead(),
        );
        self.keep_alive();
        Ok(self.cursor < self.tape.len())
    }

    /// For long work: tells the provider that we are still here, if that is due.
    pub fn keep_alive(&mut self) {
        if self.told_at.elapsed() >= self.status_interval {
            self.send_status(false);
        }
    }

    /// Sends our status if it has changed, or was asked for.
    pub fn report(&mut self) {
        if self.reply_wanted || self.progress.status(server::flushed_wal()) != self.told {
            self.send_status(false);
        }
    }

    /// Like `report`, for when nobody waits to hear. Waking the provider after every commit would
    /// delay the next one. Returns false if it is too soon to tell.
    pub fn report_at_leisure(&mut self) -> bool {
        let is_due = self.told_at.elapsed() >= LEISURE;
        if is_due {
            self.report();
        }
        is_due
    }

    fn send_status(&mut self, ping: bool) {
        let status = self.progress.status(server::flushed_wal());
        if status.flushed > self.told.flushed && self.told.flushed != Lsn::ZERO {
            crash_point::reached("before_feedback");
        }
        self.provider
            .connection
            .send(&status.encode(server::now(), ping));
        (self.told, self.told_at, self.reply_wanted) = (status, Instant::now(), false);
    }

    /// Sleeps until data comes, for at most `limit`. Call it after `advance` has found nothing.
    pub fn wait(&mut self, limit: Duration) -> Result<()> {
        let mut limit = limit.min(self.status_interval);
        if self.reply_wanted {
            self.send_status(false);
        }
        if let Some(patience) = self.provider.patience {
            match self.pinged_at {
                Some(pinged_at) if pinged_at.elapsed() >= patience / 2 => {
                    return Err(connection::silent(patience));
                }
                None if self.heard_at.elapsed() >= patience / 2 => {
                    self.send_status(true);
                    self.pinged_at = Some(Instant::now());
                }
                _ => {}
            }
            limit = limit.min(patience / 4);
        }
        process::wait(limit, self.provider.connection.socket());
        Ok(())
    }
}
