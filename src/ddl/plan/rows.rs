//! What changes a table's published rows without a word in the stream.

use super::table::{Situation, TablePlan};
use crate::catalog::layout::KeptPartition;
use crate::provider::Capability;
use crate::provider::shape::{Member, Membership, Shape};

/// Daily partitions must not grow a table's picture for ever.
const MOST_KEPT_PARTITIONS: usize = 1000;

/// Asks for a heal where one can help, and says whether deletes may have gone unsent.
pub(super) fn heal_unsent(situation: &Situation, plan: &mut TablePlan) {
    let Some(old) = situation.old_shape() else {
        return;
    };
    let removes_rows = situation.ours.heal_removes_rows();
    let mut departed = departed_partitions(situation, old);
    let absence = absence(situation, old).or_else(|| successor(situation, old, &departed));
    let truncation = truncation(situation, old).filter(|_| situation.new.publishes_deletes);
    plan.may_miss_deletes = absence.is_some() || truncation.is_some();

    // A heal could do nothing about rows that have gone, unless it may remove them.
    let loss = truncation.or_else(|| lost_partition(situation, old));
    let reason = absence
        .or_else(|| new_values(situation, old))
        .or(loss.filter(|_| removes_rows));
    if let Some(reason) = reason {
        plan.heal_because(reason);
    }
    if !removes_rows {
        let excess = departed.len().saturating_sub(MOST_KEPT_PARTITIONS);
        plan.layout.kept_partitions = departed.split_off(excess);
    }
}

/// Why some of its rows may have been unpublished for a while. Like the reasons below, it is worded
/// to follow "because".
fn absence(situation: &Situation, old: &Shape) -> Option<String> {
    let new = &situation.new.shape;
    if !has_stayed_published(old, new) {
        return Some("it has a new row filter, or was published anew".to_owned());
    }
    // While it was detached, it was not published through its parent.
    let is_attached_again = |now: &&Member| {
        let before = old.member(now.oid).and_then(|it| it.link.as_ref());
        let links = before.zip(now.link.as_ref());
        links.is_some_and(|(before, now)| before.version != now.version && !now.is_leaving)
    };
    if let Some(partition) = new.family.iter().find(is_attached_again) {
        return Some(format!(
            "partition \"{}\" was attached again",
            partition.name
        ));
    }
    // Of the statements that replace a TOAST table, those that change no column are rare but for SET LOGGED.
    let was_unlogged = |now: &&Member| {
        let has_same_columns = old.column_versions == new.column_versions;
        let before = old.member(now.oid).filter(|_| !now.is_unlogged);
        before.is_some_and(|it| it.is_unlogged || (has_same_columns && has_new_toast(old, now)))
    };
    let table = new.family.iter().find(was_unlogged)?;
    Some(format!("\"{}\" may have been unlogged", table.name))
}

fn has_new_toast(old: &Shape, now: &Member) -> bool {
    let before = old.member(now.oid);
    before.is_some_and(|before| before.toast != 0 && before.toast != now.toast)
}

/// The partitions that the provider's table has lost, now or before.
fn departed_partitions(situation: &Situation, old: &Shape) -> Vec<KeptPartition> {
    let gone = gone_partitions(situation, old).filter_map(KeptPartition::of);
    let earlier = situation.old.kept_partitions.iter().cloned();
    earlier.chain(gone).collect()
}

/// A partition that is one of `departed`, or has taken the place of one.
fn successor(situation: &Situation, old: &Shape, departed: &[KeptPartition]) -> Option<String> {
    let is_successor = |now: &&Member| departed.iter().any(|it| it.is_succeeded_by(now));
    let partition = new_partitions(situation, old).find(is_successor)?;
    Some(format!(
        "partition \"{}\" is back, or made again",
        partition.name
    ))
}

/// The provider sends no TRUNCATE of a single partition through the root, and an old one none at all.
fn truncation(situation: &Situation, old: &Shape) -> Option<String> {
    let new = &situation.new.shape;
    if situation.has_new_file() && !Capability::Truncate.is_in(new.major) {
        return Some("it may have been truncated".to_owned());
    }
    let has_new_file = |now: &&Member| match old.member(now.oid) {
        Some(before) => now.file != before.file,
        None => !has_first_file(now),
    };
    let partition = new.below(situation.new.oid).iter().find(has_new_file)?;
    Some(format!(
        "partition \"{}\" may have been truncated",
        partition.name
    ))
}

fn lost_partition(situation: &Situation, old: &Shape) -> Option<String> {
    let partition = gone_partitions(situation, old).next()?;
    Some(format!("partition \"{}\" is gone", partition.name))
}

/// Why it may have rows or values that were never sent.
fn new_values(situation: &Situation, old: &Shape) -> Option<String> {
    let new = &situation.new.shape;
    if old.has_fewer_inserts_than(new) {
        return Some("more of its inserts are published".to_owned());
    }
    // VACUUM FULL and TRUNCATE make a new file too, but leave the columns and the TOAST table.
    let is_altered = |&(number, version): &(i16, u32)| {
        let is_published = situation.new.columns.iter().any(|it| it.number == number);
        let mut before = old.column_versions.iter();
        is_published && before.any(|it| it.0 == number && it.1 != version)
    };
    if situation.has_new_file()
        && (new.column_versions.iter().any(is_altered)
            || new.family.iter().any(|it| has_new_toast(old, it)))
    {
        return Some("ALTER TABLE has rewritten it".to_owned());
    }
    // One that has another file may have been loaded while it was unlogged.
    let is_seamless =
        |it: &Member| it.link.as_ref().is_some_and(|it| it.is_from_birth) && has_first_file(it);
    let partition = new_partitions(situation, old).find(|it| !is_seamless(it))?;
    Some(format!("partition \"{}\" was attached", partition.name))
}

/// A table's first file has the table's own number.
fn has_first_file(table: &Member) -> bool {
    [0, table.oid].contains(&table.file)
}

fn new_partitions<'a>(
    situation: &'a Situation,
    old: &'a Shape,
) -> impl Iterator<Item = &'a Member> {
    let below = situation.new.shape.below(situation.new.oid).iter();
    below.filter(|now| old.member(now.oid).is_none_or(|it| it.link.is_none()))
}

fn gone_partitions<'a>(
    situation: &'a Situation,
    old: &'a Shape,
) -> impl Iterator<Item = &'a Member> {
    let below = old.below(situation.new.oid).iter();
    below.filter(|before| situation.new.shape.member(before.oid).is_none())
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
