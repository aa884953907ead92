//! What a source transaction touches, as hashes, to tell whether a later one may overtake it.
//!
//! There is a hash for each row, one for having touched a table, and one for having truncated it.
//! A collision only makes a transaction wait needlessly. The hashes are stored, so they may not
//! change.

use crate::cell::Cell;
use crate::protocol::pgoutput::{RowChange, Tuple};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteSetKey {
    pub hash: i64,
    /// Later transactions that need this hash must wait for this one.
    pub holds: bool,
    /// This one must wait for earlier ones that hold it.
    pub needs: bool,
}

/// Makes the keys of one table's changes.
pub struct WriteSet {
    hash: fn(&[u8], u64) -> u64,
    seed: u64,
    /// The indexes, among the provider's columns, of those that identify a row.
    identity: Vec<usize>,
}

impl WriteSet {
    /// `seed` stands for the table, and `hash` takes bytes and a seed.
    pub fn new(hash: fn(&[u8], u64) -> u64, seed: u64, identity: Vec<usize>) -> Self {
        WriteSet {
            hash,
            seed,
            identity,
        }
    }

    fn table_keys(&self, truncates: bool) -> [WriteSetKey; 2] {
        let any_row = WriteSetKey {
            hash: self.seed.wrapping_add(1) as i64,
            holds: true,
            needs: truncates,
        };
        let every_row = WriteSetKey {
            hash: self.seed.wrapping_add(2) as i64,
            holds: truncates,
            needs: true,
        };
        [any_row, every_row]
    }

    pub fn add_truncate(&self, keys: &mut Vec<WriteSetKey>) {
        keys.extend(self.table_keys(true));
    }

    pub fn add_row(&self, change: RowChange, keys: &mut Vec<WriteSetKey>) {
        keys.extend(self.table_keys(false));
        if self.identity.is_empty() {
            return;
        }
        let old = change.key();
        for tuple in [old].into_iter().chain(change.outcome()) {
            keys.push(WriteSetKey {
                hash: self.row_hash(tuple, old),
                holds: true,
                needs: true,
            });
        }
    }

    /// A value that an update did not send is in its old tuple. NULLs count for nothing, so that a
    /// new column does not change the hash of a row whose identity is all of it.
    fn row_hash(&self, tuple: Tuple, old: Tuple) -> i64 {
        let mut hash = self.seed;
        for (index, (own, old)) in tuple.cells().zip(old.cells()).enumerate() {
            let cell = if own == Cell::Unsent { old } else { own };
            if let Cell::Text(bytes) | Cell::Binary(bytes) = cell
                && self.identity.contains(&index)
            {
                hash = (self.hash)(bytes, hash);
            }
        }
        hash as i64
    }
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use super::*;
    use crate::protocol::pgoutput::{Change, Message};

    /// A change is `T`, or its tag and its tuples: `I N1a`, `U K1- N2a`. After a tuple's own tag,
    /// each character is a column's value, and `-` one that was not sent.
    fn keys(seed: u64, change: &str) -> Vec<WriteSetKey> {
        let hash = |bytes: &[u8], seed| rustc_hash::FxBuildHasher.hash_one((bytes, seed));
        let write_set = WriteSet::new(hash, seed, vec![0]);
        let mut keys = Vec::new();
        let mut message = vec![change.as_bytes()[0], 0, 0, 0, 1];
        for tuple in change.split(' ').skip(1).map(str::as_bytes) {
            message.extend([tuple[0], 0, tuple.len() as u8 - 1]);
            for &value in &tuple[1..] {
                let sent = [b't', 0, 0, 0, 1, value];
                message.extend(if value == b'-' { &b"u"[..] } else { &sent });
            }
        }
        match Message::parse(&message) {
            Ok(Message::Change(Change::Row(_, row))) => write_set.add_row(row, &mut keys),
            _ if change == "T" => write_set.add_truncate(&mut keys),
            other => panic!("{other:?}"),
        }
        keys
    }

    fn waits(earlier: &[WriteSetKey], later: &[WriteSetKey]) -> bool {
        let is_held = |hash| earlier.iter().any(|key| key.holds && key.hash == hash);
        later.iter().any(|key| key.needs && is_held(key.hash))
    }

    #[test]
    fn a_change_waits_just_for_those_that_share_a_row() {
        for (earlier, later, expected) in [
            ("I N1a", "U N1b", true),
            ("I N1a", "D K1-", true),
            ("I N1a", "I N2a", false),
            ("U K1- N2a", "I N1b", true),
            ("U K1- N2a", "D K2-", true),
            ("U K1- N-a", "D K1-", true),
            ("U K1- N2a", "D K3-", false),
            ("I N1a", "T", true),
            ("T", "I N1a", true),
        ] {
            let earlier_keys = keys(100, earlier);
            assert_eq!(
                waits(&earlier_keys, &keys(100, later)),
                expected,
                "{earlier}, {later}"
            );
            assert!(!waits(&earlier_keys, &keys(200, later)), "on another table");
        }
    }
}
