//! From the provider's changes to local rows. The stream, a spooled transaction, a backlog and a
//! replay of the quarantine all come this way.
//!
//! ```text
//! Applier ─► LocalXact ─► OpenTable ─► RelationWriter
//!               │            └─► Resolver, where the local rows disagree
//!               └─► Backlogs, for a table that is being copied
//! ```

mod applier;
mod authors;
mod backlog;
mod backlog_cursor;
mod coalesce;
mod conflict;
mod counts;
mod deferred;
mod error;
mod handler;
pub mod keys;
mod local_xact;
mod open_table;
mod policy;
mod schema_doubt;
mod table_batches;
mod truncate;
mod two_way;
pub mod unique_order;
mod user_code;
pub mod write_set;
mod writers;

pub use applier::{Applier, ApplyMode, Scope};
pub use authors::Authors;
pub use backlog_cursor::BacklogCursor;
pub use conflict::Resolver;
pub use counts::Counts;
pub use error::{ApplyError, Failure};
pub use local_xact::LocalXact;
pub use user_code::{TableCode, UserCode};

pub use crate::receive::timestamp;
