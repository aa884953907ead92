//! Which of the user's code a change sets off.

use pgrx::pg_sys::Oid;

use crate::inbox::log as inbox;
use crate::pg::modify::Traits;
use crate::protocol::pgoutput::RowChange;

/// From the least that can be seen to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum UserCode {
    None,
    /// Only the inbox's trigger fires, which reads no table.
    OnlyInbox,
    /// It may read anything, so all must be written before it runs.
    Any,
}

/// For each kind of write to one table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TableCode {
    pub insert: UserCode,
    pub update: UserCode,
    pub delete: UserCode,
}

impl TableCode {
    pub fn of(traits: &Traits, log_change: Oid) -> Self {
        let code = |triggers: &[Oid]| match triggers {
            _ if traits.calls_user_code => UserCode::Any,
            [] => UserCode::None,
            [only] if *only == log_change && inbox::can_batch() => UserCode::OnlyInbox,
            _ => UserCode::Any,
        };
        TableCode {
            insert: code(&traits.insert_triggers),
            update: code(&traits.update_triggers),
            delete: code(&traits.delete_triggers),
        }
    }

    pub fn most(self) -> UserCode {
        self.insert.max(self.update).max(self.delete)
    }

    /// The same for each kind of change from the provider, which may become other writes. Settling a
    /// conflict can take any, and so can an update that moves its row to another partition.
    pub fn of_changes(self, inserts_may_vary: bool, updates_may_vary: bool) -> Self {
        let widened = |own, may_vary| if may_vary { self.most() } else { own };
        TableCode {
            insert: widened(self.insert, inserts_may_vary),
            update: widened(self.update, updates_may_vary),
            delete: self.delete,
        }
    }

    #[inline]
    pub fn of_change(self, change: &RowChange) -> UserCode {
        match change {
            RowChange::Insert { .. } => self.insert,
            RowChange::Update { .. } => self.update,
            RowChange::Delete { .. } => self.delete,
        }
    }
}
