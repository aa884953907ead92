//! Receiving the provider's changes.

pub mod feedback;
mod pace;
pub mod spool;
pub mod walsender;
