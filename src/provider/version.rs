//! Every difference between the versions of PostgreSQL that a provider can run.

use super::Provider;
use crate::error::{Result, failure};

/// Something that not every provider has.
#[derive(Clone, Copy)]
pub enum Capability {
    /// All that pg_inflow takes for granted.
    Basics,
    Truncate,
    /// An index can hold columns beside its key.
    IncludedColumns,
    /// A column with a constant default is added with no rewrite.
    MissingValues,
    Batches,
    /// Floats are printed in the fewest digits that read back alike.
    ShortestFloats,
    /// Tables can have generated columns.
    StoredColumns,
    /// A publication can hold a partitioned table.
    PartitionedTables,
    Binary,
    Streaming,
    LogicalMessages,
    Multiranges,
    RecordHashes,
    TidRangeScans,
    DetachConcurrently,
    TwoPhase,
    /// Publications have column lists and row filters.
    Filters,
    NullsNotDistinct,
    OriginFilter,
    RunAsOwner,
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
            Capability::Basics => (10, "pg_inflow"),
            Capability::Truncate => (11, "publishing TRUNCATE"),
            Capability::IncludedColumns => (11, "INCLUDE"),
            Capability::MissingValues => (11, "adding a column with no rewrite"),
            Capability::Batches => (12, "copying a slot"),
            Capability::ShortestFloats => (12, "printing floats briefly"),
            Capability::StoredColumns => (12, "a generated column"),
            Capability::PartitionedTables => (13, "publishing a partitioned table"),
            Capability::Binary => (14, "format => 'binary'"),
            Capability::Streaming => (14, "streaming"),
            Capability::LogicalMessages => (14, "logical_messages"),
            Capability::Multiranges => (14, "a multirange"),
            Capability::RecordHashes => (14, "hashing a row"),
            Capability::TidRangeScans => (14, "scanning a range of pages"),
            Capability::DetachConcurrently => (14, "detaching a partition concurrently"),
            Capability::TwoPhase => (15, "two_phase"),
            Capability::Filters => (15, "a row filter"),
            Capability::NullsNotDistinct => (15, "NULLS NOT DISTINCT"),
            Capability::OriginFilter => (16, "origin => 'none'"),
            Capability::RunAsOwner => (16, "run_as_owner"),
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

    /// Chooses between two pieces of SQL.
    pub fn with_or<'a>(&self, capability: Capability, with: &'a str, without: &'a str) -> &'a str {
        if self.has(capability) { with } else { without }
    }

    /// SQL for an array of the OIDs of a published table and its partitions, which it locks.
    pub(super) fn partition_tree(&self, table: &str) -> String {
        match self.has(Capability::PartitionedTables) {
            true => {
                format!("(ARRAY(SELECT relid::oid FROM pg_partition_tree({table})) || {table})")
            }
            false => format!("ARRAY[{table}]"),
        }
    }

    /// SQL for how many of the columns of the index `i` are its key.
    pub(super) fn key_width(&self) -> &'static str {
        self.with_or(Capability::IncludedColumns, "i.indnkeyatts", "i.indnatts")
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
