//! Which of the provider's columns a column of the stream is. Plain Rust.
//!
//! The stream gives names as they were when a change was made, and the local table has those of
//! today. Column numbers join the two: they never change, and the stream lists columns in their
//! order.

use crate::catalog::layout::{KnownColumn, KnownLayout};
use crate::catalog::tables::Table;
use crate::protocol::pgoutput::OWN_TEXT;
use crate::provider::shape::Member;
use crate::relmap::remote::RemoteRelation;

/// Whether the stream describes the table just as we last saw it.
pub fn is_current(table: &Table, remote: &RemoteRelation) -> bool {
    let known = table.remote_layout.live_columns();
    let sent = remote.columns.iter();
    let has_same_key = |member: &Member| {
        let key = member.identity_index().map_or(&[][..], |index| &index.key);
        let is_in_key = |name: &str| key.iter().any(|column| column.name == name);
        match member.identity {
            'f' => remote.has_full_identity,
            _ => sent.clone().all(|it| it.in_key == is_in_key(&it.name)),
        }
    };
    (&table.remote_schema, &table.remote_name) == (&remote.schema, &remote.name)
        && known.clone().count() == sent.len()
        && known.zip(sent.clone()).all(|(known, sent)| {
            known.name == sent.name
                && (sent.type_oid == OWN_TEXT
                    || (known.type_oid, known.typmod) == (sent.type_oid, sent.typmod))
        })
        && table
            .remote_layout
            .member(remote.id)
            .is_none_or(has_same_key)
}

/// The known column for each name: the assignment in order that explains the names best, and the
/// earliest among equals. `None` if there are more names than columns.
fn assign<'a>(known: &'a [KnownColumn], names: &[&str]) -> Option<Vec<&'a KnownColumn>> {
    let spare = known.len().checked_sub(names.len())?;
    let merit = |name: &str, column: &KnownColumn| {
        if column.name == name {
            4 - u32::from(column.vanished)
        } else if column.former_names.iter().any(|former| former == name) {
            3
        } else {
            u32::from(!column.vanished || column.name.is_empty())
        }
    };
    // best[i][s]: the most merit for the names from i on, with s columns passed over so far.
    let mut best = vec![vec![0; spare + 1]; names.len() + 1];
    for i in (0..names.len()).rev() {
        for s in (0..=spare).rev() {
            best[i][s] = (merit(names[i], &known[i + s]) + best[i + 1][s])
                .max(best[i].get(s + 1).copied().unwrap_or(0));
        }
    }
    let mut s = 0;
    let choose = |i: usize| {
        while merit(names[i], &known[i + s]) + best[i + 1][s] < best[i][s] {
            s += 1;
        }
        &known[i + s]
    };
    Some((0..names.len()).map(choose).collect())
}

fn assign_layout<'a>(
    known: &'a KnownLayout,
    remote: &RemoteRelation,
) -> Option<Vec<&'a KnownColumn>> {
    assign(
        &known.columns,
        &remote
            .columns
            .iter()
            .map(|column| column.name.as_str())
            .collect::<Vec<_>>(),
    )
}

/// The local name for each of the stream's columns. `None` for one that was dropped before we ever
/// saw it.
pub fn local_names<'a>(known: &'a KnownLayout, remote: &'a RemoteRelation) -> Vec<Option<&'a str>> {
    match assign_layout(known, remote) {
        Some(columns) => columns
            .iter()
            .map(|column| Some(column.name.as_str()).filter(|name| !name.is_empty()))
            .collect(),
        None => same_names(remote),
    }
}

/// The local names where they are simply the provider's.
pub fn same_names(remote: &RemoteRelation) -> Vec<Option<&str>> {
    remote
        .columns
        .iter()
        .map(|column| Some(column.name.as_str()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each column is `name`, `name<former`, `-name` if it has vanished, or `-` if it was never
    /// seen.
    fn numbers(known: &[&str], names: &[&str]) -> Option<Vec<i16>> {
        let column = |(text, number): (&&str, i16)| {
            let mut names = text.trim_start_matches('-').split('<').map(String::from);
            let name = names.next().unwrap();
            KnownColumn {
                number,
                name,
                former_names: names.collect(),
                vanished: text.starts_with('-'),
                ..KnownColumn::default()
            }
        };
        let known: Vec<KnownColumn> = known.iter().zip(1..).map(column).collect();
        assign(&known, names).map(|columns| columns.iter().map(|column| column.number).collect())
    }

    #[test]
    fn older_layouts_find_their_columns() {
        assert_eq!(
            numbers(&["id", "remark<note", "added"], &["id", "note"]).unwrap(),
            [1, 2]
        );
        assert_eq!(
            numbers(&["id", "-old", "new"], &["id", "old"]).unwrap(),
            [1, 2]
        );
        assert_eq!(
            numbers(&["id", "-old", "new"], &["id", "new"]).unwrap(),
            [1, 3]
        );
        assert_eq!(numbers(&["b<a", "a<b"], &["a", "b"]).unwrap(), [1, 2]);
    }

    #[test]
    fn a_name_that_we_never_saw_goes_by_its_place() {
        assert_eq!(
            numbers(&["id", "-old", "final"], &["id", "interim"]).unwrap(),
            [1, 3]
        );
        assert_eq!(
            numbers(&["id", "-", "kept"], &["id", "fleeting"]).unwrap(),
            [1, 2]
        );
        assert_eq!(numbers(&["id"], &["id", "more"]), None);
    }
}
