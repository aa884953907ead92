//! The options of a subscription that say how it applies changes.

use serde::{Deserialize, Serialize};

use super::choice::{Choice, choices};
use super::tables::Table;
pub use crate::rules::OnConflict;
use crate::rules::Rules;

impl Choice for OnConflict {
    const ALL: &[Self] = &[
        Self::Error,
        Self::ApplyRemote,
        Self::KeepLocal,
        Self::NewestWins,
    ];
}

choices! {
    Format { Auto, Text, Binary }
    OriginFilter { Any, None }
    SynchronousCommit { Off, Local, RemoteWrite, On, RemoteApply }
    OnError { Retry, Disable, Quarantine }
    /// What could tell that source transactions are grouped, and is allowed to.
    GroupThrough { Triggers, CommitTimes }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub create_tables: bool,
    pub format: Format,
    pub streaming: bool,
    pub two_phase: bool,
    pub origin: OriginFilter,
    pub failover: bool,
    pub run_as_owner: bool,
    pub synchronous_commit: SynchronousCommit,
    pub group_transactions: bool,
    pub on_conflict: OnConflict,
    pub on_error: OnError,
    pub follow_schema: bool,
    pub create_indexes: bool,
    pub group_through: Vec<GroupThrough>,
    pub apply_workers: i32,
    pub mapping: Rules,
    /// Its qualified name, as SQL.
    pub conflict_handler: Option<String>,
}

/// As `create_subscription` has them.
impl Default for Options {
    fn default() -> Self {
        Options {
            create_tables: false,
            format: Format::Auto,
            streaming: false,
            two_phase: false,
            origin: OriginFilter::Any,
            failover: false,
            run_as_owner: false,
            synchronous_commit: SynchronousCommit::Off,
            group_transactions: true,
            on_conflict: OnConflict::Error,
            on_error: OnError::Retry,
            follow_schema: false,
            create_indexes: false,
            group_through: Vec::new(),
            apply_workers: 1,
            mapping: Rules::default(),
            conflict_handler: None,
        }
    }
}

impl Options {
    /// The subscription's own, and those that its mapping gives to tables.
    pub fn policies(&self) -> impl Iterator<Item = OnConflict> {
        let of_tables = self.mapping.tables.values().filter_map(|it| it.on_conflict);
        of_tables.chain([self.on_conflict])
    }

    pub fn policy_of(&self, table: &Table) -> OnConflict {
        let rule = table
            .remote_layout
            .rule()
            .and_then(|it| self.mapping.tables.get(it));
        rule.and_then(|it| it.on_conflict)
            .unwrap_or(self.on_conflict)
    }

    /// Whether a conflict may end in anything but an error.
    pub fn has_policy(&self) -> bool {
        self.conflict_handler.is_some() || self.policies().any(|it| it != OnConflict::Error)
    }

    /// Whether a table with this policy is one of two that follow each other.
    pub fn is_two_way(&self, policy: OnConflict) -> bool {
        policy == OnConflict::NewestWins && self.origin == OriginFilter::None
    }

    #[inline]
    pub fn groups_through(&self, what: GroupThrough) -> bool {
        self.group_through.contains(&what)
    }
}
