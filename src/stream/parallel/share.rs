//! Applying one share, which the leader and its workers do alike, and what they say to each other.

use serde::{Deserialize, Serialize};

use crate::apply::{Applier, ApplyError, ApplyMode, Counts, Scope, timestamp};
use crate::catalog::tables::Table;
use crate::lsn::Lsn;
use crate::origin::OriginSession;
use crate::pg::backend::{process, server};
use crate::protocol::framing;
use crate::protocol::pgoutput::Message;
use crate::provider::types::RemoteTypes;
use crate::stream::apply_loop::{OUT_OF_PLACE, stamp};

/// A share is three messages to a worker: a [`Briefing`] as JSON, the transactions, and one of these.
pub(super) const COMMIT: &[u8] = b"commit";
pub(super) const ROLL_BACK: &[u8] = b"roll back";

/// What the leader has learnt that the worker has yet to hear of.
#[derive(Serialize, Deserialize)]
pub(super) struct Briefing<Types = RemoteTypes, Paired = Table> {
    pub(super) types: Option<Types>,
    /// Each Relation message with its table.
    pub(super) relations: Vec<(Vec<u8>, Paired)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Committed {
    /// What the origin now holds.
    pub(super) position: Lsn,
    pub(super) local_end: Lsn,
    pub(super) counts: Counts,
}

/// The worker's answer, as JSON. An error is only for the log.
pub(super) type Outcome = Result<Committed, String>;

/// `meanwhile` is called often. `may_commit` is asked once all is written, and may wait.
pub(super) fn apply(
    applier: &mut Applier,
    session: &OriginSession,
    messages: &[u8],
    mut meanwhile: impl FnMut(),
    may_commit: impl FnOnce() -> bool,
) -> Outcome {
    let outcome = applier.run(Scope::Transaction, ApplyMode::Fast, |xact| {
        xact.note_company();
        let mut last = None;
        for message in framing::messages(messages) {
            let message = message?;
            process::check_interrupts();
            meanwhile();
            match Message::parse(message)? {
                Message::Begin(_, source) => {
                    xact.begin(source);
                    session.set_for_later(source.lsn, timestamp(source.time)?)?;
                }
                Message::Change(change) => xact.apply(message, change)?,
                Message::Commit(end) => last = Some(end),
                Message::Remark(_) => {}
                _ => return Err(OUT_OF_PLACE.into()),
            }
        }
        xact.flush(|| {
            meanwhile();
            Ok(())
        })?;
        if !may_commit() {
            return Err(ApplyError::ShortcutFailed(
                "an earlier transaction has failed",
            ));
        }
        let end = last.ok_or(OUT_OF_PLACE)?;
        stamp(session, end)?;
        Ok(end.next)
    });
    match outcome {
        Ok((position, counts)) => Ok(Committed {
            position,
            local_end: server::last_commit(),
            counts,
        }),
        Err(failure) => Err(failure.into_report().report.message),
    }
}
