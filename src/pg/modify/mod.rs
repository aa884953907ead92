//! Writing one table through the executor. [`Session`] is the safe front of this folder.
//!
//! ```text
//! session    which executor is valid at this level of the transaction, and who may do what
//! executor/  one change: convert, route, find, write
//! leaf       one physical table: its indexes, triggers and queued rows
//! ```

mod bulk;
mod cells;
mod convert;
mod descriptor;
mod entries;
mod executor;
mod next_tid;
mod purity;
mod rel_info;
mod result_rel;
mod session;
mod stored;
mod tid_cache;
mod tuple_search;

pub use bulk::truncate;
pub use cells::Cells;
pub use descriptor::{Column, Descriptor};
pub use executor::{Locator, Modification, Options, Outcome};
pub use rel_info::{Traits, find_by_name};
pub use session::Session;
pub use stored::{Authorship, StoredRow};
#[cfg(feature = "extension")]
pub(super) use {rel_info::key_index, result_rel::value_of, stored::text_form};
