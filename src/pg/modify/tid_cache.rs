//! Where the rows of a table with no usable index were last seen, by the hash of their values.
//!
//! A cached TID is checked against the row before it is used, and a miss falls back to a scan. So a
//! cache can be kept across transactions while others write to the table.

use std::cell::Cell;
use std::collections::BTreeSet;

/// An entry has 12 bytes, and a B-tree's nodes are at worst half full.
const ENTRY_BYTES: usize = 24;

/// A build costs a few scans, so it is worth repeating only once that many scans have been needed.
const MISSES_BEFORE_REBUILD: u32 = 4;

thread_local! {
    /// Over all tables of the process, which share one limit.
    static ENTRIES: Cell<usize> = const { Cell::new(0) };
}

/// A row's block and offset.
pub type Tid = (u32, u16);

#[derive(Default)]
pub struct TidCache {
    /// The attributes that are hashed.
    attributes: Vec<usize>,
    /// Ordered by hash, so that rows with equal values lie side by side.
    entries: BTreeSet<(u32, Tid)>,
    built: bool,
    /// Rows that only a scan found, since the last build.
    misses: u32,
    /// Some rows did not fit, so building again would not help.
    overflowed: bool,
}

impl TidCache {
    /// Forgets everything if it was made for other attributes.
    pub fn use_attributes(&mut self, attributes: impl Iterator<Item = usize> + Clone) {
        if !self.attributes.iter().copied().eq(attributes.clone()) {
            *self = TidCache::default();
            self.attributes = attributes.collect();
        }
    }

    pub fn is_built(&self) -> bool {
        self.built
    }

    /// A table that is searched only once is not worth a build.
    pub fn needs_build(&self) -> bool {
        let tolerated = if self.built { MISSES_BEFORE_REBUILD } else { 1 };
        !self.overflowed && self.misses >= tolerated
    }

    pub fn note_miss(&mut self) {
        self.misses = self.misses.saturating_add(1);
    }

    pub fn begin_build(&mut self) {
        ENTRIES.set(ENTRIES.get() - self.entries.len());
        self.entries.clear();
        self.built = true;
        self.misses = 0;
    }

    /// Returns false if the process's caches together have reached `most_bytes`.
    pub fn add(&mut self, hash: u32, tid: Tid, most_bytes: usize) -> bool {
        if ENTRIES.get() >= most_bytes / ENTRY_BYTES {
            self.overflowed = true;
            return false;
        }
        if self.entries.insert((hash, tid)) {
            ENTRIES.set(ENTRIES.get() + 1);
        }
        true
    }

    /// Removes and returns one TID that may hold a row with this hash.
    pub fn take(&mut self, hash: u32) -> Option<Tid> {
        let same_hash = (hash, (0, 0))..=(hash, (u32::MAX, u16::MAX));
        let (_, tid) = self.entries.extract_if(same_hash, |_| true).next()?;
        ENTRIES.set(ENTRIES.get() - 1);
        Some(tid)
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

    const ROOM_FOR_THREE: usize = 3 * ENTRY_BYTES;

    #[test]
    fn each_tid_is_handed_out_once() {
        let mut cache = TidCache::default();
        for (hash, block) in [(7, 1), (8, 2), (7, 3)] {
            assert!(cache.add(hash, (block, 1), ROOM_FOR_THREE));
        }
        assert_eq!(
            [cache.take(7), cache.take(7), cache.take(7), cache.take(8)],
            [Some((1, 1)), Some((3, 1)), None, Some((2, 1))]
        );
    }

    #[test]
    fn caches_share_the_limit_and_give_their_room_back() {
        let (mut first, mut second) = (TidCache::default(), TidCache::default());
        assert!((0..3).all(|hash| first.add(hash, (1, 1), ROOM_FOR_THREE)));
        assert!(!second.add(9, (1, 1), ROOM_FOR_THREE));
        first.take(0);
        assert!(second.add(9, (1, 1), ROOM_FOR_THREE));
        drop((first, second));
        assert_eq!(ENTRIES.get(), 0);
    }
}
