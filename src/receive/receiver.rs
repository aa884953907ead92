//! Moving messages from a source into the buffer, and our status back to the source.

use std::time::{Duration, Instant};

use super::ChangeSource;
use super::buffer::ChangeBuffer;
use super::feedback::Feedback;
use super::pace::Pace;
use crate::crash_point;
use crate::error::Result;
use crate::lsn::Lsn;
use crate::pg::backend::{process, server};
use crate::protocol::Micros;
use crate::protocol::frame::{Frame, Status};
use crate::protocol::pgoutput::{self, Message};

/// The provider decodes a transaction in silence and then sends it in a burst, so we read far ahead
/// of what is being applied. This much kept it busy in the benchmark.
const READ_AHEAD: usize = 4 << 20;
/// While applying, the clock is read once in this many messages, which is well within a pause.
const MESSAGES_PER_CLOCK_READ: u32 = 16;

/// We are behind if a transaction is sent this long after its commit, by the provider's clock
/// alone. A provider that keeps up sends within a few milliseconds.
const BEHIND: Micros = 20_000;
const FAR_BEHIND: Micros = 1_000_000;
/// Gathering ends at the first of these. They are guesses, at half of a group's time and size.
const GATHER_TIME: Duration = Duration::from_millis(50);
const GATHER_BYTES: usize = 2 << 20;
/// It also ends when this many reads in a row find nothing, since the provider has then paused.
const EMPTY_READS: u32 = 4;

/// How often the provider hears from us when nobody waits for that. Waking it after every commit
/// would delay the next one.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// Restates each message as it arrives, or leaves it out.
pub trait Filter {
    fn pass<'a>(&'a mut self, message: &'a [u8]) -> Result<Option<&'a [u8]>>;

    /// Takes in a change of the catalog. False if messages that have passed would now come out otherwise.
    fn reload(&mut self) -> Result<bool>;
}

pub struct Receiver<S> {
    source: S,
    pub filter: Option<Box<dyn Filter>>,
    /// The filter failed on a message. That is in no buffer, and only a new connection brings it again.
    pub has_lost_message: bool,
    buffer: ChangeBuffer,
    feedback: Feedback,
    pace: Pace,
    read_ahead: usize,
    messages_taken: u32,
    read_at: Instant,
    /// The position of the latest transaction to arrive, if it was sent long after its commit.
    late_transaction: Option<Lsn>,
    /// How long after.
    delay: Micros,
    /// The provider has sent all that committed before this.
    keepalive: Lsn,
    reply_wanted: bool,
    told: Status,
    told_at: Instant,
}

impl<S: ChangeSource> Receiver<S> {
    /// `source` must give the transactions that commit from `start` on.
    pub fn new(source: S, start: Lsn) -> Self {
        let bulk = source.bulk_read_ahead();
        Receiver {
            source,
            filter: None,
            has_lost_message: false,
            buffer: ChangeBuffer::default(),
            feedback: Feedback::starting_at(start),
            pace: bulk.map_or_else(Pace::default, |_| Pace::for_bulk()),
            read_ahead: bulk.unwrap_or(READ_AHEAD),
            delay: 0,
            messages_taken: 0,
            read_at: Instant::now(),
            late_transaction: None,
            keepalive: start,
            reply_wanted: false,
            told: Status::default(),
            told_at: Instant::now(),
        }
    }

    #[inline]
    pub fn buffer(&mut self) -> &mut ChangeBuffer {
        &mut self.buffer
    }

    /// The message that `advance` last moved to.
    pub fn message(&self) -> &[u8] {
        self.buffer.message()
    }

    pub fn source(&mut self) -> &mut S {
        &mut self.source
    }

    pub fn is_far_behind(&self) -> bool {
        self.is_behind() && self.delay > FAR_BEHIND
    }

    pub fn feedback(&mut self) -> &mut Feedback {
        &mut self.feedback
    }

    /// Moves to the next message, if one has arrived.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        self.messages_taken = self.messages_taken.wrapping_add(1);
        if self.buffer.unread() == 0 {
            self.read()?;
        } else if self.messages_taken.is_multiple_of(MESSAGES_PER_CLOCK_READ) {
            self.read_if_due()?;
        }
        Ok(self.buffer.advance())
    }

    /// The next message of a transaction that has begun, however long it takes to arrive.
    #[inline]
    pub fn next_message(&mut self) -> Result<&[u8]> {
        process::check_interrupts();
        while !self.advance()? {
            self.wait(Duration::MAX)?;
        }
        Ok(self.buffer.message())
    }

    /// While we are behind, lets a batch of transactions arrive before any of them is applied.
    /// It sleeps between reads, so call it with no transaction open.
    pub fn gather(&mut self) -> Result<()> {
        if self.buffer.next_is_whole() {
            return Ok(());
        }
        let began = Instant::now();
        let mut empty_reads = 0;
        while self.is_behind()
            && empty_reads < EMPTY_READS
            && self.buffer.unread() < GATHER_BYTES
            && began.elapsed() < GATHER_TIME
        {
            std::thread::sleep(self.pace.pause().saturating_sub(self.read_at.elapsed()));
            empty_reads = if self.read()? > 0 { 0 } else { empty_reads + 1 };
        }
        Ok(())
    }

    /// A keepalive past the latest transaction says that the provider has nothing more.
    fn is_behind(&self) -> bool {
        self.late_transaction
            .is_some_and(|lsn| self.keepalive <= lsn)
    }

    /// For long work between two messages: empties the socket, so that the provider need not wait.
    pub fn read_if_due(&mut self) -> Result<()> {
        if self.read_at.elapsed() >= self.pace.pause() {
            self.read()?;
        }
        Ok(())
    }

    /// Takes what has arrived, and returns how many frames that was.
    fn read(&mut self) -> Result<u32> {
        if self.has_lost_message {
            return Err(crate::error::failure!(
                ERRCODE_CONNECTION_FAILURE,
                "It is tried again by itself.",
                "a message of the stream could not be mapped"
            ));
        }
        self.buffer.compact();
        self.read_at = Instant::now();
        let mut frames = 0;
        while self.buffer.unread() < self.read_ahead {
            match self.source.next_frame()? {
                Some(Frame::Data { sent_at, message }) => {
                    if pgoutput::begins_transaction(message)
                        && let Message::Begin(_, xact) = Message::parse(message)?
                    {
                        self.delay = sent_at.saturating_sub(xact.time);
                        self.late_transaction = (self.delay > BEHIND).then_some(xact.lsn);
                    }
                    match &mut self.filter {
                        None => self.buffer.push(message),
                        Some(filter) => {
                            self.has_lost_message = true;
                            if let Some(restated) = filter.pass(message)? {
                                self.buffer.push(restated);
                            }
                            self.has_lost_message = false;
                        }
                    }
                }
                Some(Frame::Keepalive {
                    position,
                    wants_reply,
                }) => {
                    self.keepalive = self.keepalive.max(position);
                    self.reply_wanted |= wants_reply;
                }
                None => break,
            }
            frames += 1;
        }
        if frames > 0 {
            self.pace.note_read(frames);
        }
        self.keep_alive();
        Ok(frames)
    }

    /// Sleeps until something may have arrived, for at most `limit`.
    pub fn wait(&mut self, limit: Duration) -> Result<()> {
        if self.reply_wanted {
            self.send_status();
        }
        let limit = limit.min(self.source.status_interval());
        self.source.wait(limit, self.told)
    }

    /// Call this when all that has arrived is committed: we are then as far as the provider's last
    /// keepalive.
    pub fn note_idle(&mut self) {
        self.feedback.caught_up(self.keepalive);
    }

    pub fn is_reply_wanted(&self) -> bool {
        self.reply_wanted
    }

    /// For long work: tells the provider that we are still here, if that is due.
    pub fn keep_alive(&mut self) {
        if self.told_at.elapsed() >= self.source.status_interval() {
            self.send_status();
        }
    }

    /// Sends our status if it has changed, or was asked for.
    pub fn report(&mut self) {
        if self.reply_wanted || self.feedback.status(server::flushed_wal()) != self.told {
            self.send_status();
        }
    }

    /// Like `report`, but at most once in [`REPORT_INTERVAL`]. False if it is too soon.
    pub fn report_if_due(&mut self) -> bool {
        let is_due = self.told_at.elapsed() >= REPORT_INTERVAL;
        if is_due {
            self.report();
        }
        is_due
    }

    fn send_status(&mut self) {
        let status = self.feedback.status(server::flushed_wal());
        if status.flushed > self.told.flushed && self.feedback.flushed_by() != Lsn::ZERO {
            // The commit's own wait for our standbys may have been cancelled.
            server::wait_for_standbys(self.feedback.flushed_by());
            crash_point::reached("before_feedback");
        }
        self.source.send_status(status);
        self.told = status;
        self.told_at = Instant::now();
        self.reply_wanted = false;
    }
}
