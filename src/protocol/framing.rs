//! A run of pgoutput messages, each after its 32-bit big-endian length. This is how we keep
//! messages for later, in memory and in tables, so it is part of the stored format.

use super::Malformed;
use super::reader::Reader;

pub const LENGTH_BYTES: usize = size_of::<u32>();

pub fn append(framed: &mut Vec<u8>, message: &[u8]) {
    framed.extend_from_slice(&(message.len() as u32).to_be_bytes());
    framed.extend_from_slice(message);
}

pub fn messages(framed: &[u8]) -> impl Iterator<Item = Result<&[u8], Malformed>> {
    let mut reader = Reader(framed);
    std::iter::from_fn(move || {
        (!reader.0.is_empty()).then(|| reader.counted().inspect_err(|_| reader.0 = &[]))
    })
}
