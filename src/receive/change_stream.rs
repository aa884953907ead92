//! The provider's walsender as a source of changes.

use std::time::{Duration, Instant};

use super::ChangeSource;
use super::messages::Reading;
use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::connection::{self, Connection, Notices, Received};
use crate::pg::backend::{process, server};
use crate::protocol::frame::{Frame, Status};
use crate::protocol::pgoutput::Message;
use crate::provider::slot::StreamRequest;
use crate::provider::{Provider, Refusal};

/// The changes that a provider publishes, from one of its slots: whole transactions, in the order of
/// their commits. [`StreamOptions`](crate::StreamOptions) opens it, and dropping it disconnects.
///
/// With an origin that keeps its position, each transaction is applied exactly once:
///
/// ```no_run
/// # use pg_inflow::{pgoutput::Change, *};
/// # use std::time::Duration;
/// # fn write(_: Change) -> Result<()> { Ok(()) }
/// # fn follow(session: &OriginSession) -> Result<()> {
/// let options = StreamOptions::new("my_slot", &["shop"]);
/// let mut stream = options.connect("host=db1 dbname=shop", session.progress())?;
/// loop {
///     if let Some(Message::Begin(_xid, source)) = stream.receive(Duration::from_secs(1))? {
///         transaction(|| loop {
///             match stream.receive(Duration::MAX)? {
///                 Some(Message::Change(change)) => write(change)?,
///                 Some(Message::Commit(end)) => {
///                     return session.set_transaction_origin(end.next, source.commit_time()?);
///                 }
///                 _ => {}
///             }
///         })?;
///     } else if stream.position() > session.progress() {
///         transaction(|| session.set_transaction_origin(stream.position(), pgrx::datum::now()))?;
///     }
///     stream.confirm(session.progress())?;
/// }
/// # }
/// ```
///
/// Names and text arrive in this database's encoding, as a [`ReplicatedRow`](crate::ReplicatedRow)
/// takes them; [`to_utf8`](crate::pgoutput::to_utf8) makes a Rust string of them. The provider writes
/// values with ISO dates, in UTC, with every digit of a float, and `money` in the C locale.
///
/// It stays on its thread:
///
/// ```compile_fail,E0277
/// # fn example(stream: pg_inflow::ChangeStream) {
/// std::thread::spawn(move || drop(stream));
/// # }
/// ```
pub struct ChangeStream {
    connection: Connection,
    /// How long the provider may be silent.
    patience: Option<Duration>,
    status_interval: Duration,
    /// Something has arrived since the last wait. Reading the clock for each frame would cost more.
    has_heard: bool,
    heard_at: Instant,
    pinged_at: Option<Instant>,
    notices: Notices,
    /// The provider may warn that it lacks each of these for a change before that position.
    excused_publications: Vec<(String, Lsn)>,
    /// Nothing that commits from here on is passed on.
    end: Option<Lsn>,
    has_ended: bool,
    pub(super) reading: Reading,
}

impl std::fmt::Debug for ChangeStream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ChangeStream")
            .field(&self.position())
            .finish()
    }
}

impl ChangeStream {
    pub(crate) fn start(mut provider: Provider, request: &StreamRequest) -> Result<Self> {
        // The provider's own pings queue behind data, so we must speak unasked, and well within its
        // timeout.
        let seconds = server::number_setting(c"wal_receiver_status_interval").clamp(1, 10);
        let mut status_interval = Duration::from_secs(seconds);
        if let Some(timeout) = provider.wal_sender_timeout()? {
            status_interval = status_interval.min(timeout / 4);
        }
        Ok(ChangeStream {
            patience: provider.patience(),
            notices: provider.connection().listen_closely(),
            connection: provider.start_replication(request)?,
            status_interval,
            has_heard: false,
            heard_at: Instant::now(),
            pinged_at: None,
            excused_publications: Vec::new(),
            end: None,
            has_ended: false,
            reading: Reading::starting_at(request.start),
        })
    }

    pub(crate) fn overlooking(self, excused_publications: Vec<(String, Lsn)>) -> Self {
        ChangeStream {
            excused_publications,
            ..self
        }
    }

    /// The last frame is then a keepalive at `end`. It must not be asked to stream transactions.
    pub(crate) fn ending_at(self, end: Option<Lsn>) -> Self {
        ChangeStream { end, ..self }
    }

    #[cold]
    fn next_frame_before(&mut self, end: Lsn) -> Result<Option<Frame<'_>>> {
        if self.has_ended {
            return Ok(None);
        }
        let received = self.connection.try_receive();
        let frame = check_notices(self.notices.take(), &self.excused_publications)
            .and(received)
            .and_then(|received| to_frame(received, &mut self.has_heard));
        let Some(frame) = frame.transpose() else {
            return Ok(None);
        };
        let frame = before(end, frame)?;
        self.has_ended = frame.is_none();
        Ok(frame.or(Some(Frame::Keepalive {
            position: end,
            wants_reply: true,
        })))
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

#[inline]
fn to_frame<'a>(received: Received<'a>, has_heard: &mut bool) -> Result<Option<Frame<'a>>> {
    match received {
        Received::Message(frame) => {
            *has_heard = true;
            Ok(Some(Frame::parse(frame)?))
        }
        Received::NothingYet => Ok(None),
        Received::End => Err(failure!(
            ERRCODE_CONNECTION_FAILURE,
            "It may be shutting down. A subscription connects again by itself.",
            "the provider ended the stream"
        )),
    }
}

/// A warning comes ahead of the frames that would take us past the changes that it is about.
#[cold]
fn check_notices(notices: Vec<String>, excused_publications: &[(String, Lsn)]) -> Result<()> {
    for notice in notices {
        let at = Refusal::position_in(&notice);
        let excuses = |(name, until): &(String, Lsn)| {
            notice.contains(&format!("\"{name}\"")) && at.is_some_and(|at| at < *until)
        };
        if Refusal::in_message(&notice) == Some(Refusal::MissingPublication)
            && !excused_publications.iter().any(excuses)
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

/// `None` if what came shows that all that committed before `end` has been sent.
fn before(end: Lsn, frame: Result<Frame>) -> Result<Option<Frame>> {
    let frame = match frame.map_err(Error::into_report) {
        Ok(frame) => frame,
        // The provider decodes on, and may come to where a publication that we no longer need is gone or unusable.
        Err(cause) if Refusal::position_in(&cause.message) >= Some(end) => {
            return Ok(None);
        }
        Err(cause) => return Err(cause.into()),
    };
    let is_past = match frame {
        Frame::Keepalive { position: sent, .. } => sent >= end,
        Frame::Data { message, .. } => match Message::parse(message)? {
            Message::Begin(_, source) | Message::BeginPrepare(source) => source.lsn >= end,
            Message::CommitPrepared(_, its) | Message::RollbackPrepared(_, its) => its.next > end,
            _ => false,
        },
    };
    Ok(Some(frame).filter(|_| !is_past))
}

impl ChangeSource for ChangeStream {
    #[inline]
    fn next_frame(&mut self) -> Result<Option<Frame<'_>>> {
        if let Some(end) = self.end {
            return self.next_frame_before(end);
        }
        let received = self.connection.receive();
        if !self.notices.borrow().is_empty() {
            check_notices(self.notices.take(), &self.excused_publications)?;
        }
        to_frame(received, &mut self.has_heard)
    }

    fn wait(&mut self, mut limit: Duration, status: Status) -> Result<()> {
        if let Some(patience) = self.patience.filter(|_| !self.has_ended) {
            self.check_silence(patience, status)?;
            limit = limit.min(patience / 4);
        }
        process::wait(limit, self.connection.socket());
        Ok(())
    }

    fn send_status(&mut self, status: Status) {
        // The provider may have given up a stream that we have ended. The next one tells it.
        if !self.has_ended {
            self.connection.send(&status.encode(server::now(), false));
        }
    }

    fn status_interval(&self) -> Duration {
        self.status_interval
    }
}
