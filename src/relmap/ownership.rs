//! The rule of ownership: we remove no row of our own accord unless it can be nobody else's.
//!
//! A row that the provider lacks may have come from another subscription, or be kept here on
//! purpose by a publication that leaves deletes out. This binds a resync, a restart, a repair and a heal.
//! A replicated DELETE or TRUNCATE is the provider's own word, and is not bound by it.

use crate::catalog;
use crate::catalog::options::{Options, OriginFilter};
use crate::catalog::tables::{Table, TableState};
use crate::error::Result;
use crate::provider::publications::PublishedTable;

/// What becomes of the rows that are here and not on the provider.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExtraRows {
    Remove,
    /// With the reason, worded to follow "because".
    Keep(String),
}

/// The first other source of the table's rows, be it for a partition of it or a table above it.
/// One with another `source` has rows of its own, which we never touch.
const OTHER_FEEDER: &str = "
    WITH family (oid) AS (
        SELECT $2 UNION SELECT relid FROM pg_partition_tree($2)
        UNION SELECT relid FROM pg_partition_ancestors($2)
    )
    SELECT format('subscription \"%s\" also writes to it', s.name)
    FROM inflow.subscription_table AS t JOIN inflow.subscription_config AS s ON s.id = subscription_id
    WHERE relation IN (TABLE family) AND t.id <> $1 AND NOT EXISTS (
        SELECT FROM jsonb_each_text($3::jsonb) AS source WHERE source.value <> s.mapping -> 'source' ->> source.key)
    UNION ALL
    SELECT format('the built-in subscription \"%s\" also writes to it', subname)
    FROM pg_subscription_rel JOIN pg_subscription AS s ON s.oid = srsubid
    WHERE srrelid IN (TABLE family)
    LIMIT 1";

impl ExtraRows {
    /// `delete_extra` is the user's word, which overrides the rule.
    pub fn of(
        options: &Options,
        table: &Table,
        remote: &PublishedTable,
        delete_extra: Option<bool>,
    ) -> Result<Self> {
        match delete_extra {
            Some(true) => Ok(ExtraRows::Remove),
            Some(false) => Ok(ExtraRows::Keep("delete_extra is false".to_owned())),
            None => Self::by_rule(options, table, remote.publishes_deletes),
        }
    }

    /// For work that nobody asked for, which also spares a table that expects local writes.
    pub fn unasked(options: &Options, table: &Table, publishes_deletes: bool) -> Result<Self> {
        let expects_local_writes =
            options.origin == OriginFilter::None || options.policy_of(table).expects_local_writes();
        let is_told_to_keep =
            table.is_heal && table.state != TableState::Ready && table.delete_extra == Some(false);
        let reason = if is_told_to_keep || table.remote_layout.has_own_rows {
            "its rows may be older than the subscription"
        } else if expects_local_writes {
            "the subscription's options expect local writes"
        } else {
            return Self::by_rule(options, table, publishes_deletes);
        };
        Ok(ExtraRows::Keep(reason.to_owned()))
    }

    /// Worded to follow "because".
    pub fn other_feeder(options: &Options, table: &Table) -> Result<Option<String>> {
        let source = catalog::to_json(&options.mapping.source);
        catalog::first(OTHER_FEEDER, &[&table.id, &table.local(), &source])
    }

    fn by_rule(options: &Options, table: &Table, publishes_deletes: bool) -> Result<Self> {
        let reason = if publishes_deletes {
            Self::other_feeder(options, table)?
        } else {
            Some("its publications leave deletes out".to_owned())
        };
        Ok(reason.map_or(ExtraRows::Remove, ExtraRows::Keep))
    }
}
