//! Handing a copied table over to the stream. `apply/backlog.rs` says why it has a backlog.

use super::apply_loop::ApplyLoop;
use crate::apply::{Applier, ApplyError, ApplyMode, LocalXact, Scope, timestamp};
use crate::catalog::errors::{self, ErrorReport};
use crate::catalog::message_store::MessageStore;
use crate::catalog::tables::{Table, TableState};
use crate::crash_point;
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::protocol::pgoutput::{Change, Message};
use crate::receive::ChangeSource;

impl<S: ChangeSource> ApplyLoop<S> {
    /// Applies what arrived for a table while it was copied, and makes it ready, in one commit.
    pub fn hand_over(&mut self, table: &Table) -> Result<(), Box<ErrorReport>> {
        let ready = Table {
            state: TableState::Ready,
            ..table.clone()
        };
        let origin = self.session.origin().id();
        let mut applier = transaction(|| Applier::new(&self.subscription, origin, vec![ready]))?;
        let mut attempt = |mode| {
            applier.run(Scope::Transaction, mode, |xact| {
                self.apply_backlog(table, xact)
            })
        };
        attempt(ApplyMode::Fast)
            .or_else(|_| attempt(ApplyMode::RowByRow))
            .map_err(|failure| failure.into_report())?;
        Ok(())
    }

    fn apply_backlog(&mut self, table: &Table, xact: &mut LocalXact) -> Result<(), ApplyError> {
        if !table.mark_ready()? {
            return Ok(());
        }
        let mut is_skipped = false;
        MessageStore::Backlog.read(table.id, |bytes, message| match message {
            Message::Begin(source) => {
                self.receiver.keep_alive();
                is_skipped = Some(source.lsn) == self.subscription.skip_lsn;
                xact.begin(source);
                Ok(self
                    .session
                    .set_for_later(source.lsn, timestamp(source.time)?)?)
            }
            Message::Change(change) if !is_skipped || matches!(change, Change::Relation(_)) => {
                xact.apply(bytes, change)
            }
            _ => Ok(()),
        })?;
        crash_point::reached("in_hand_over");
        MessageStore::Backlog.delete(table.id)?;
        errors::clear(self.subscription.id, table.id)?;
        // The stream is past these transactions already, and the origin must stay where it is.
        let position = self.receiver.feedback().recorded();
        Ok(self
            .session
            .set_for_later(position, timestamp(server::now())?)?)
    }
}
