//! How many rows a subscription has written to each table. There may be any number of tables, so
//! the counts lie in a segment of their own, which the apply worker replaces when its tables change.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::pg::backend::dsm::SharedRows;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct RowCounts {
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
}

/// The subscription's id, the table's OID, and the three counts.
type Rows = SharedRows<5>;

fn counts_in([.., inserts, updates, deletes]: &[AtomicU64; 5]) -> RowCounts {
    RowCounts {
        inserts: inserts.load(SeqCst),
        updates: updates.load(SeqCst),
        deletes: deletes.load(SeqCst),
    }
}

fn by_table(rows: &Rows, subscription: i64) -> FxHashMap<u32, RowCounts> {
    let own = rows
        .rows()
        .iter()
        .filter(|row| row[0].load(SeqCst) == subscription as u64);
    own.map(|row| (row[1].load(SeqCst) as u32, counts_in(row)))
        .collect()
}

/// Holds the segment's handle, or 0. The segment may be that of the entry's last subscription.
#[derive(Default)]
pub struct TableCounts(AtomicU32);

impl TableCounts {
    fn attach(&self) -> Option<Rows> {
        Rows::attach(Some(self.0.load(SeqCst)).filter(|&handle| handle != 0)?)
    }

    pub fn read(&self, subscription: i64) -> FxHashMap<u32, RowCounts> {
        // The first try may come just as the segment is replaced.
        let rows = self.attach().or_else(|| self.attach());
        rows.map(|rows| by_table(&rows, subscription))
            .unwrap_or_default()
    }

    pub fn reset(&self) {
        for row in self.attach().iter().flat_map(Rows::rows) {
            row[2..].iter().for_each(|count| count.store(0, SeqCst));
        }
    }

    /// For the apply worker, which must have dropped its last one. `None` if the server has no segment to spare.
    pub fn open(
        &self,
        subscription: i64,
        tables: impl Iterator<Item = u32>,
    ) -> Option<TableCounter> {
        let mut tables: Vec<u32> = tables.collect();
        tables.sort_unstable();
        let present = self.attach();
        let known = present
            .as_ref()
            .map(|rows| by_table(rows, subscription))
            .unwrap_or_default();
        if known.len() == tables.len() && tables.iter().all(|it| known.contains_key(it)) {
            return present.map(TableCounter);
        }
        let row = |&table: &u32| {
            let counts = known.get(&table).copied().unwrap_or_default();
            [
                subscription as u64,
                table.into(),
                counts.inserts,
                counts.updates,
                counts.deletes,
            ]
        };
        let rows = Rows::create(&Vec::from_iter(tables.iter().map(row)))?;
        self.0.store(rows.handle(), SeqCst);
        if let Some(replaced) = present {
            replaced.destroy();
        }
        Some(TableCounter(rows))
    }
}

/// Its rows are in the order of their tables' OIDs.
pub struct TableCounter(Rows);

impl TableCounter {
    pub fn add(&self, table: u32, counts: RowCounts) {
        let rows = self.0.rows();
        if let Ok(place) = rows.binary_search_by_key(&table.into(), |row| row[1].load(SeqCst)) {
            let [.., inserts, updates, deletes] = &rows[place];
            inserts.fetch_add(counts.inserts, SeqCst);
            updates.fetch_add(counts.updates, SeqCst);
            deletes.fetch_add(counts.deletes, SeqCst);
        }
    }
}
