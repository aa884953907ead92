//! Pairing the provider's tables and columns with ours, as PostgreSQL's `logical/relation.c` does
//! for the built-in subscriber.

mod align;
mod attr_map;
mod held;
mod kin;
mod local;
mod map;
mod ownership;
mod pairing;
mod published;
mod remote;
mod source;

pub use attr_map::AttrMap;
pub use held::{first_held, require_none_held};
pub use kin::{FedBefore, Kin};
pub use local::{
    as_replica, as_writer, as_writer_of, has_only_inbox_triggers, map_published, open_table,
    validate_table, writer_options,
};
pub use map::{RelMap, RelMapEntry};
pub use ownership::ExtraRows;
pub use pairing::{Pairing, SubscribedTables, ambiguity};
pub use published::{pair, pair_by_local_name};
pub use remote::{RemoteColumn, RemoteRelation};
pub use source::{delete_rows, has_no_rows, source_condition, source_of};
