//! What only the extension needs of the server, and the library does not.

mod cancel;
pub mod connection;
pub mod dependency;
pub mod entry;
pub mod fatal;
pub mod function;
pub mod hooks;
pub mod lock;
pub mod log;
pub mod new_objects;
pub mod process;
pub mod queue;
pub mod server;
pub mod shared_memory;
pub mod snapshot;
pub mod spi;
pub mod temp_files;
pub mod trigger;
