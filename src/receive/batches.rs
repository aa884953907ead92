//! Batches: taking a backlog through the provider's SQL functions. They send many messages at once,
//! where its walsender makes a system call for each.
//!
//! The hazard is that those functions confirm whatever they return, before we have committed it. So
//! they are called on a temporary copy of the slot, which starts at our origin and ends with the
//! connection. The real slot is moved only to what [`Feedback`](super::feedback::Feedback) allows.
//! A switch to or from the stream is a new connection from the origin, as after a crash.

use std::time::{Duration, Instant};

use super::ChangeSource;
use super::batch_size::{Backlog, BatchLimits, READ_AHEAD, Yield, distance};
use super::slot_mover::SlotMover;
use crate::cell::Cell;
use crate::crash_point;
use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::connection::{self, Notices};
use crate::pg::backend::copy_out::{Arrival, CopyOut};
use crate::pg::backend::{process, spi};
use crate::protocol::Malformed;
use crate::protocol::copy::RowParser;
use crate::protocol::frame::{Frame, Status};
use crate::provider::Provider;
use crate::provider::batches::{BatchCommands, Outlook};
use crate::provider::slot::StreamRequest;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Messages,
    Outlook,
    /// With the reason.
    Ended(&'static str),
}

pub struct Batches {
    copy_out: CopyOut,
    notices: Notices,
    commands: BatchCommands,
    parser: RowParser,
    limits: BatchLimits,
    phase: Phase,
    outlook: Outlook,
    /// Where the batch under way begins, and what it has brought.
    start: Lsn,
    brought: Yield,
    /// How many have arrived since somebody asked.
    count: u64,
    mover: SlotMover,
    /// The mover's, until the next frame is asked for.
    error: Option<Error>,
    patience: Option<Duration>,
    /// When we began to wait, if nothing has arrived since.
    silent_since: Option<Instant>,
}

impl Batches {
    /// `second` is another connection to the same provider.
    pub fn start(
        provider: Provider,
        second: Provider,
        request: &StreamRequest,
        limits: BatchLimits,
    ) -> Result<Self> {
        let patience = provider.patience();
        let (copy_out, notices, commands, outlook) = provider.start_batches(request)?;
        let mut batches = Batches {
            copy_out,
            notices,
            commands,
            parser: RowParser::new(true, 1),
            limits,
            phase: Phase::Messages,
            outlook,
            start: request.start,
            brought: Yield::default(),
            count: 0,
            mover: SlotMover::new(second.into_copy_out(), request.start),
            error: None,
            patience,
            silent_since: None,
        };
        batches.ask_for_next(None)?;
        Ok(batches)
    }

    /// Why no more will come, if that is so. It is worded to follow "because".
    pub fn end(&self) -> Option<&'static str> {
        match self.phase {
            Phase::Ended(reason) => Some(reason),
            Phase::Messages | Phase::Outlook => None,
        }
    }

    pub fn take_count(&mut self) -> u64 {
        std::mem::take(&mut self.count)
    }

    fn ask_for_next(&mut self, last: Option<Yield>) -> Result<()> {
        let outlook = self.outlook;
        let backlog = Backlog {
            restart: outlook.restart,
            reached: outlook.reached,
            end_of_wal: outlook.end_of_wal,
        };
        self.phase = match self.limits.next_end(backlog, last) {
            _ if outlook.may_list_us => Phase::Ended("the provider's commits may wait for it"),
            Err(reason) => Phase::Ended(reason),
            Ok(end) => {
                self.start = outlook.reached;
                self.copy_out.send(&self.commands.batch(end))?;
                Phase::Messages
            }
        };
        Ok(())
    }

    /// The length of the one value in the row that has arrived, which is its end. `None` for the
    /// copy's header or trailer.
    #[inline]
    fn value_length(&mut self) -> Result<Option<usize>> {
        let mut length = None;
        let is_row = self.parser.parse(self.copy_out.message(), |_, cell| {
            if let Cell::Binary(bytes) = cell {
                length = Some(bytes.len());
            }
        })?;
        if is_row && length.is_none() {
            return Err(Malformed::Invalid("a batch holds a NULL").into());
        }
        Ok(length)
    }

    #[inline]
    fn value(&self, length: usize) -> &[u8] {
        let row = self.copy_out.message();
        &row[row.len() - length..]
    }

    /// A warning may mean that changes are left out. It comes before the batch's first row, and
    /// the stream will meet it again and know what to do.
    #[inline]
    fn refuse_warnings(&self) -> Result<()> {
        match self.notices.borrow().first() {
            None => Ok(()),
            Some(warning) => Err(failure!(
                ERRCODE_CONNECTION_FAILURE,
                "The stream is used instead.",
                "{}",
                warning.trim_end()
            )),
        }
    }
}

impl ChangeSource for Batches {
    #[inline]
    fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        while self.end().is_none() {
            let arrival = self.copy_out.poll()?;
            if arrival == Arrival::NothingYet {
                break;
            }
            self.silent_since = None;
            self.refuse_warnings()?;
            match arrival {
                Arrival::Message => match self.value_length()? {
                    Some(length) if self.phase == Phase::Messages => {
                        self.brought.messages += 1;
                        self.brought.bytes += length as u64;
                        let message = self.value(length);
                        return Ok(Some(Frame::Data {
                            sent_at: 0,
                            message,
                        }));
                    }
                    Some(length) => self.outlook = spi::decode(self.value(length))?,
                    None => {}
                },
                Arrival::EndOfCopy => self.phase = Phase::Outlook,
                Arrival::EndOfCommand | Arrival::NothingYet => {
                    let position = self.outlook.reached;
                    if position <= self.start {
                        return Err(failure!(
                            ERRCODE_CONNECTION_FAILURE,
                            "The stream is used instead.",
                            "a batch has not moved on from {position}"
                        ));
                    }
                    crash_point::reached("after_batch");
                    self.count += 1;
                    let last = Yield {
                        wal: distance(self.start, position),
                        ..std::mem::take(&mut self.brought)
                    };
                    self.ask_for_next(Some(last))?;
                    return Ok(Some(Frame::Keepalive {
                        position,
                        wants_reply: false,
                    }));
                }
            }
        }
        Ok(None)
    }

    fn wait(&mut self, limit: Duration, _status: Status) -> Result<()> {
        let silent_since = self.silent_since.get_or_insert_with(Instant::now);
        if let Some(patience) = self.patience.filter(|it| silent_since.elapsed() > *it) {
            return Err(connection::silent(patience));
        }
        process::wait(limit, self.copy_out.socket());
        Ok(())
    }

    fn send_status(&mut self, status: Status) {
        if self.error.is_none() {
            self.error = self.mover.follow(status.flushed, &self.commands).err();
        }
    }

    fn status_interval(&self) -> Duration {
        Duration::from_millis(250)
    }

    fn bulk_read_ahead(&self) -> Option<usize> {
        Some(READ_AHEAD)
    }
}
