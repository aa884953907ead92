//! Changes that are kept until their local transaction ends, to be applied table by table. Plain
//! Rust.
//!
//! Keeping thousands of tables open costs more than their changes do. Between plain tables order
//! does not matter, since no code runs that could see it, and readers see only the commit.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::protocol::pgoutput::{RelationId, SourceXact};

const MOST_BYTES: usize = 4 << 20;

struct Kept {
    table: RelationId,
    source: SourceXact,
    message: Range<usize>,
}

#[derive(Default)]
pub struct TableBatches {
    bytes: Vec<u8>,
    changes: Vec<Kept>,
    tables: FxHashSet<RelationId>,
}

impl TableBatches {
    pub fn has(&self, table: RelationId) -> bool {
        self.tables.contains(&table)
    }

    pub fn table_count(&self) -> usize {
        self.tables.len()
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= MOST_BYTES
    }

    pub fn add(&mut self, table: RelationId, source: SourceXact, message: &[u8]) {
        self.tables.insert(table);
        self.changes.push(Kept {
            table,
            source,
            message: self.bytes.len()..self.bytes.len() + message.len(),
        });
        self.bytes.extend_from_slice(message);
    }

    /// Each table once, with its changes in the order in which they came.
    pub fn by_table(
        &mut self,
    ) -> impl Iterator<Item = (RelationId, impl Iterator<Item = (SourceXact, &[u8])>)> {
        self.changes.sort_by_key(|change| change.table);
        let bytes = &self.bytes;
        self.changes
            .chunk_by(|left, right| left.table == right.table)
            .map(move |changes| {
                (
                    changes[0].table,
                    changes
                        .iter()
                        .map(move |change| (change.source, &bytes[change.message.clone()])),
                )
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_table_keeps_the_order_of_its_changes() {
        let mut batches = TableBatches::default();
        for (table, message) in [(7, "c"), (3, "z"), (7, "a"), (3, "y"), (7, "b")] {
            batches.add(table, SourceXact::default(), message.as_bytes());
        }
        let joined = batches
            .by_table()
            .map(|(table, changes)| (table, changes.flat_map(|c| c.1.to_vec()).collect()));
        assert_eq!(
            joined.collect::<Vec<(_, Vec<u8>)>>(),
            [(3, b"zy".to_vec()), (7, b"cab".to_vec())]
        );
    }
}
