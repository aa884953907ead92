//! Every difference between the versions of PostgreSQL that a provider can run.

use super::Provider;
use crate::error::{Result, failure};

/// Something that not every provider has.
#[derive(Clone, Copy)]
pub enum Capability {
    /// All that pg_inflow takes for granted.
    Basics,
    TwoPhase,
    /// Publications have column lists and row filters.
    Filters,
    NullsNotDistinct,
    OriginFilter,
    Failover,
    /// `pg_upgrade` takes logical slots along from this version.
    SlotsOutliveUpgrade,
    /// A stream leaves out the changes of a publication that is missing, and only warns.
    SkipsMissingPublications,
    GeneratedColumns,
    /// A slot can stop decoding prepared transactions.
    TwoPhaseOff,
}

impl Capability {
    pub fn is_in(self, major: u32) -> bool {
        major >= self.since().0
    }

    /// The first major version that has it, and what a message calls it.
    fn since(self) -> (u32, &'static str) {
        match self {
            Capability::Basics => (14, "pg_inflow"),
            Capability::TwoPhase => (15, "two_phase"),
            Capability::Filters => (15, "a row filter"),
            Capability::NullsNotDistinct => (15, "NULLS NOT DISTINCT"),
            Capability::OriginFilter => (16, "origin => 'none'"),
            Capability::Failover => (17, "failover"),
            Capability::SlotsOutliveUpgrade => (17, "upgrading a slot"),
            Capability::SkipsMissingPublications => (18, "skipping a publication"),
            Capability::GeneratedColumns => (18, "publishing generated columns"),
            Capability::TwoPhaseOff => (18, "turning two_phase off"),
        }
    }
}

impl Provider {
    pub fn has(&self, capability: Capability) -> bool {
        capability.is_in(self.identity.major)
    }

    pub fn require(&self, capability: Capability) -> Result<()> {
        if self.has(capability) {
            return Ok(());
        }
        let (least, name) = capability.since();
        Err(failure!(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "Upgrade the provider, or do without it.",
            "{name} needs PostgreSQL {least} on the provider, which runs {}",
            self.identity.major
        ))
    }
}
