//! What changes a table's published rows without a word in the stream.

use super::table::Situation;
use crate::provider::Capability;
use crate::provider::shape::{Member, Membership, Shape};

/// Worded to follow "because".
pub(super) fn unsent_change(situation: &Situation) -> Option<String> {
    let (old, new) = (situation.old_shape()?, &situation.new.shape);
    let oid = situation.new.oid;
    if !has_stayed_published(old, new) {
        return Some("it has a new row filter, or was published anew".to_owned());
    }
    if old.has_fewer_inserts_than(new) {
        return Some("more of its inserts are published".to_owned());
    }
    // VACUUM FULL and TRUNCATE make a new file too, but leave the columns and the TOAST table.
    let is_altered = |&(number, version): &(i16, u32)| {
        let is_published = situation.new.columns.iter().any(|it| it.number == number);
        let mut before = old.column_versions.iter();
        is_published && before.any(|it| it.0 == number && it.1 != version)
    };
    let has_new_toast = |now: &Member| {
        let before = old.member(now.oid);
        before.is_some_and(|before| before.toast != 0 && before.toast != now.toast)
    };
    if situation.has_new_file()
        && (new.column_versions.iter().any(is_altered) || new.family.iter().any(has_new_toast))
    {
        return Some("ALTER TABLE has rewritten it".to_owned());
    }
    if situation.has_new_file()
        && situation.ours.heal_removes_rows()
        && !Capability::Truncate.is_in(new.major)
    {
        return Some("it may have been truncated".to_owned());
    }
    // While it was detached, it was not published through its parent.
    for now in new.down_to(oid) {
        let before = old.member(now.oid).and_then(|it| it.link.as_ref());
        if before
            .zip(now.link.as_ref())
            .is_some_and(|(before, now)| before.version != now.version)
        {
            return Some(format!("partition \"{}\" was attached again", now.name));
        }
    }
    for now in new.below(oid) {
        let before = old.member(now.oid).and_then(|it| it.link.as_ref());
        let is_seamless = now.link.as_ref().is_some_and(|link| match before {
            Some(before) => before.version == link.version,
            None => link.is_from_birth,
        });
        if !is_seamless {
            return Some(format!("partition \"{}\" was attached", now.name));
        }
        // A table's first file has the table's own number.
        if before.is_none()
            && situation.ours.heal_removes_rows()
            && ![0, now.oid].contains(&now.file)
        {
            return Some(format!(
                "partition \"{}\" may have been truncated",
                now.name
            ));
        }
    }
    // A heal could do nothing about rows that have gone, unless it may remove them.
    for before in old
        .below(oid)
        .iter()
        .filter(|_| situation.ours.heal_removes_rows())
    {
        match new.member(before.oid) {
            None => return Some(format!("partition \"{}\" is gone", before.name)),
            // The provider sends no TRUNCATE of a single partition through the root.
            Some(now) if now.file != before.file => {
                return Some(format!(
                    "partition \"{}\" may have been truncated",
                    now.name
                ));
            }
            Some(_) => {}
        }
    }
    None
}

/// Whether the stream has had every row that is published now, all the time.
fn has_stayed_published(old: &Shape, new: &Shape) -> bool {
    let covers_the_rest = |it: &Membership| {
        let has_stayed = old.memberships.iter().any(|old| old.is_like(it));
        has_stayed && !it.is_filtered && !(it.lacks_inserts && new.publishes_inserts())
    };
    old.has_memberships_of(new) || new.memberships.iter().any(covers_the_rest)
}

/// Whether it has a partition or a parent that it did not have.
pub(super) fn has_new_place(situation: &Situation) -> bool {
    let mut partitions = situation
        .new
        .shape
        .family
        .iter()
        .filter(|it| it.link.is_some());
    let version = |member: &Member| member.link.as_ref().map(|link| link.version);
    match situation.old_shape() {
        Some(old) => partitions.any(|now| old.member(now.oid).map(version) != Some(version(now))),
        None => situation.new.partitioned,
    }
}
