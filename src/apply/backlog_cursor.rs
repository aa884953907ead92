//! Applying the backlog of a table that waits for a heal, up to one position after another.

use super::{ApplyError, LocalXact, timestamp};
use crate::catalog::conflicts;
use crate::catalog::message_store::MessageStore;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::lsn::Lsn;
use crate::protocol::pgoutput::{Change, Message, SourceXact};

#[derive(Clone, Copy)]
pub struct BacklogCursor {
    table_id: i64,
    /// The first part that may have more.
    part: i64,
    /// The table has had the changes before this.
    reached: Lsn,
}

impl BacklogCursor {
    pub fn new(table: &Table) -> Self {
        BacklogCursor {
            table_id: table.id,
            part: 0,
            reached: table.copied_at_lsn,
        }
    }

    pub fn reached(self) -> Lsn {
        self.reached
    }

    /// Applies the transactions that committed before `end`. The result holds once `xact` commits.
    pub fn apply_until(
        mut self,
        end: Lsn,
        subscription: &Subscription,
        xact: &mut LocalXact,
    ) -> Result<Self, ApplyError> {
        conflicts::mark_transaction_as_own(subscription.id)?;
        let origin = subscription.home_origin()?;
        let mut source = SourceXact::default();
        loop {
            let has_part =
                MessageStore::Backlog.read_part(self.table_id, self.part, |bytes, message| {
                    let is_wanted = (self.reached..end).contains(&source.lsn)
                        && Some(source.lsn) != subscription.skip_lsn;
                    match message {
                        Message::Begin(_, next) => {
                            source = next;
                            xact.begin_part(source);
                            Ok(())
                        }
                        Message::Change(change)
                            if is_wanted || matches!(change, Change::Relation(_)) =>
                        {
                            let apply = || Ok(xact.apply(bytes, change));
                            origin.attribute(source.lsn, timestamp(source.time)?, apply)?
                        }
                        _ => Ok(()),
                    }
                })?;
            if !has_part || source.lsn >= end {
                self.reached = self.reached.max(end);
                return Ok(self);
            }
            self.part += 1;
        }
    }
}
