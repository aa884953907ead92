//! What each entry of the provider's schema calls for here. Plain Rust.
//!
//! Two versions print one definition differently, so the dumps cannot simply be compared. How ours
//! differed just after an entry was restored is its *dialect*, and only what goes beyond that counts.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::dump::Entry;

/// By label. It holds hashes only, since a definition may hold a password.
pub(super) type Restored = BTreeMap<String, Record>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    /// Of the provider's entry, when the two last agreed.
    source: u64,
    /// Of the provider's object then.
    oid: u32,
    /// `None` while it is being created.
    dialect: Option<BTreeSet<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Agrees,
    /// The provider has made or changed it, and it is not here.
    New,
    /// The provider has changed it.
    Outdated,
    DroppedHere,
    ChangedHere,
}

/// FNV-1a. The hashes are stored, so they must be the same in every build.
pub(super) fn hash(text: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}

/// From 18, NOT NULL has a name, which shows once its table or column is renamed.
fn without_name_of_not_null(line: &str) -> String {
    match line
        .strip_suffix(" NOT NULL")
        .and_then(|it| it.rsplit_once(" CONSTRAINT "))
    {
        Some((column, _)) if !column.trim().is_empty() => format!("{column} NOT NULL"),
        _ => line.to_owned(),
    }
}

/// The parts of an entry that can differ one by one.
fn parts(entry: &Entry) -> BTreeSet<u64> {
    if !["TABLE", "ACL", "DEFAULT ACL"].contains(&entry.kind.as_str()) {
        return [hash(&entry.sql)].into();
    }
    let lines = entry.sql.lines().filter(|it| !it.is_empty());
    let each = lines
        .clone()
        .map(|it| hash(&without_name_of_not_null(it.trim_end_matches(','))));
    // The application may rely on the order of the columns.
    let columns = lines.filter_map(|it| it.strip_prefix("    ")?.split(' ').next());
    let columns = Vec::from_iter(columns.filter(|it| !["CONSTRAINT", "NOT", ""].contains(it)));
    let neighbours = columns.windows(2).map(|pair| hash(&pair.join(" ")));
    each.chain(neighbours).collect()
}

fn deviation(theirs: &Entry, ours: Option<&Entry>) -> BTreeSet<u64> {
    &parts(theirs) ^ &ours.map(parts).unwrap_or_default()
}

fn source(theirs: &Entry) -> u64 {
    hash(&format!("{} {}", theirs.address.1, theirs.sql))
}

impl Record {
    pub fn of_intent(theirs: &Entry) -> Self {
        Record {
            source: source(theirs),
            oid: theirs.address.1,
            dialect: None,
        }
    }

    /// Whether another object has taken the name of the one that was restored.
    pub fn is_replaced_by(&self, theirs: &Entry) -> bool {
        self.oid != theirs.address.1
    }

    /// For two entries that are known to mean the same.
    pub fn of_agreement(theirs: &Entry, ours: Option<&Entry>) -> Self {
        Record {
            source: source(theirs),
            oid: theirs.address.1,
            dialect: Some(deviation(theirs, ours)),
        }
    }
}

pub(super) fn judge(theirs: &Entry, ours: Option<&Entry>, record: Option<&Record>) -> Verdict {
    let deviation = deviation(theirs, ours);
    let dialect = record.and_then(|it| it.dialect.as_ref());
    // An entry that is gone here has only the provider's half of its dialect.
    let is_dialect = |it| deviation.is_subset(it) && (ours.is_some() || deviation == *it);
    if deviation.is_empty() || dialect.is_some_and(is_dialect) {
        return Verdict::Agrees;
    }
    let is_as_restored = record.is_some_and(|it| it.source == source(theirs));
    match (ours.is_some(), is_as_restored, dialect.is_some()) {
        // A crash came between creating it and looking at the result.
        (true, true, false) => Verdict::Agrees,
        (true, true, true) => Verdict::ChangedHere,
        (true, false, _) => Verdict::Outdated,
        (false, true, true) => Verdict::DroppedHere,
        (false, ..) => Verdict::New,
    }
}

/// A statement that makes an entry which exists here the provider's, and keeps what depends on it.
pub(super) fn replacement(theirs: &Entry) -> Option<String> {
    match theirs.kind.as_str() {
        "VIEW" | "FUNCTION" | "PROCEDURE" => {
            Some(theirs.sql.replacen("CREATE ", "CREATE OR REPLACE ", 1))
        }
        "COMMENT" | "DEFAULT" | "SEQUENCE OWNED BY" => Some(theirs.sql.clone()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    fn table(sql: &str) -> Entry {
        Entry {
            kind: "TABLE".to_owned(),
            sql: sql.to_owned(),
            ..Entry::default()
        }
    }

    #[test]
    fn only_what_goes_beyond_the_dialect_is_a_difference() {
        let agreed = Record::of_agreement(&table("a,\nold"), Some(&table("a,\nnew")));
        let reworded = Record::of_agreement(&table("old"), Some(&table("new")));
        let intent = Record::of_intent(&table("a,\nold"));
        for (theirs, ours, record, expected) in [
            ("a,\nold", Some("a,\nnew"), Some(&agreed), Agrees),
            ("a,\nold,\nb", Some("a,\nnew,\nb"), Some(&agreed), Agrees),
            ("a,\nold,\nb", Some("a,\nnew"), Some(&agreed), Outdated),
            ("a,\nold", Some("new"), Some(&agreed), ChangedHere),
            ("a,\nold", None, Some(&agreed), DroppedHere),
            ("old", None, Some(&reworded), DroppedHere),
            ("b", None, Some(&agreed), New),
            ("a,\nold", Some("a,\nnew"), Some(&intent), Agrees),
            ("a,\nold", None, Some(&intent), New),
            ("a,\nold", Some("a,\nnew"), None, Outdated),
            (
                "a int NOT NULL",
                Some("a int CONSTRAINT n NOT NULL"),
                None,
                Agrees,
            ),
        ] {
            let verdict = judge(&table(theirs), ours.map(table).as_ref(), record);
            assert_eq!(verdict, expected, "{theirs:?} {ours:?}");
        }
    }
}
