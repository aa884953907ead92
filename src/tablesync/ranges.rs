//! Copying a large table range by range, so that several processes write it and a crash costs only
//! the ranges that were open.
//!
//! A range is a run of the provider's pages, and commits by itself. At all times our table holds
//! exactly the rows that the finished ranges had at one position. `resume.rs` moves that position to
//! a new snapshot. Readers see the table fill, so this is only for one that was empty, and that
//! nothing else writes to.

use super::load::Load;
use super::{Copied, TableSync, heal, no_longer_wanted};
use crate::catalog::ranges::{self, Range};
use crate::catalog::tables::{Table, TableState};
use crate::catalog::{self, errors};
use crate::error::{Error, Result, failure};
use crate::error_class::ErrorClass;
use crate::pg::backend::lock::Lock;
use crate::pg::backend::server;
use crate::pg::transaction::transaction;
use crate::provider::copy::{Extent, Pages, Selection};
use crate::provider::publications::PublishedTable;
use crate::relmap::{self, AttrMap, ExtraRows};
use crate::{crash_point, settings};

/// Each is a row of the catalog, which every worker of a batch looks at.
const MOST_RANGES: u64 = 10_000;

/// Cuts files of these sizes at the same pages, into ranges that are about equally large.
fn cut(files: &[u32], count: u64) -> Vec<Pages> {
    let pages_before = |page: u32| files.iter().map(|&it| u64::from(it.min(page))).sum::<u64>();
    let total = pages_before(u32::MAX);
    let edge = |range: u64| {
        let (mut low, mut high) = (0, u32::MAX);
        while low < high {
            let middle = low + (high - low) / 2;
            match pages_before(middle) < total * range / count {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        low
    };
    let mut edges: Vec<u32> = (0..count).map(edge).collect();
    edges.dedup();
    let ends = edges.iter().skip(1).copied().map(Some).chain([None]);
    let ranges = edges.iter().zip(ends);
    ranges.map(|(&first, end)| Pages { first, end }).collect()
}

/// A rewrite on the provider moves rows, and one here may be a TRUNCATE.
fn basis(table: &Table, remote: &PublishedTable) -> Result<String> {
    let sql = "SELECT sum(relfilenode::int8)::text FROM pg_class
               WHERE oid IN (SELECT $1 UNION SELECT relid FROM pg_partition_tree($1))";
    let here: Option<String> = catalog::value(sql, &[&table.local()])?;
    let columns = remote.columns.iter();
    let columns: Vec<_> = columns
        .map(|it| (it.number, &it.name, it.type_oid, it.typmod))
        .collect();
    let facts = (
        here,
        remote.oid,
        &remote.storage,
        remote.source(),
        &remote.key,
        columns,
    );
    let hash = server::stable_hash(catalog::to_json(&facts).as_bytes(), 0);
    Ok(format!("{hash:x}"))
}

impl TableSync<'_> {
    /// The sizes of those of these tables that are worth splitting.
    pub fn large_tables(&mut self, tables: &[u32]) -> Result<Vec<Extent>> {
        let mut reader = self.reader()?;
        let extents = reader.large_tables(tables, 2 * settings::copy_range_bytes())?;
        self.release(reader)?;
        Ok(extents)
    }

    /// Gets a large table ready for this batch, before any worker copies it. Returns how many of
    /// its ranges are open.
    pub fn split(
        &mut self,
        table: &Table,
        remote: &PublishedTable,
        extent: Option<&Extent>,
    ) -> Result<usize> {
        if self.subscription.options.follow_schema {
            heal::require_pictured(table, remote)?;
        }
        let (known, basis) = transaction(|| Ok((ranges::load(table)?, basis(table, remote)?)))?;
        if let Some(first) = known.first() {
            let outcome = match first.basis == basis {
                true => self.resume(table, remote, &known),
                false => Err(cannot_resume(table, "it was altered or rewritten")),
            };
            match outcome {
                Ok(()) => return Ok(known.iter().filter(|it| it.rows.is_none()).count()),
                Err(error) if !ErrorClass::of(error.sqlstate()).is_lasting() => return Err(error),
                Err(error) => self.subscription.log(format_args!("starts over: {error}")),
            }
        }
        transaction(|| {
            let options = &self.subscription.options;
            ranges::delete(table.id)?;
            let mut writer = relmap::open_table(options, table)?;
            let is_ours = !table.is_heal
                && table.delete_extra != Some(false)
                && relmap::has_only_inbox_triggers(&writer)?
                && ExtraRows::unasked(options, table, remote.publishes_deletes)?
                    == ExtraRows::Remove;
            if is_ours && !known.is_empty() {
                self.as_copy(table, |_, _| relmap::delete_rows(options, &mut writer))?;
            }
            let Some(extent) = extent.filter(|_| is_ours) else {
                return Ok(0);
            };
            let count = (extent.bytes / settings::copy_range_bytes()).min(MOST_RANGES);
            let pages = cut(&extent.pages, count);
            let is_split = pages.len() > 1
                && relmap::has_no_rows(options, &mut writer)?
                && ranges::insert(table, &pages, &basis, self.snapshot.lsn)?;
            Ok(if is_split { pages.len() } else { 0 })
        })
    }

    /// Copies the ranges that no other worker has. Whoever finds them all done ends the copy.
    pub(super) fn copy_ranges(
        &mut self,
        table: &Table,
        remote: &PublishedTable,
        known: Vec<Range>,
    ) -> Result<Option<Copied>> {
        if known.iter().any(|it| it.position != self.snapshot.lsn) {
            return Ok(None);
        }
        for range in known.iter().filter(|it| it.rows.is_none()) {
            transaction(|| self.copy_range(table, remote, range.id))?;
            self.sync_slot.clear();
            server::flush_last_commit();
            crash_point::reached("after_range");
        }
        transaction(|| {
            Lock::Copy(table.id).take();
            let all = ranges::load(table)?;
            let rows = all.iter().map(|it| it.rows).sum::<Option<u64>>();
            let Some((first, rows)) = all.first().zip(rows) else {
                return Ok(None);
            };
            require_basis(table, remote, first)?;
            ranges::delete(table.id)?;
            errors::clear(self.subscription.id, table.id)?;
            let is_wanted = table.mark_copied(self.snapshot.lsn, rows)?;
            Ok(is_wanted.then_some(Copied { rows, conflicts: 0 }))
        })
    }

    fn copy_range(&mut self, table: &Table, remote: &PublishedTable, id: i64) -> Result<()> {
        if !Lock::Copy(id).try_take() || !table.is_in_state(TableState::Copying)? {
            return Ok(());
        }
        let Some(range) = ranges::load_one(id)?.filter(|it| it.rows.is_none()) else {
            return Ok(());
        };
        require_basis(table, remote, &range)?;
        let rows = self.as_copy(table, |sync, resolver| {
            let selection = Selection::Pages(range.pages);
            let insert = |_: &mut _, _: &AttrMap| Ok(Load::Insert);
            sync.load(table, remote, &selection, resolver, insert)
        })?;
        if !ranges::mark_copied(id, rows)? {
            return Err(no_longer_wanted(table));
        }
        Ok(())
    }
}

fn require_basis(table: &Table, remote: &PublishedTable, range: &Range) -> Result<()> {
    if range.basis == basis(table, remote)? {
        return Ok(());
    }
    Err(failure!(
        ERRCODE_T_R_SERIALIZATION_FAILURE,
        "The copy starts again by itself.",
        "table \"{}\" was emptied or rewritten here while it was copied",
        table.label()
    ))
}

/// `reason` is worded to follow "because".
pub(super) fn cannot_resume(table: &Table, reason: &str) -> Error {
    failure!(
        ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "The copy starts again by itself.",
        "the copy of table \"{}\" cannot resume, because {reason}",
        table.label()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_meet_and_share_the_pages_of_all_partitions() {
        let firsts = |files: &[u32], count| {
            let ranges = cut(files, count);
            assert!(ranges.windows(2).all(|it| it[0].end == Some(it[1].first)));
            assert_eq!(ranges.last().unwrap().end, None);
            ranges.iter().map(|it| it.first).collect::<Vec<_>>()
        };
        assert_eq!(firsts(&[100], 4), [0, 25, 50, 75]);
        assert_eq!(firsts(&[10, 10, 100], 4), [0, 10, 40, 70]);
        assert_eq!(firsts(&[2], 8), [0, 1]);
    }
}
