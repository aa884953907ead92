//! Turning the stream into local transactions.

pub mod apply_loop;
mod spooled;
