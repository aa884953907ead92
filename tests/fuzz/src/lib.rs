//! The parsers need no server, so they are built here from their own files.

#[path = "../../../src/ddl/bound.rs"]
pub mod bound;
#[path = "../../../src/cell.rs"]
pub mod cell;
#[path = "../../../src/lsn.rs"]
pub mod lsn;
#[allow(dead_code, reason = "the extension uses more of it than the parsers")]
#[path = "../../../src/protocol/mod.rs"]
pub mod protocol;
#[path = "../../../src/quote.rs"]
pub mod quote;
