//! Safe wrappers around the server. Every `unsafe` block of the crate is in this folder, and every
//! difference between PostgreSQL's versions is in [`compat`].
//!
//! Three facts hold throughout, so the reasons given on single blocks do not repeat them. pgrx
//! refuses a call into the server from any thread but the main one. It turns the server's `longjmp`
//! into unwinding. And a backend has one thread, so the server's globals are ours to read and
//! write.

#![allow(unsafe_code)]

pub mod backend;
pub mod compat;
mod custom_sqlstate;
pub mod events;
pub mod json;
mod lsn;
mod memory;
pub mod modify;
pub mod origin;
mod plain;
pub mod report;
mod spi_results;
mod stand_ins;
mod sys;
pub mod text;
pub mod transaction;
pub mod user;
pub mod watch;
