//! What the extension needs of the server. The library takes only what a worker and its connection
//! to a provider need.

#![cfg_attr(not(feature = "extension"), allow(dead_code))]

mod cancel;
#[cfg(feature = "extension")]
pub mod change_encoder;
pub mod connection;
pub mod conninfo;
#[cfg(feature = "extension")]
pub mod copy_out;
#[cfg(feature = "extension")]
pub mod data_type;
#[cfg(feature = "extension")]
pub mod dependency;
#[cfg(feature = "extension")]
pub mod dsm;
pub mod entry;
#[cfg(feature = "extension")]
pub mod expression;
#[cfg(feature = "extension")]
pub mod fatal;
#[cfg(feature = "extension")]
pub mod function;
#[cfg(feature = "extension")]
pub mod hooks;
#[cfg(feature = "extension")]
pub mod lock;
pub mod log;
#[cfg(feature = "extension")]
pub mod new_objects;
pub mod process;
#[cfg(feature = "extension")]
pub mod program;
#[cfg(feature = "extension")]
pub mod queue;
#[cfg(feature = "extension")]
pub mod row_change;
pub mod server;
#[cfg(feature = "extension")]
pub mod shared_memory;
#[cfg(feature = "extension")]
pub mod snapshot;
pub mod spi;
#[cfg(feature = "extension")]
pub mod temp_files;
#[cfg(feature = "extension")]
pub mod trigger;
#[cfg(feature = "extension")]
pub mod untracked;
