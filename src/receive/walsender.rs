//! The provider's walsender as a source of changes.

use std::time::{Duration, Instant};

use super::ChangeSource;
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::connection::{self, Connection, Notices, Received};
use crate::pg::backend::{process, server};
use crate::protocol::frame::{Frame, Status};
use crate::protocol::pgoutput::Message;
use crate::provider::slot::StreamRequest;
use crate::provider::{Provider, Refusal};

pub struct WalSenderSource {
    connection: Connection,
    /// How long the provider may be silent.
    patience: Option<Duration>,
    status_interval: Duration,
    /// Something has arrived since the last wait. Reading the clock for each frame would cost more.
    has_heard: bool,
    heard_at: Instant,
    pinged_at: Option<Instant>,
    notices: Notices,
    /// The provider may warn that these did not exist yet.
    young_publications: Vec<String>,
    /// Nothing that commits from here on is passed on.
    end: Option<Lsn>,
    has_ended: bool,
}

impl WalSenderSource {
    pub fn start(mut provider: Provider, request: &StreamRequest) -> Result<Self> {
        // The provider's own pings queue behind data, so we must speak unasked, and well within its
        // timeout.
        let seconds = server::number_setting(c"wal_receiver_status_interval").clamp(1, 10);
        let mut status_interval = Duration::from_secs(seconds);
        if let Some(timeout) = provider.wal_sender_timeout()? {
            status_interval = status_interval.min(timeout / 4);
        }
        Ok(WalSenderSource {
            patience: provider.patience(),
            notices: provider.connection().listen_closely(),
            connection: provider.start_replication(request)?,
            status_interval,
            has_heard: false,
            heard_at: Instant::now(),
            pinged_at: None,
            young_publications: Vec::new(),
            end: None,
            has_ended: false,
        })
    }

    pub fn overlooking(self, young_publications: Vec<String>) -> Self {
        WalSenderSource {
            young_publications,
            ..self
        }
    }

    /// The last frame is then a keepalive at `end`. It must not be asked to stream transactions.
    pub fn ending_at(self, end: Option<Lsn>) -> Self {
        WalSenderSource { end, ..self }
    }

    /// Asks for a reply after half of `patience` in silence, and fails after the other half.
    fn check_silence(&mut self, patience: Duration, status: Status) -> Result<()> {
        if std::mem::take(&mut self.has_heard) {
            self.heard_at = Instant::now();
            self.pinged_at = None;
        }
        match self.pinged_at {
            Some(at) if at.elapsed() >= patience / 2 => return Err(connection::silent(patience)),
            None if self.heard_at.elapsed() >= patience / 2 => {
                self.connection.send(&status.encode(server::now(), true));
                self.pinged_at = Some(Instant::now());
            }
            _ => {}
        }
        Ok(())
    }
}

/// A warning comes ahead of the frames that would take us past the changes that it is about.
#[cold]
fn check_notices(notices: Vec<String>, young_publications: &[String]) -> Result<()> {
    for notice in notices {
        let is_named = |name: &String| notice.contains(&format!("\"{name}\""));
        if Refusal::in_message(&notice) == Some(Refusal::MissingPublication)
            && !young_publications.iter().any(is_named)
        {
            return Err(failure!(
                ERRCODE_PROTOCOL_VIOLATION,
                "The provider's log may say more.",
                "the provider leaves changes out: {}",
                notice.trim_end()
            ));
        }
    }
    Ok(())
}

/// Whether the frame shows that all that committed before `position` has been sent.
fn reaches(frame: &Frame, position: Lsn) -> Result<bool> {
    Ok(match *frame {
        Frame::Keepalive { position: sent, .. } => sent >= position,
        Frame::Data { message, .. } => match Message::parse(message)? {
            Message::Begin(source) | Message::BeginPrepare(source) => source.lsn >= position,
            Message::CommitPrepared(_, end) | Message::RollbackPrepared(_, end) => {
                end.next > position
            }
            _ => false,
        },
    })
}

impl ChangeSource for WalSenderSource {
    #[inline]
    fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        if self.has_ended {
            return Ok(None);
        }
        let received = self.connection.receive();
        if !self.notices.borrow().is_empty() {
            check_notices(self.notices.take(), &self.young_publications)?;
        }
        match received {
            Received::Message(frame) => {
                self.has_heard = true;
                let frame = Frame::parse(frame)?;
                if let Some(position) = self.end
                    && reaches(&frame, position)?
                {
                    self.has_ended = true;
                    return Ok(Some(Frame::Keepalive {
                        position,
                        wants_reply: true,
                    }));
                }
                Ok(Some(frame))
            }
            Received::NothingYet => Ok(None),
            Received::End => Err(failure!(
                ERRCODE_CONNECTION_FAILURE,
                "It may be shutting down. The subscription connects again by itself.",
                "the provider ended the stream"
            )),
        }
    }

    fn wait(&mut self, mut limit: Duration, status: Status) -> Result<()> {
        if let Some(patience) = self.patience {
            self.check_silence(patience, status)?;
            limit = limit.min(patience / 4);
        }
        process::wait(limit, self.connection.socket());
        Ok(())
    }

    fn send_status(&mut self, status: Status) {
        self.connection.send(&status.encode(server::now(), false));
    }

    fn status_interval(&self) -> Duration {
        self.status_interval
    }
}
