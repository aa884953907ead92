//! The frames of a replication connection, which carry pgoutput's messages and our answers.

use super::reader::Reader;
use super::{Malformed, Micros};
use crate::lsn::Lsn;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// The frame's own positions are left out: they may be zero, so progress comes from commits.
    Data { sent_at: Micros, message: &'a [u8] },
    /// Every transaction that ended before `position` has been sent.
    Keepalive { position: Lsn, wants_reply: bool },
}

impl<'a> Frame<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(bytes);
        match reader.u8()? {
            b'w' => {
                reader.bytes(16)?;
                Ok(Frame::Data {
                    sent_at: reader.i64()?,
                    message: reader.0,
                })
            }
            b'k' => {
                let (position, _sent_at, wants_reply) =
                    (reader.lsn()?, reader.i64()?, reader.u8()? != 0);
                reader.finish()?;
                Ok(Frame::Keepalive {
                    position,
                    wants_reply,
                })
            }
            tag => Err(Malformed::UnknownTag { what: "frame", tag }),
        }
    }
}

/// What we tell the provider. It frees WAL up to `flushed`, for good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub received: Lsn,
    pub flushed: Lsn,
    pub applied: Lsn,
}

impl Status {
    pub fn encode(self, now: Micros, wants_reply: bool) -> [u8; 34] {
        let mut frame = [b'r'; 34];
        let fields = [
            self.received.into(),
            self.flushed.into(),
            self.applied.into(),
            now as u64,
        ];
        for (place, field) in frame[1..].chunks_exact_mut(8).zip(fields) {
            place.copy_from_slice(&field.to_be_bytes());
        }
        frame[33] = wants_reply.into();
        frame
    }
}
