//! Making local tables like the provider's, and keeping them so.
//!
//! All DDL is built from names and numbers that we quote, and from types that we look up here. None
//! of it is SQL that the provider wrote.

mod bound;
pub mod create;
pub mod follow;
mod local;
pub mod publication_sync;
mod types;
