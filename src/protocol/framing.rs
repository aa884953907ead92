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

/// No message of pgoutput has this tag.
const INDEXED: u8 = b'#';

/// Appends a change with its place in its transaction, since the changes around it may not be stored.
/// One that has a place keeps it.
pub fn append_change(framed: &mut Vec<u8>, index: u64, message: &[u8]) {
    let (stored, message) = without_index(message);
    let index = stored.unwrap_or(index).to_be_bytes();
    append(framed, &[&[INDEXED][..], &index, message].concat());
}

/// The place that a change was stored with, if any, and the message as the provider sent it.
#[inline]
pub fn without_index(message: &[u8]) -> (Option<u64>, &[u8]) {
    match message.split_first_chunk::<9>() {
        Some((&[INDEXED, index @ ..], rest)) => (Some(u64::from_be_bytes(index)), rest),
        _ => (None, message),
    }
}

/// Nor has any this one. It stands before a row whose computed values are missing.
pub const PENDING: u8 = b'?';

/// The row itself is to follow. `plan` says how to compute its values from `original`.
pub fn begin_pending(message: &mut Vec<u8>, plan: u32, original: &[u8]) {
    message.push(PENDING);
    message.extend(plan.to_be_bytes());
    append(message, original);
}

/// The plan, the original and the row of a message that is pending.
#[inline]
pub fn pending(message: &[u8]) -> Option<(u32, &[u8], &[u8])> {
    let mut reader = Reader(without_index(message).1.strip_prefix(&[PENDING])?);
    Some((reader.u32().ok()?, reader.counted().ok()?, reader.0))
}

/// Without all that we put before it.
#[inline]
pub fn bare(message: &[u8]) -> &[u8] {
    match message.first() {
        Some(&(INDEXED | PENDING)) => pending(message).map_or(without_index(message).1, |it| it.2),
        _ => message,
    }
}
