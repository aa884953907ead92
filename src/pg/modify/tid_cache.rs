//! Where the rows of a table with no key were last seen, by the hash of their values.
//!
//! These are only hints. Each is checked against the row before it is used, and a miss falls back
//! to a scan, so they can be kept across transactions while others write to the table.

use std::cell::Cell;

/// Over all tables of a process. An entry takes 16 bytes, so this is 48 MB.
const MAX_ENTRIES: usize = 3 << 20;
const END: u32 = u32::MAX;

thread_local! {
    static ENTRIES: Cell<usize> = const { Cell::new(0) };
}

/// A row's block and offset.
pub type Tid = (u32, u16);

struct CachedTid {
    block: u32,
    offset: u16,
    /// Bits of the hash that the bucket does not imply, to pass over most other rows without
    /// fetching them.
    tag: u16,
    next: u32,
}

#[derive(Default)]
pub struct TidCache {
    /// The attributes that are hashed.
    pub attributes: Vec<usize>,
    /// Rows that only a scan found, since the hints were built.
    pub misses: u32,
    /// Some rows did not fit, so building again would not help.
    pub overflowed: bool,
    buckets: Vec<u32>,
    entries: Vec<CachedTid>,
    free: Vec<u32>,
}

impl TidCache {
    pub fn for_attributes(attributes: &[usize]) -> Self {
        let mut hints = TidCache::default();
        hints.attributes = attributes.to_vec();
        hints
    }

    pub fn is_built(&self) -> bool {
        !self.buckets.is_empty()
    }

    pub fn reset(&mut self, expected_rows: usize) {
        *self = TidCache::for_attributes(&self.attributes);
        self.buckets = vec![END; expected_rows.min(MAX_ENTRIES - ENTRIES.get()).max(64)];
    }

    /// The table has outgrown the buckets.
    pub fn is_crowded(&self) -> bool {
        !self.overflowed && self.entries.len() > 8 * self.buckets.len()
    }

    fn locate(&self, hash: u64) -> (usize, u16) {
        (
            (((hash >> 32) * self.buckets.len() as u64) >> 32) as usize,
            hash as u16,
        )
    }

    pub fn add(&mut self, hash: u64, (block, offset): Tid) {
        let (bucket, tag) = self.locate(hash);
        let entry = CachedTid {
            block,
            offset,
            tag,
            next: self.buckets[bucket],
        };
        if let Some(index) = self.free.pop() {
            self.entries[index as usize] = entry;
            self.buckets[bucket] = index;
        } else if ENTRIES.get() < MAX_ENTRIES {
            ENTRIES.set(ENTRIES.get() + 1);
            self.buckets[bucket] = self.entries.len() as u32;
            self.entries.push(entry);
        } else {
            self.overflowed = true;
        }
    }

    /// Removes and returns one place that may hold a row with this hash.
    pub fn take(&mut self, hash: u64) -> Option<Tid> {
        let (bucket, wanted) = self.locate(hash);
        let (mut previous, mut index) = (None, self.buckets[bucket]);
        while index != END {
            let CachedTid {
                block,
                offset,
                tag,
                next,
            } = self.entries[index as usize];
            if tag == wanted {
                *previous.map_or(&mut self.buckets[bucket], |at: u32| {
                    &mut self.entries[at as usize].next
                }) = next;
                self.free.push(index);
                return Some((block, offset));
            }
            (previous, index) = (Some(index), next);
        }
        None
    }
}

impl Drop for TidCache {
    fn drop(&mut self) {
        ENTRIES.set(ENTRIES.get() - self.entries.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_place_is_handed_out_once_and_its_room_is_used_again() {
        let mut hints = TidCache::default();
        hints.reset(10);
        for (hash, block) in [(7, 1), (8, 2), (7, 3)] {
            hints.add(hash, (block, 1));
        }
        assert_eq!(
            [hints.take(7), hints.take(7), hints.take(7)],
            [Some((3, 1)), Some((1, 1)), None]
        );
        hints.add(9, (4, 1));
        assert_eq!(
            (hints.take(8), hints.take(9), ENTRIES.get()),
            (Some((2, 1)), Some((4, 1)), 3)
        );
        drop(hints);
        assert_eq!(ENTRIES.get(), 0);
    }
}
