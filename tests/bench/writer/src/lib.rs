//! The same single-row writes, through `RelationWriter` and through a prepared SPI statement.

#![allow(
    clippy::result_large_err,
    reason = "pgrx keeps a SQLSTATE only for its own report"
)]

use pg_inflow::RelationWriter;
use pgrx::pg_sys::panic::ErrorReport;
use pgrx::prelude::*;

pgrx::pg_module_magic!(name = c"writer_bench");

#[pg_extern]
fn through_writer(update: bool, count: i64) -> Result<(), ErrorReport> {
    let mut writer = RelationWriter::open_by_name("public", "t")?;
    let mut row = writer.new_row();
    for id in 0..count {
        row.clear();
        row.set(0, id)?
            .set(1, i32::from(update))?
            .set(2, "a note of ordinary length")?;
        if update {
            assert!(writer.update(&row, &row)?)
        } else {
            writer.insert(&row)?
        }
    }
    Ok(())
}

#[pg_extern]
fn through_spi(update: bool, count: i64) -> Result<(), pgrx::spi::Error> {
    let sql = if update {
        "UPDATE t SET n = $2, note = $3 WHERE id = $1"
    } else {
        "INSERT INTO t VALUES ($1, $2, $3)"
    };
    Spi::connect_mut(|client| {
        let statement = client.prepare_mut(sql, &pgrx::oids_of![i64, i32, String])?;
        for id in 0..count {
            client.update(
                &statement,
                None,
                &[
                    id.into(),
                    i32::from(update).into(),
                    "a note of ordinary length".into(),
                ],
            )?;
        }
        Ok(())
    })
}
