//! What only the extension needs of the server, and the library does not.

pub mod connection;
pub mod entry;
pub mod function;
pub mod hooks;
pub mod lock;
pub mod process;
pub mod queue;
pub mod server;
pub mod spi;
pub mod temp_file;
pub mod trigger;
