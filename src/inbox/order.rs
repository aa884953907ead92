//! Which events must wait for which. Plain Rust.
//!
//! An event's hash names its row: the high bits stand for the table, and the low ones for the key.
//! A TRUNCATE has no low bits, and touches every row of its table. A collision only makes an event
//! wait needlessly. The values that a user orders by count as the key of one further table.

use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};

const KEY_BITS: i64 = (1 << 44) - 1;

pub fn table_hash(table: u64) -> i64 {
    table as i64 & !KEY_BITS
}

pub fn row_hash(table: u64, key: u64) -> i64 {
    table_hash(table) | (key as i64 & KEY_BITS).max(1)
}

pub fn order_hash(values: u64) -> i64 {
    row_hash(u64::MAX, values)
}

pub fn is_truncate(hash: i64) -> bool {
    hash & KEY_BITS == 0
}

/// The hashes of the events that one with this hash must follow.
pub fn predecessors(hash: i64) -> Vec<RangeInclusive<i64>> {
    let table = hash & !KEY_BITS;
    if is_truncate(hash) {
        vec![table..=table | KEY_BITS]
    } else {
        vec![hash..=hash, table..=table]
    }
}

/// The rows of the events that a scan has passed, whatever became of them. No later event of those
/// rows is free.
#[derive(Default)]
pub struct Passed {
    rows: FxHashMap<i64, u32>,
    tables: FxHashSet<i64>,
}

impl Passed {
    /// Notes an event, and returns how many of those before it stand in its way. A TRUNCATE that was
    /// passed is not counted for the rows behind it.
    pub fn add(&mut self, hashes: impl Iterator<Item = i64>) -> u32 {
        let mut ahead = 0;
        for hash in hashes {
            let table_was_met = !self.tables.insert(hash & !KEY_BITS);
            let count = self.rows.entry(hash).or_default();
            ahead = ahead
                .max(*count)
                .max((is_truncate(hash) && table_was_met).into());
            *count += 1;
        }
        ahead
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USERS: u64 = 1 << 50;
    const GROUPS: u64 = 2 << 50;

    fn ahead(events: &[&[i64]]) -> Vec<u32> {
        let mut passed = Passed::default();
        events
            .iter()
            .map(|hashes| passed.add(hashes.iter().copied()))
            .collect()
    }

    #[test]
    fn an_event_waits_only_for_its_own_row() {
        let [one, two, other] = [row_hash(USERS, 1), row_hash(USERS, 2), row_hash(GROUPS, 1)];
        assert_eq!(
            ahead(&[&[one], &[two], &[one], &[other], &[one]]),
            [0, 0, 1, 0, 2]
        );
    }

    #[test]
    fn a_change_of_key_joins_the_old_row_to_the_new() {
        let [one, two] = [row_hash(USERS, 1), row_hash(USERS, 2)];
        assert_eq!(ahead(&[&[one], &[two, one], &[two]]), [0, 1, 1]);
    }

    #[test]
    fn a_truncate_follows_every_row_of_its_table() {
        let events: [&[i64]; 3] = [
            &[row_hash(USERS, 1)],
            &[table_hash(USERS)],
            &[table_hash(GROUPS)],
        ];
        assert_eq!(ahead(&events), [0, 1, 0]);
    }

    #[test]
    fn equal_values_to_order_by_join_rows_of_two_tables() {
        let events: [&[i64]; 3] = [
            &[row_hash(USERS, 1), order_hash(1)],
            &[row_hash(GROUPS, 7), order_hash(1)],
            &[row_hash(GROUPS, 8), order_hash(2)],
        ];
        assert_eq!(ahead(&events), [0, 1, 0]);
    }
}
