//! Making local tables like the provider's, and keeping them so.
//!
//! All DDL is built from names and numbers that we quote, and from types that we look up here. None
//! of it is SQL that the provider wrote.
//!
//! | File | Job |
//! |---|---|
//! | `plan/` | decides, with no server, what each difference calls for |
//! | `follow` | one look at the provider's catalog, and the order of the work |
//! | `names`, `columns`, `parents`, `partitions`, `repartitioned`, `types` | the parts of that work |
//! | `attachment`, `default_partition`, `own_rows` | what `partitions` needs to attach a table and lose no row |
//! | `remap` | what a new mapping calls for |
//! | `owed` | what has to wait for a table's rows |
//! | `local`, `run`, `dependents` | reading our catalog, running a plan, and the views in its way |
//! | `bound` | reading a partition's bound |
//! | `create`, `publication_sync`, `diff` | `create_tables`, a refresh, and `schema_diff` |

mod attachment;
mod bound;
mod columns;
mod create;
pub mod default_partition;
mod dependents;
pub mod diff;
pub mod follow;
pub mod gaps;
mod local;
mod names;
pub mod owed;
mod own_rows;
mod parents;
mod partitions;
mod plan;
pub mod publication_sync;
pub mod remap;
mod remapped_table;
mod repartitioned;
mod run;
mod types;
