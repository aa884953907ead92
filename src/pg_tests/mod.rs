//! Tests of the Rust API that run inside a server, each in a transaction that is rolled back.
//!
//! What needs a commit, a crash or a second session is in `tests/test_rust_api.py`, which calls the
//! functions of [`probes`].

#![allow(
    unsafe_code,
    missing_docs,
    clippy::undocumented_unsafe_blocks,
    reason = "what pgrx's macros make"
)]

mod closures;
mod keys;
mod origins;
mod probes;
mod rows;
mod writer;

use pgrx::Spi;

use crate::{RelationWriter, Result, Row, subtransaction};

fn run(sql: &str) {
    Spi::run(sql).unwrap();
}

/// The query's rows, each as `(1,a)`, sorted and joined by spaces.
fn show(query: &str) -> String {
    let sql = format!(
        "SELECT coalesce(string_agg(q::text, ' ' ORDER BY q::text), '') FROM ({query}) AS q"
    );
    Spi::get_one(&sql).unwrap().unwrap()
}

fn open(table: &str) -> RelationWriter {
    RelationWriter::open_by_name("public", table).unwrap()
}

fn users() -> RelationWriter {
    run("CREATE TABLE users (id int PRIMARY KEY, name text)");
    open("users")
}

fn user(writer: &RelationWriter, id: i32, name: &str) -> Row {
    let mut row = writer.new_row();
    row.set("id", id).unwrap().set("name", name).unwrap();
    row
}

/// The SQLSTATE with which `work` fails, whether it returns or raises the error.
fn failure<T>(work: impl FnOnce() -> Result<T>) -> String {
    subtransaction(|| work().map(drop))
        .expect_err("it succeeded")
        .sqlstate()
        .to_string()
}
