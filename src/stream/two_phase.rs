//! Two-phase: preparing here what the provider prepares, and ending it when the provider does.
//!
//! The hazard is a transaction whose fate depends on where it commits, which is not known yet at
//! its prepare: a copy's snapshot may come to hold its rows, and it may have to wait behind a held
//! one. So while a table is copied or something is in quarantine, it is stored and not prepared,
//! and applied at its commit like any other.

use std::rc::Rc;

use pgrx::PgLogLevel;

use super::apply_loop::{ApplyLoop, Halt, stamp};
use super::spooled::{Ending, pass_over};
use crate::apply::{Applier, ApplyMode, Counts, Scope, timestamp};
use crate::catalog::held::{self, Reason};
use crate::catalog::message_store::MessageStore;
use crate::catalog::tables::{self, Table, TableState};
use crate::error::{Error, Result, failure};
use crate::pg::report;
use crate::pg::transaction::transaction;
use crate::protocol::pgoutput::{Change, End, Xid};
use crate::receive::{ChangeSource, Spool};
use crate::{crash_point, inbox};

/// What we have of a transaction that the provider has prepared.
enum Prepared {
    InServer,
    /// By its id among the held transactions.
    Stored(i64),
}

impl<S: ChangeSource> ApplyLoop<S> {
    /// Call this whenever a transaction has been prepared here, or has ended.
    pub(super) fn note_prepared(&mut self) -> Result<()> {
        let prepared = transaction(|| self.subscription.prepared())?;
        self.lock_waits.set_has_prepared(!prepared.is_empty())
    }

    /// Whether a transaction that ends here can be prepared, and need not be stored.
    pub(super) fn can_prepare(&self, end: End) -> bool {
        let is_past = |table: &Rc<Table>| {
            table.state == TableState::Ready && table.copied_at_lsn <= end.source.lsn
        };
        self.tables().iter().all(is_past) && self.quarantine.is_empty()
    }

    /// The provider's catalog shows such a change only after the commit, so it cannot be followed
    /// before.
    fn alters_a_table(&self, spool: &Spool) -> Result<bool> {
        let mut is_altered = false;
        if self.subscription.options.follow_schema {
            spool.read(|message, change| {
                if let Change::Relation(relation) = change {
                    is_altered |= self.applier.relmap().is_altered(message, relation);
                }
                Ok::<_, Error>(())
            })?;
        }
        Ok(is_altered)
    }

    fn find_prepared(&self, xid: Xid) -> Result<Option<Prepared>> {
        let subscription = &self.subscription;
        transaction(|| {
            if subscription.prepared()?.contains(&subscription.gid(xid)) {
                return Ok(Some(Prepared::InServer));
            }
            Ok(held::find_prepared(subscription.id, xid)?.map(Prepared::Stored))
        })
    }

    pub(super) fn handle_prepare(&mut self, spool: &Spool, xid: Xid, end: End) -> Result<(), Halt> {
        // One that was prepared before `two_phase` was on is sent with its commit, and so comes
        // again after a crash between the two.
        if self.find_prepared(xid)?.is_some() {
            let outcome = self
                .applier
                .run(Scope::Transaction, ApplyMode::RowByRow, |xact| {
                    pass_over(xact, spool)
                });
            outcome.map_err(|failure| Halt::Failed(failure.into_report()))?;
            return Ok(());
        }
        if self.alters_a_table(spool)? {
            return self.store(spool, end, Ending::Prepare(xid), Reason::Prepared(xid));
        }
        self.apply_spooled(spool, end, Ending::Prepare(xid))?;
        self.note_prepared()?;
        crash_point::reached("after_prepare");
        Ok(())
    }

    pub(super) fn handle_commit_prepared(&mut self, xid: Xid, end: End) -> Result<(), Halt> {
        let gid = self.subscription.gid(xid);
        match self.find_prepared(xid)? {
            Some(Prepared::InServer) => {
                let time = timestamp(end.source.time)?;
                self.session.finish_prepared(&gid, true, end.next, time)?;
                self.note_prepared()?;
                self.retry_unsettled()?;
                inbox::wake::after_commit_prepared()?;
            }
            Some(Prepared::Stored(id)) => return self.apply_stored(id, end),
            None => {
                let warning = failure!(
                    ERRCODE_UNDEFINED_OBJECT,
                    "Its changes are missing here. Call inflow.resync_table for the tables that it \
                     touched.",
                    "prepared transaction \"{gid}\" was finished by hand"
                );
                report::ereport(PgLogLevel::WARNING, warning);
                transaction(|| stamp(&self.session, end))?;
            }
        }
        Ok(self.after_commit(end.next, Counts::default())?)
    }

    pub(super) fn handle_rollback_prepared(&mut self, xid: Xid, end: End) -> Result<()> {
        match self.find_prepared(xid)? {
            Some(Prepared::InServer) => {
                let gid = self.subscription.gid(xid);
                let time = timestamp(end.source.time)?;
                self.session.finish_prepared(&gid, false, end.next, time)?;
                self.note_prepared()?;
                self.retry_unsettled()?;
            }
            Some(Prepared::Stored(id)) => transaction(|| {
                held::delete(id)?;
                stamp(&self.session, end)
            })?,
            None => transaction(|| stamp(&self.session, end))?,
        }
        self.after_commit(end.next, Counts::default())
    }

    /// A stored transaction describes its tables as they were at its prepare. That must not
    /// displace what the stream has said since, so it gets an applier of its own.
    fn apply_stored(&mut self, id: i64, end: End) -> Result<(), Halt> {
        let mut spool = Spool::default();
        let own = transaction(|| {
            MessageStore::Held.read(id, |message, _| spool.push(0, message))?;
            let tables = tables::load(self.subscription.id)?;
            Applier::new(&self.subscription, self.session.origin().id(), tables)
        })?;
        let of_stream = std::mem::replace(&mut self.applier, own);
        self.share_schema_knowledge();
        let outcome = self.apply_spooled(&spool, end, Ending::CommitStored(id));
        self.applier = of_stream;
        outcome?;
        self.share_schema_knowledge();
        Ok(self.reload_tables()?)
    }
}
