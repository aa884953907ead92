//! The provider's walsender as a source of changes.

use std::time::{Duration, Instant};

use super::ChangeSource;
use crate::error::{Result, failure};
use crate::pg::backend::connection::{self, Connection, Received};
use crate::pg::backend::{process, server};
use crate::protocol::frame::{Frame, Status};
use crate::provider::Provider;
use crate::provider::slot::StreamRequest;

pub struct WalSenderSource {
    connection: Connection,
    /// How long the provider may be silent.
    patience: Option<Duration>,
    status_interval: Duration,
    /// Something has arrived since the last wait. Reading the clock for each frame would cost more.
    has_heard: bool,
    heard_at: Instant,
    pinged_at: Option<Instant>,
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
            connection: provider.start_replication(request)?,
            status_interval,
            has_heard: false,
            heard_at: Instant::now(),
            pinged_at: None,
        })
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

impl ChangeSource for WalSenderSource {
    #[inline]
    fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        match self.connection.receive() {
            Received::Message(frame) => {
                self.has_heard = true;
                Ok(Some(Frame::parse(frame)?))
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
