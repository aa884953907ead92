//! The row that makes a subscription a migration.

use serde::Deserialize;

use super::choice::{Choice, choices};
use super::{first, run};
use crate::error::Result;
use crate::lsn::Lsn;

choices! {
    Phase { Schema, Copying, Indexing, Streaming, CutOver, CutBack }
}

impl Phase {
    /// Whether the subscription has done its work, and must never run again.
    pub fn is_after_cut_over(self) -> bool {
        matches!(self, Phase::CutOver | Phase::CutBack)
    }
}

#[derive(Clone, Deserialize)]
pub struct Migration {
    pub phase: Phase,
    pub set_replica_identity: bool,
    /// A cut-over or a cut-back has begun, and has been neither completed nor undone.
    pub is_switching: bool,
    pub has_way_back: bool,
    /// Where our WAL ended at the cut-over. The way back begins here.
    pub cut_over_at: Option<Lsn>,
}

impl Migration {
    pub fn load(subscription: i64) -> Result<Option<Self>> {
        first(
            "SELECT phase, set_replica_identity, is_switching, has_way_back, cut_over_at
             FROM inflow.migration WHERE subscription_id = $1",
            &[&subscription],
        )
    }

    /// A cut-over that has committed meanwhile stands.
    pub fn set_phase(subscription: i64, phase: Phase) -> Result<()> {
        let sql = "UPDATE inflow.migration SET phase = $2 WHERE subscription_id = $1 AND cut_over_at IS NULL";
        run(sql, &[&subscription, &phase.word()]).map(drop)
    }

    pub fn insert(subscription: i64, set_replica_identity: bool) -> Result<()> {
        let sql =
            "INSERT INTO inflow.migration (subscription_id, set_replica_identity) VALUES ($1, $2)";
        run(sql, &[&subscription, &set_replica_identity]).map(drop)
    }
}
