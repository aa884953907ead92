//! Pairing the provider's tables and columns with ours.

pub mod align;
pub mod remote;
