//! What a local transaction has applied.

use serde::{Deserialize, Serialize};

use crate::shmem::RowCounts;

#[derive(Default, Serialize, Deserialize)]
pub struct Counts {
    pub transactions: u64,
    pub conflicts: u64,
    /// By the local table's OID. A table is here once for each time that it was opened.
    pub rows: Vec<(u32, RowCounts)>,
}
