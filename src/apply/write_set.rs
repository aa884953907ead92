//! What a change touches, to tell whether a later one may overtake it.
//!
//! Two changes must keep their order if they share a row, or a value of a local unique index. Both
//! are known by hashes of the provider's values, and a collision only makes a change wait needlessly.
//! So a column whose equal values may be written in several ways is left out of its hash, and a
//! change that cannot be hashed counts as touching its whole table.

use std::hash::{BuildHasher, Hash, Hasher};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};

use crate::cell::Cell;
use crate::protocol::pgoutput::RowChange;

/// How to get one text for all the values of a column that are equal here.
#[derive(Clone, Copy, Hash)]
pub enum TextForm {
    /// There is only one.
    Unique,
    Numeric,
    BlankPadded,
    /// There is one in each time zone. We ask for UTC, but what 0.1.0 has stored may be in any.
    TimestampTz,
    /// The same goes for `bytea_output`.
    Bytea,
}

impl TextForm {
    fn canonical(self, text: &[u8]) -> Option<&[u8]> {
        let trim = |text: &'_ [u8], padding| {
            text.len()
                - text
                    .iter()
                    .rev()
                    .take_while(|&&byte| byte == padding)
                    .count()
        };
        match self {
            TextForm::Numeric if text.contains(&b'.') => {
                let digits = &text[..trim(text, b'0')];
                Some(digits.strip_suffix(b".").unwrap_or(digits))
            }
            TextForm::Unique | TextForm::Numeric => Some(text),
            TextForm::BlankPadded => Some(&text[..trim(text, b' ')]),
            TextForm::TimestampTz => text.ends_with(b"+00").then_some(text),
            TextForm::Bytea => text.starts_with(br"\x").then_some(text),
        }
    }

    /// A part of a value's binary form that is the same for all that are equal.
    fn canonical_binary(self, bytes: &[u8]) -> Option<&[u8]> {
        match self {
            // The digits follow a header, which has the scale.
            TextForm::Numeric => bytes.get(8..),
            TextForm::BlankPadded => self.canonical(bytes),
            TextForm::Unique | TextForm::TimestampTz | TextForm::Bytea => Some(bytes),
        }
    }
}

#[derive(Clone)]
pub struct KeyColumn {
    pub local_name: String,
    /// Its place among the provider's columns.
    pub index: usize,
    pub form: TextForm,
}

/// Columns in which two rows cannot agree.
pub struct Key {
    pub columns: Vec<KeyColumn>,
    /// Otherwise a row with a NULL in one of them collides with none.
    pub nulls_are_equal: bool,
}

impl Key {
    fn hasher(&self, table: u32) -> FxHasher {
        let mut hasher = FxHasher::default();
        table.hash(&mut hasher);
        for column in &self.columns {
            (&column.local_name, column.form).hash(&mut hasher);
        }
        hasher
    }

    /// Adds the hash of `row`, whose unsent values may be in `old`. `None` if that cannot be done.
    fn add_hash(
        &self,
        of: &TableKeys,
        row: &[Cell],
        old: &[Cell],
        into: &mut Vec<u64>,
    ) -> Option<()> {
        let mut hasher = self.hasher(of.table);
        for column in &self.columns {
            let text = match (row.get(column.index)?, old.get(column.index)?) {
                (Cell::Text(text), _) | (Cell::Unsent, Cell::Text(text)) => {
                    Some(column.form.canonical(text)?)
                }
                (Cell::Binary(bytes), _) if of.takes_binary => {
                    Some(column.form.canonical_binary(bytes)?)
                }
                (Cell::Null, _) if self.nulls_are_equal => None,
                (Cell::Null, _) => return Some(()),
                (Cell::Unsent | Cell::Binary(_), _) => return None,
            };
            text.hash(&mut hasher);
        }
        into.push(hasher.finish());
        Some(())
    }
}

/// The keys of one local table, in terms of one of the provider's descriptions of it.
pub struct TableKeys {
    table: u32,
    keys: Vec<Key>,
    /// Hashes can be compared only between equal sets of keys, which a change of schema ends.
    signature: u64,
    takes_binary: bool,
}

impl TableKeys {
    pub fn new(table: u32, keys: Vec<Key>) -> Self {
        let hashes: Vec<u64> = keys.iter().map(|key| key.hasher(table).finish()).collect();
        TableKeys {
            table,
            keys,
            signature: FxBuildHasher.hash_one(hashes),
            takes_binary: false,
        }
    }

    /// For comparing changes of one connection, which sends each column in one format throughout.
    pub fn taking_binary(self) -> Self {
        TableKeys {
            takes_binary: true,
            ..self
        }
    }

    /// Whether a change must wait behind one of `sets`.
    pub fn meets(&self, change: RowChange, sets: &WriteSets) -> bool {
        sets.latest_in(self.table).is_some()
            && sets.latest_before(&self.write_set(Some(change))).is_some()
    }

    /// `None` is a TRUNCATE.
    pub fn write_set(&self, change: Option<RowChange>) -> WriteSet {
        WriteSet {
            table: self.table,
            signature: self.signature,
            hashes: change.and_then(|change| self.hashes(change)),
        }
    }

    /// `None` if the change counts as touching the whole table.
    pub fn hashes(&self, change: RowChange) -> Option<Vec<u64>> {
        let old: Vec<Cell> = change.key().cells().collect();
        let new: Option<Vec<Cell>> = change.outcome().map(|new| new.cells().collect());
        let mut hashes = Vec::new();
        for key in &self.keys {
            for row in [&old].into_iter().chain(&new) {
                key.add_hash(self, row, &old, &mut hashes)?;
            }
        }
        Some(hashes)
    }
}

/// What one change touches in one table.
pub struct WriteSet {
    table: u32,
    signature: u64,
    /// `None` for the whole table.
    hashes: Option<Vec<u64>>,
}

/// The write sets of many transactions. For each thing touched it has the latest one's id.
#[derive(Default)]
pub struct WriteSets {
    by_hash: FxHashMap<u64, i64>,
    /// By table, and then by signature. Those of the whole table have none.
    by_table: FxHashMap<u32, FxHashMap<Option<u64>, i64>>,
}

impl WriteSets {
    pub fn add(&mut self, id: i64, set: &WriteSet) {
        let signature = set.hashes.as_ref().map(|_| set.signature);
        self.by_table
            .entry(set.table)
            .or_default()
            .insert(signature, id);
        let hashes = set.hashes.iter().flatten();
        self.by_hash.extend(hashes.map(|&hash| (hash, id)));
    }

    /// The latest transaction that touches this table at all.
    pub fn latest_in(&self, table: u32) -> Option<i64> {
        self.by_table.get(&table)?.values().copied().max()
    }

    /// The latest transaction that a change must not overtake.
    pub fn latest_before(&self, set: &WriteSet) -> Option<i64> {
        let Some(hashes) = &set.hashes else {
            return self.latest_in(set.table);
        };
        let signatures = self.by_table.get(&set.table)?.iter();
        let unlike =
            signatures.filter_map(|(other, id)| (*other != Some(set.signature)).then_some(id));
        let shared = hashes.iter().filter_map(|hash| self.by_hash.get(hash));
        unlike.chain(shared).copied().max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::pgoutput::{Change, Message};

    /// Rows are known by their first column, and their second is unique.
    fn keys(table: u32, form: TextForm) -> TableKeys {
        let key = |index: usize| Key {
            columns: vec![KeyColumn {
                local_name: index.to_string(),
                index,
                form,
            }],
            nulls_are_equal: index == 0,
        };
        TableKeys::new(table, vec![key(0), key(1)])
    }

    /// A change is `T`, or its tag and its tuples: `I;N1,a`, `U;K1,~;N2,a`. A tuple has its own tag
    /// first. `~` is NULL, and `-` a value that was not sent.
    fn write_set(keys: &TableKeys, change: &str) -> WriteSet {
        let mut message = vec![change.as_bytes()[0], 0, 0, 0, 1];
        for tuple in change.split(';').skip(1) {
            message.extend([tuple.as_bytes()[0], 0, 2]);
            for value in tuple[1..].split(',') {
                match value {
                    "-" => message.push(b'u'),
                    "~" => message.push(b'n'),
                    _ => message.extend(
                        [b't', 0, 0, 0, value.len() as u8]
                            .iter()
                            .chain(value.as_bytes()),
                    ),
                }
            }
        }
        match Message::parse(&message) {
            Ok(Message::Change(Change::Row(_, row))) => keys.write_set(Some(row)),
            _ if change == "T" => keys.write_set(None),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_change_waits_just_for_those_that_may_share_a_row_or_a_unique_value() {
        use TextForm::*;
        for (form, earlier, later, waits) in [
            (Unique, "I;N1,a", "U;N1,b", true),
            (Unique, "I;N1,a", "D;K1,~", true),
            (Unique, "I;N1,a", "I;N2,b", false),
            (Unique, "I;N1,a", "I;N2,a", true),
            (Unique, "I;N1,a", "I;Na,1", false),
            (Unique, "I;N1,~", "I;N2,~", false),
            (Unique, "U;K1,~;N2,a", "I;N1,b", true),
            (Unique, "U;K1,~;N2,a", "D;K2,~", true),
            (Unique, "U;K1,~;N-,a", "D;K1,~", true),
            (Unique, "U;K1,~;N-,a", "D;K3,~", false),
            (Unique, "U;N1,-", "I;N2,b", true),
            (Unique, "I;N1,a", "T", true),
            (Unique, "T", "I;N1,a", true),
            (Numeric, "D;K10.00,~", "I;N10,~", true),
            (Numeric, "D;K10,~", "I;N1,~", false),
            (BlankPadded, "D;Ka ,~", "I;Na,~", true),
            (TimestampTz, "D;K09:00+09,~", "I;N00:00+00,~", true),
            (TimestampTz, "D;K09:00+00,~", "I;N00:00+00,~", false),
        ] {
            let mut held = WriteSets::default();
            held.add(7, &write_set(&keys(1, form), earlier));
            let found = held.latest_before(&write_set(&keys(1, form), later));
            assert_eq!(found, waits.then_some(7), "{earlier}, {later}");
            assert_eq!(held.latest_before(&write_set(&keys(2, form), later)), None);
        }
    }

    #[test]
    fn after_the_keys_have_changed_the_whole_table_waits() {
        let mut held = WriteSets::default();
        held.add(7, &write_set(&keys(1, TextForm::Unique), "I;N1,a"));
        let later = write_set(&keys(1, TextForm::Numeric), "I;N2,b");
        assert_eq!(held.latest_before(&later), Some(7));
    }
}
