//! Choosing between binary and text, for `format => 'auto'`.
//!
//! The provider sends a whole stream in one format. Binary has two hazards: a column whose type may
//! read it differently, and a change that is stored and then applied to a column that has been
//! altered meanwhile. Either shows before anything is committed, so we begin in binary, and connect
//! again for text when one does. Nothing is ever stored in binary by our own choice.

use std::rc::Rc;

use pgrx::pg_sys::Oid;

use super::apply_loop::{ApplyLoop, Halt};
use crate::catalog::options::Options;
use crate::catalog::subscription::Purpose;
use crate::catalog::tables::TableState;
use crate::lsn::Lsn;
use crate::provider::types::RemoteTypes;
use crate::quarantine::Quarantine;
use crate::receive::ChangeSource;
use crate::shmem::TextCause;

/// What one connection passes on to the next.
#[derive(Default)]
pub(super) struct FormatState {
    types: Rc<RemoteTypes>,
    /// It holds for the rest of the worker's life.
    lasting_cause: Option<TextCause>,
    /// The transaction at this position had to be stored.
    stored_at: Option<Lsn>,
    /// The present connection is in text only for the sake of what is stored.
    awaits_binary: bool,
}

impl FormatState {
    /// For a new connection: why it must be in text, or else what binary may rely on.
    pub(super) fn choose(
        &mut self,
        options: &Options,
        quarantine: &Quarantine,
    ) -> Result<Rc<RemoteTypes>, TextCause> {
        let two_phase = options.two_phase.then_some(TextCause::TwoPhase);
        let lasting = self.lasting_cause.or(two_phase).or(options
            .mapping
            .has_expressions()
            .then_some(TextCause::Mapping));
        let stores = self.stored_at.is_some() || !quarantine.is_empty();
        self.awaits_binary = stores && lasting.is_none();
        match lasting.or(stores.then_some(TextCause::Stored)) {
            Some(cause) => Err(cause),
            None => Ok(self.types.clone()),
        }
    }

    pub(super) fn note_lasting_cause(&mut self, cause: TextCause) {
        self.lasting_cause = Some(cause);
    }
}

impl<S: ChangeSource> ApplyLoop<S> {
    /// For a table with a column that is not known to fit binary. With `Ok`, it is worth another try.
    pub(super) fn learn_types(&mut self, table: Option<Oid>) -> Result<(), Halt> {
        let provider = self.subscription.connect(Purpose::Schema);
        let format = &mut self.retry.format;
        match provider.and_then(|mut provider| RemoteTypes::read(&mut provider)) {
            Ok(types) if types != *format.types => {
                format.types = Rc::new(types);
                self.applier.note_binary_by_choice(format.types.clone());
                return Ok(());
            }
            Ok(_) => {}
            Err(error) => self
                .subscription
                .log(format_args!("could not read the provider's types: {error}")),
        }
        format.lasting_cause = Some(table.map_or(TextCause::Unsendable, TextCause::Table));
        Err(Halt::Reconnect("a table needs the text format"))
    }

    /// Call this before the transaction at `lsn`, or a part of it, is stored.
    pub(super) fn require_text(&mut self, lsn: Lsn) -> Result<(), Halt> {
        if !self.applier.is_binary_by_choice() {
            return Ok(());
        }
        self.retry.format.stored_at = Some(lsn);
        Err(Halt::Reconnect("changes must be stored, as text"))
    }

    /// Changes are compared with the held ones by their text. A backlog from an earlier connection
    /// can add to those.
    #[inline]
    pub(super) fn require_text_beside_quarantine(&self) -> Result<(), Halt> {
        if self.applier.is_binary_by_choice() && !self.quarantine.is_empty() {
            return Err(Halt::Reconnect("the quarantine needs the text format"));
        }
        Ok(())
    }

    /// Call this when nothing has arrived, so that little is sent twice.
    pub(super) fn return_to_binary(&mut self) -> Result<(), Halt> {
        let applied = self.applied();
        let format = &self.retry.format;
        if format.awaits_binary
            && format.stored_at.is_none_or(|lsn| lsn < applied)
            && self.quarantine.is_empty()
            && self.streamed.is_empty()
            && self.tables().iter().all(|it| it.state == TableState::Ready)
        {
            self.retry.format.stored_at = None;
            return Err(Halt::Reconnect("nothing is stored any more"));
        }
        Ok(())
    }
}
