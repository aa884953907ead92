//! Write a PostgreSQL replication subscriber, for any source, in safe Rust.
//!
//! This crate is the `pg_inflow` extension, and a library for other [pgrx] extensions. As a library
//! it brings no SQL objects, workers, settings or module symbols, and it hides the differences
//! between PostgreSQL 14 to 18.
//!
//! It is not on crates.io. With a clone of the repository in `/usr/local/src/pg_inflow`, this works as
//! it stands, and so does the URL that you cloned from:
//!
//! ```toml
//! [dependencies]
//! pg_inflow = { git = "file:///usr/local/src/pg_inflow", default-features = false }
//! pgrx = "=0.18.1"
//!
//! [features]
//! pg18 = ["pgrx/pg18", "pg_inflow/pg18"] # and so for each version
//! ```
//!
//! # A tour
//!
//! A subscriber does two things: it writes rows, and it remembers how far it has come. A
//! [`RelationWriter`] does the first, a [`ReplicationOrigin`] the second, and [`transaction`]
//! commits both together, so that each change is applied exactly once, whatever crashes.
//!
//! ```no_run
//! use pg_inflow::{Lsn, RelationWriter, ReplicationOrigin, Result, transaction};
//! use pgrx::datum::TimestampWithTimeZone;
//!
//! struct Change { position: Lsn, time: TimestampWithTimeZone, id: i32, name: String }
//! # fn changes_after(_: Lsn) -> Vec<Change> { Vec::new() }
//!
//! // In a background worker that is connected to a database:
//! fn follow() -> Result<()> {
//!     let session = transaction(|| ReplicationOrigin::find_or_create("shop")?.setup_session())?;
//!     for change in changes_after(session.progress()) {
//!         transaction(|| {
//!             session.set_transaction_origin(change.position, change.time)?;
//!             let mut users = RelationWriter::open_by_name("public", "users")?;
//!             let mut row = users.new_row();
//!             row.set("id", change.id)?.set("name", &change.name)?;
//!             match users.find(&row)? {
//!                 None => users.insert(&row),
//!                 Some(local) if local.commit_time() > Some(change.time) => Ok(()),
//!                 Some(local) => users.update_found(&local, &row).map(drop),
//!             }
//!         })?;
//!     }
//!     Ok(())
//! }
//! ```
//!
//! - A [`Row`] takes Rust values, and a [`ReplicatedRow`] the text or binary that a source sends.
//!   Both can be kept for as long as the table's [`Descriptor`] stays the same.
//! - A [`FoundRow`] says who wrote the local row, and when, which is what settling a conflict
//!   needs.
//! - [`Error`] says which failures are returned and which are raised. [`subtransaction`] tries a
//!   write and goes on.
//! - A [`ChangeStream`] gives the changes of a source that is PostgreSQL.
//! - [`worker_functions!`] exports a background worker's main function.
//!
//! The repository has two whole extensions built this way: `examples/json_feed` applies a file, and
//! `examples/row_history` follows a publication.

mod cell;
mod error;
mod lsn;
mod origin;
mod pg;
#[cfg_attr(not(feature = "extension"), allow(dead_code))]
mod protocol;
mod provider;
mod quote;
mod receive;
#[cfg_attr(not(feature = "extension"), allow(dead_code))]
mod rules;
mod writer;

#[cfg(feature = "extension")]
mod api;
#[cfg(feature = "extension")]
mod apply;
#[cfg(feature = "extension")]
mod catalog;
#[cfg(feature = "extension")]
mod crash_point;
#[cfg(feature = "extension")]
mod ddl;
#[cfg(feature = "extension")]
mod error_class;
#[cfg(feature = "extension")]
mod extension;
#[cfg(feature = "extension")]
mod inbox;
#[cfg(feature = "extension")]
mod mapping;
#[cfg(feature = "extension")]
mod migrate;
#[cfg(feature = "extension")]
mod problems;
#[cfg(feature = "extension")]
mod quarantine;
#[cfg(feature = "extension")]
mod relmap;
#[cfg(feature = "extension")]
mod sequences;
#[cfg(feature = "extension")]
mod settings;
#[cfg(feature = "extension")]
mod shmem;
#[cfg(feature = "extension")]
mod stream;
#[cfg(feature = "extension")]
mod tablesync;
#[cfg(feature = "extension")]
mod verify;
#[cfg(feature = "extension")]
mod worker;

pub use cell::Cell;
pub use error::{Error, Report, Result, SqlState};
pub use lsn::{Lsn, ParseLsnError};
pub use origin::{OriginSession, ReplicationOrigin};
#[doc(hidden)]
pub use pg::backend::entry::worker as run_exported_worker;
pub use pg::modify::{Authorship, Column, Descriptor, Outcome, Traits};
pub use pg::transaction::{prepared_transaction, subtransaction, transaction};
pub use protocol::pgoutput::Message;
pub use receive::{ChangeStream, StreamOptions};
pub use writer::{
    AsRow, ColumnRef, FoundRow, FromColumn, RelationWriter, ReplicatedRow, Row, ToColumn,
    WriterOptions,
};

/// The parts of a [`Message`].
pub mod pgoutput {
    pub use crate::pg::text::from_server as to_utf8;
    pub use crate::protocol::pgoutput::{
        Change, Column, End, Relation, RelationId, RelationIds, Remark, RowChange, SourceXact,
        Tuple, Xid,
    };
}

#[cfg(feature = "pg_test")]
mod pg_tests;

/// What pgrx's test runner asks of a crate.
#[cfg(all(test, feature = "pg_test"))]
mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        Vec::new()
    }
}
