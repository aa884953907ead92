//! The ranges of a table that is copied range by range. `tablesync/ranges.rs` says how.

use serde::Deserialize;

use super::tables::Table;
use super::{first, new_id, query, run};
use crate::error::Result;
use crate::lsn::Lsn;
use crate::provider::copy::Pages;

#[derive(Deserialize)]
pub struct Range {
    pub id: i64,
    #[serde(flatten)]
    pub pages: Pages,
    /// What the pages' numbers and the copied rows depend on, on both sides.
    pub basis: String,
    /// The same for all ranges of a table. Those that are copied hold the commits before this.
    pub position: Lsn,
    /// How many rows it had, once it is copied.
    pub rows: Option<u64>,
}

const SELECT: &str =
    "SELECT id, first_page AS first, end_page AS end, basis, position, rows FROM inflow.copy_range";

pub fn load(table: &Table) -> Result<Vec<Range>> {
    query(
        &format!("{SELECT} WHERE table_id = $1 ORDER BY first_page"),
        &[&table.id],
    )
}

pub fn load_one(id: i64) -> Result<Option<Range>> {
    first(&format!("{SELECT} WHERE id = $1"), &[&id])
}

/// The ids of the subscription's tables that have ranges.
pub fn split_tables(subscription: i64) -> Result<Vec<i64>> {
    let sql = "SELECT id FROM inflow.subscription_table
               WHERE subscription_id = $1 AND id IN (SELECT table_id FROM inflow.copy_range)";
    query(sql, &[&subscription])
}

/// Any later copy of the table has to replace the rows that these bring. False if the table is no
/// longer to be copied.
pub fn insert(table: &Table, ranges: &[Pages], basis: &str, position: Lsn) -> Result<bool> {
    let sql = "UPDATE inflow.subscription_table SET replace_rows = true WHERE id = $1 AND state = 'copying'";
    if run(sql, &[&table.id])? == 0 {
        return Ok(false);
    }
    for pages in ranges {
        let (first, end) = (i64::from(pages.first), pages.end.map(i64::from));
        run(
            "INSERT INTO inflow.copy_range VALUES ($1, $2, $3, $4, $5, $6)",
            &[&new_id(), &table.id, &first, &end, &basis, &position],
        )?;
    }
    Ok(true)
}

/// False if it is gone.
pub fn mark_copied(id: i64, rows: u64) -> Result<bool> {
    let sql = "UPDATE inflow.copy_range SET rows = $2 WHERE id = $1";
    Ok(run(sql, &[&id, &(rows as i64)])? == 1)
}

/// False if they are gone.
pub fn move_to(table: &Table, position: Lsn) -> Result<bool> {
    let sql = "UPDATE inflow.copy_range SET position = $2 WHERE table_id = $1";
    Ok(run(sql, &[&table.id, &position])? > 0)
}

pub fn delete(table_id: i64) -> Result<()> {
    run(
        "DELETE FROM inflow.copy_range WHERE table_id = $1",
        &[&table_id],
    )
    .map(drop)
}
