//! Handing a copied table over to the stream. `apply/backlog.rs` says why it has a backlog.

use super::apply_loop::ApplyLoop;
use super::spooled::pass_over;
use crate::apply::{Applier, ApplyError, ApplyMode, LocalXact, Scope, timestamp};
use crate::catalog::errors::{self, ErrorReport};
use crate::catalog::held::Reason;
use crate::catalog::message_store::MessageStore;
use crate::catalog::options::OnError;
use crate::catalog::tables::{Table, TableState};
use crate::crash_point;
use crate::error::Result;
use crate::error_class::ErrorClass;
use crate::pg::backend::server;
use crate::pg::transaction::{self, transaction};
use crate::protocol::pgoutput::{Change, Message, SourceXact};
use crate::receive::{ChangeSource, Spool};

type Outcome<T> = Result<T, Box<ErrorReport>>;

impl<S: ChangeSource> ApplyLoop<S> {
    /// Applies what arrived for a table while it was copied, and makes it ready, in one commit.
    /// With `follow_schema`, a backlog that the table has outgrown leads to a heal instead.
    pub fn hand_over(&mut self, table: &Table) -> Outcome<()> {
        // The schema may have been followed for an earlier table of the same round.
        let present = |stream: &Self| stream.tables().iter().find(|it| it.id == table.id).cloned();
        let Some(table) = present(self) else {
            return Ok(());
        };
        match self.make_ready(&table) {
            Err(cause)
                if self.subscription.options.follow_schema
                    && ErrorClass::of(cause.report.sqlstate).is_lasting() =>
            {
                self.refresh_schema()?;
            }
            outcome => return outcome,
        }
        let Some(table) = present(self) else {
            return Ok(());
        };
        let Err(cause) = self.make_ready(&table) else {
            return Ok(());
        };
        let is_lasting = ErrorClass::of(cause.report.sqlstate).is_lasting();
        match cause
            .lsn
            .filter(|_| is_lasting)
            .and_then(|lsn| self.outgrown(lsn, Some(table.local())))
        {
            Some(table) => Ok(self.overtake(&table, &cause.report)?),
            None => Err(cause),
        }
    }

    fn make_ready(&mut self, table: &Table) -> Outcome<()> {
        let ready = Table {
            state: TableState::Ready,
            ..table.clone()
        };
        let origin = self.session.origin().id();
        let mut applier = transaction(|| Applier::new(&self.subscription, origin, vec![ready]))?;
        if self.quarantine.is_empty() {
            let at_once = applier.run(Scope::Transaction, ApplyMode::Fast, |xact| {
                if table.mark_ready()? {
                    self.apply_backlog(table, xact)?;
                    self.remove_backlog(table)?;
                }
                Ok(())
            });
            if at_once.is_ok() {
                return Ok(());
            }
        }
        let one_by_one = || -> Outcome<_> {
            let mut refused = Vec::new();
            if table.mark_ready()? {
                refused = self.sift_backlog(table, &mut applier)?;
                self.remove_backlog(table)?;
            }
            Ok(refused)
        };
        for (source, cause) in transaction::run(|| transaction::with_snapshot(one_by_one), None)? {
            self.warn_of_quarantine(source, &cause);
        }
        Ok(())
    }

    fn apply_backlog(&mut self, table: &Table, xact: &mut LocalXact) -> Result<(), ApplyError> {
        let mut is_skipped = false;
        MessageStore::Backlog.read(table.id, |bytes, message| match message {
            Message::Begin(_, source) => {
                is_skipped = Some(source.lsn) == self.subscription.skip_lsn;
                Ok(self.begin_stored(xact, source)?)
            }
            Message::Change(change) if !is_skipped || matches!(change, Change::Relation(_)) => {
                xact.apply(bytes, change)
            }
            _ => Ok(()),
        })
    }

    fn begin_stored(&mut self, xact: &mut LocalXact, source: SourceXact) -> Result<()> {
        self.receiver.keep_alive();
        xact.begin_part(source);
        self.session
            .set_for_later(source.lsn, timestamp(source.time)?)
    }

    /// Applies each transaction of the backlog under a savepoint, as the stream would have under a
    /// commit. Returns those that were refused and set aside.
    fn sift_backlog(
        &mut self,
        table: &Table,
        applier: &mut Applier,
    ) -> Outcome<Vec<(SourceXact, Box<ErrorReport>)>> {
        let mut refused = Vec::new();
        let mut sift = |source, spool: Spool| -> Outcome<()> {
            if let Some(cause) = self.apply_or_set_aside(table, applier, source, &spool)? {
                refused.push((source, cause));
            }
            Ok(())
        };
        let mut current = SourceXact::default();
        let mut spool = Spool::default();
        MessageStore::Backlog.read(table.id, |bytes, message| match message {
            // A transaction that spans several parts begins again in each.
            Message::Begin(_, next) if next == current => Ok(()),
            Message::Begin(_, next) => sift(
                std::mem::replace(&mut current, next),
                std::mem::take(&mut spool),
            ),
            _ => Ok(spool.push(0, bytes)?),
        })?;
        sift(current, spool)?;
        Ok(refused)
    }

    fn apply_or_set_aside(
        &mut self,
        table: &Table,
        applier: &mut Applier,
        source: SourceXact,
        spool: &Spool,
    ) -> Outcome<Option<Box<ErrorReport>>> {
        let is_unwanted =
            source.lsn < table.copied_at_lsn || Some(source.lsn) == self.subscription.skip_lsn;
        let failure = loop {
            let outcome = applier.run(Scope::Savepoint, ApplyMode::RowByRow, |xact| {
                self.begin_stored(xact, source)?;
                if is_unwanted {
                    return pass_over(xact, spool);
                }
                self.quarantine
                    .apply_or_hold(xact, spool, source, || self.receiver.keep_alive())?;
                Ok(())
            });
            match outcome {
                Ok(_) => return Ok(None),
                Err(failure) if matches!(failure.error, ApplyError::MustWait) => {}
                Err(failure) => break failure,
            }
        };
        let is_refused = failure.error.class() == Some(ErrorClass::Data);
        let cause = failure.into_report();
        if !is_refused || self.subscription.options.on_error != OnError::Quarantine {
            return Err(cause);
        }
        let held = applier.run(Scope::Savepoint, ApplyMode::RowByRow, |xact| {
            Ok(self
                .quarantine
                .hold(xact.relmap(), spool, source, Reason::Failed(&cause))?)
        });
        held.map_err(|failure| failure.into_report())?;
        Ok(Some(cause))
    }

    fn remove_backlog(&mut self, table: &Table) -> Result<()> {
        crash_point::reached("in_hand_over");
        MessageStore::Backlog.delete(table.id)?;
        errors::clear(self.subscription.id, table.id)?;
        // The stream is past these transactions already, and the origin must stay where it is.
        let position = self.receiver.feedback().recorded();
        self.session
            .set_for_later(position, timestamp(server::now())?)
    }
}
