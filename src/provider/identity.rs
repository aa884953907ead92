//! What tells one provider from another. Positions and OIDs mean something only where they came
//! from.

use serde::{Deserialize, Serialize};

use super::Provider;
use crate::error::Result;
use crate::lsn::Lsn;
use crate::protocol::Malformed;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub system: u64,
    pub database: u32,
    pub timeline: u32,
    pub major: u32,
    /// A standby can move to another timeline while it streams to us.
    pub is_standby: bool,
}

impl Identity {
    pub fn is_same_database(&self, other: &Identity) -> bool {
        (self.system, self.database) == (other.system, other.database)
    }
}

impl Provider {
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// `None` where our role may not ask.
    pub fn last_checkpoint(&mut self) -> Result<Option<Lsn>> {
        if !self
            .value::<bool>("SELECT has_function_privilege('pg_control_checkpoint()', 'EXECUTE')")?
        {
            return Ok(None);
        }
        self.value("SELECT checkpoint_lsn FROM pg_control_checkpoint()")
            .map(Some)
    }

    /// Where the provider's history leaves an earlier timeline. `None` if it never was on it.
    pub fn end_of_timeline(&mut self, timeline: u32) -> Result<Option<Lsn>> {
        let present = self.identity.timeline;
        if present <= timeline {
            return Ok(None);
        }
        let [_, history] = self.command_row(&format!("TIMELINE_HISTORY {present}"))?;
        for line in history.lines() {
            let mut fields = line.split_whitespace();
            if fields.next().and_then(|id| id.parse().ok()) == Some(timeline) {
                return Ok(Some(fields.next().ok_or(Malformed::Truncated)?.parse()?));
            }
        }
        Ok(None)
    }
}
