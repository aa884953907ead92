//! Reading a [`ChangeStream`] one message at a time, as other extensions do. Our own subscriber
//! takes its frames instead, so that it can read ahead.

use std::time::{Duration, Instant};

use pgrx::datum::TimestampWithTimeZone;

use super::{ChangeSource, ChangeStream};
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::origin::note_begin;
use crate::pg::backend::process;
use crate::pg::origin;
use crate::pg::report::catch;
use crate::protocol::frame::{Frame, Status};
use crate::protocol::pgoutput::{Message, Remark, SourceXact};
use crate::protocol::{Malformed, Micros};

/// How far the caller has read, and what it has confirmed.
pub(super) struct Reading {
    message: Vec<u8>,
    in_transaction: bool,
    position: Lsn,
    pub(super) confirmed: Lsn,
    told_at: Instant,
    /// An error may have swallowed a message, so nothing after it may be given.
    has_failed: bool,
}

impl Reading {
    pub(super) fn starting_at(position: Lsn) -> Self {
        Reading {
            message: Vec::new(),
            in_transaction: false,
            position,
            confirmed: Lsn::ZERO,
            told_at: Instant::now(),
            has_failed: false,
        }
    }

    fn status(&self) -> Status {
        Status {
            received: self.position,
            flushed: self.confirmed,
            applied: self.confirmed,
        }
    }
}

impl ChangeStream {
    /// The next message, or `None` if none arrives within `limit`.
    ///
    /// This also answers the provider, which hangs up if it is not called for its
    /// `wal_sender_timeout`. A provider that is silent for `wal_receiver_timeout` is an error. After
    /// any error, a cancel included, the stream is of no more use: connect again.
    ///
    /// A message lasts until the next call:
    ///
    /// ```compile_fail,E0499
    /// # fn example(stream: &mut pg_inflow::ChangeStream, limit: std::time::Duration) {
    /// let both = (stream.receive(limit), stream.receive(limit));
    /// # }
    /// ```
    pub fn receive(&mut self, limit: Duration) -> Result<Option<Message<'_>>> {
        if !self.attempt(|stream| stream.fetch(limit))? {
            return Ok(None);
        }
        let reading = &mut self.reading;
        let message =
            Message::parse(&reading.message).inspect_err(|_| reading.has_failed = true)?;
        match message {
            Message::Begin(_, source) => {
                reading.in_transaction = true;
                note_begin(source.lsn, source.time, reading.position);
            }
            Message::Commit(end) => {
                reading.in_transaction = false;
                reading.position = reading.position.max(end.next);
            }
            Message::Remark(Remark::Logical { lsn, .. }) if !reading.in_transaction => {
                reading.position = reading.position.max(lsn);
            }
            _ => {}
        }
        Ok(Some(message))
    }

    /// Where to start again so as to get no whole transaction twice, and miss none.
    ///
    /// It moves with each [`Message::Commit`], and also through the provider's WAL that holds
    /// nothing for this stream. So store and confirm it when [`receive`](Self::receive) gives `None`
    /// too. Until then the provider keeps that WAL, and waits for us before it shuts down.
    ///
    /// A stream never goes back. If a transaction could not be applied, connect again.
    pub fn position(&self) -> Lsn {
        self.reading.position
    }

    /// Lets the provider forget, for good, all that lies before `position`. Confirm only what is
    /// stored durably, or what [`OriginSession::progress`](crate::OriginSession::progress) gives.
    /// A position that the stream has not reached is an error, and an earlier one changes nothing.
    ///
    /// While the open transaction has set an origin's position, this goes no further than that
    /// origin's last commit, since a rollback would need the changes again.
    pub fn confirm(&mut self, position: Lsn) -> Result<()> {
        if position > self.reading.position {
            return Err(failure!(
                ERRCODE_INVALID_PARAMETER_VALUE,
                "Confirm the end of a transaction that has been received, or the stream's position.",
                "cannot confirm {position}, because the stream is only at {}",
                self.reading.position
            ));
        }
        let position = origin::before_pending()?.map_or(position, |durable| durable.min(position));
        self.attempt(|stream| {
            if position > stream.reading.confirmed {
                stream.reading.confirmed = position;
                stream.tell();
            }
            Ok(())
        })
    }

    /// The server's library raises its errors, but holds nothing then that needs a rollback.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.reading.has_failed {
            return Err(failure!(
                ERRCODE_CONNECTION_DOES_NOT_EXIST,
                "Connect again.",
                "the stream from the provider has failed"
            ));
        }
        let outcome = catch(|| work(self)).unwrap_or_else(|caught| Err(caught.into_error()));
        self.reading.has_failed = outcome.is_err();
        outcome
    }

    /// Puts the next message in `reading`. False if there is none within `limit`.
    fn fetch(&mut self, limit: Duration) -> Result<bool> {
        let began = Instant::now();
        let mut message = std::mem::take(&mut self.reading.message);
        loop {
            process::check_interrupts();
            if self.reading.told_at.elapsed() >= self.status_interval() {
                self.tell();
            }
            match self.next_frame()? {
                Some(Frame::Data { message: bytes, .. }) => {
                    bytes.clone_into(&mut message);
                    self.reading.message = message;
                    return Ok(true);
                }
                Some(Frame::Keepalive {
                    position,
                    wants_reply,
                }) => {
                    if !self.reading.in_transaction {
                        self.reading.position = self.reading.position.max(position);
                    }
                    if wants_reply {
                        self.tell();
                    }
                }
                None => {
                    let left = limit.saturating_sub(began.elapsed());
                    self.wait(left.min(self.status_interval()), self.reading.status())?;
                }
            }
            if began.elapsed() >= limit {
                return Ok(false);
            }
        }
    }

    fn tell(&mut self) {
        self.send_status(self.reading.status());
        self.reading.told_at = Instant::now();
    }
}

impl SourceXact {
    /// What to give [`ReplicationOrigin::apply`](crate::ReplicationOrigin::apply) for it. This lies
    /// inside its commit record: past every position that the stream had before, and a stream that
    /// starts here begins with the next transaction.
    pub fn position(self) -> Lsn {
        u64::from(self.lsn).saturating_add(1).into()
    }

    /// When it committed, as an origin takes it.
    pub fn commit_time(self) -> Result<TimestampWithTimeZone> {
        timestamp(self.time)
    }
}

pub fn timestamp(time: Micros) -> Result<TimestampWithTimeZone> {
    let out_of_range = |_| Malformed::Invalid("a commit time is out of range");
    Ok(time.try_into().map_err(out_of_range)?)
}
