//! Writing one table through the executor. [`Session`] is the safe front of this folder.
//!
//! ```text
//! session       which executor is valid at this level of the transaction, and who may do what
//! executor/     one change: convert, route, find, write
//! result_rel    one physical table: its indexes, triggers and queued rows
//! tuple_search  finding a row in one physical table
//! rel_info      what is known about a table across transactions
//! relcache      single questions about a table or an index
//! ```

#[cfg(feature = "extension")]
mod btree_leaf;
mod bulk;
mod cells;
mod convert;
mod deferred_indexes;
mod descriptor;
mod duplicates;
mod entries;
mod executor;
mod hidden_indexes;
mod index_scan;
mod next_tid;
mod own_versions;
mod purity;
mod rel_info;
mod relcache;
mod result_rel;
mod row_locks;
mod session;
mod stored;
mod tid_cache;
mod truncate;
mod tuple_search;

pub use bulk::Rows;
pub use cells::Cells;
pub use descriptor::{Column, Descriptor};
#[cfg(feature = "extension")]
pub use executor::prefetch::Pages;
pub use executor::{Key, Locator, Modification, Options, Outcome};
pub use rel_info::Traits;
#[cfg(feature = "extension")]
pub use rel_info::replica_traits;
pub use relcache::find_by_name;
pub(super) use result_rel::value_of;
pub use session::Session;
pub(super) use session::{close_dropped_writers, has_waiting_rows};
pub(super) use stored::text_form;
pub use stored::{Authorship, StoredRow};
pub use truncate::truncate;
pub use tuple_search::KeyKind;
