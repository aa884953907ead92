//! The provider's wire formats, as plain Rust over borrowed bytes. Nothing here touches the server.

pub mod copy;
pub mod encode;
pub mod frame;
pub mod framing;
pub mod pgoutput;
mod reader;

/// Bytes that do not follow the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the message ends early")]
    Truncated,
    #[error("the message has bytes left over")]
    TrailingBytes,
    #[error("unknown {what} {tag:#04x}")]
    UnknownTag { what: &'static str, tag: u8 },
    #[error("{0}")]
    Invalid(&'static str),
}

/// Microseconds since 2000-01-01 UTC, on the provider's clock.
pub type Micros = i64;

#[cfg(test)]
mod tests;
