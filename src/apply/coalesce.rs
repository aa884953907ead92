//! Folds repeated updates of one row, within one local transaction, into one.
//!
//! A transaction cannot prune the row versions that it has itself replaced, so each update of a hot
//! row would be slower than the last. A row's first update is written at once, which shows that the
//! row exists and locks it. Only later ones wait here.

use std::hash::Hasher;

use rustc_hash::{FxHashMap, FxHasher};

use crate::cell::Cell;
use crate::pg::modify::Cells;

/// These are guesses, meant to keep the coalescer within the processor's cache.
const MOST_ROWS: usize = 4096;
const MOST_WAITING_BYTES: usize = 256 << 10;

pub struct UpdateCoalescer {
    key: Vec<usize>,
    width: usize,
    /// By the hash of the key: each row that was updated, and where its later update waits.
    seen: FxHashMap<u64, Option<usize>>,
    waiting: Vec<Cells>,
    bytes: usize,
}

impl UpdateCoalescer {
    /// For rows of `width` columns, which are found by those at the positions in `key`.
    pub fn new(key: &[usize], width: usize) -> Self {
        UpdateCoalescer {
            key: key.to_vec(),
            width,
            seen: FxHashMap::default(),
            waiting: Vec::new(),
            bytes: 0,
        }
    }

    #[inline]
    pub fn hash(&self, row: &Cells) -> u64 {
        let mut hasher = FxHasher::default();
        for &position in &self.key {
            if let Cell::Text(bytes) | Cell::Binary(bytes) = row.get(position) {
                hasher.write(bytes);
            }
        }
        hasher.finish()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.seen.len() >= MOST_ROWS || self.bytes >= MOST_WAITING_BYTES
    }

    #[inline]
    pub fn note_written(&mut self, hash: u64) {
        self.seen.entry(hash).or_insert(None);
    }

    /// Takes an update that leaves the key alone. False if the caller must write it.
    #[inline]
    pub fn absorb(&mut self, hash: u64, update: &Cells) -> bool {
        let Some(place) = self.seen.get_mut(&hash) else {
            return false;
        };
        let Some(at) = *place else {
            *place = Some(self.waiting.len());
            self.waiting.push(update.clone());
            self.bytes += update.size();
            return true;
        };
        let waiting = &mut self.waiting[at];
        // Two keys may share a hash.
        if self.key.iter().any(|&at| waiting.get(at) != update.get(at)) {
            return false;
        }
        self.bytes -= waiting.size();
        for position in 0..self.width {
            // A large value that this update did not send may have come with an earlier one.
            if update.get(position) != Cell::Unsent {
                waiting.set(position, update.get(position));
            }
        }
        self.bytes += waiting.size();
        true
    }

    /// Hands over the updates that wait, and forgets every row.
    #[inline]
    pub fn drain(&mut self) -> impl Iterator<Item = Cells> {
        self.seen.clear();
        self.bytes = 0;
        self.waiting.drain(..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `-` stands for a value that was not sent.
    fn row(values: [&str; 3]) -> Cells {
        let mut cells = Cells::new(3);
        for (position, value) in values.into_iter().enumerate().filter(|cell| cell.1 != "-") {
            cells.set(position, Cell::Text(value.as_bytes()));
        }
        cells
    }

    fn drained(coalescer: &mut UpdateCoalescer) -> Vec<String> {
        let show = |cell: Cell| match cell {
            Cell::Text(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            _ => "-".to_owned(),
        };
        let rows = coalescer.drain();
        rows.map(|cells| [0, 1, 2].map(|at| show(cells.get(at))).join(" "))
            .collect()
    }

    #[test]
    fn only_updates_after_a_rows_first_wait_and_they_merge() {
        let mut coalescer = UpdateCoalescer::new(&[0], 3);
        let hash = coalescer.hash(&row(["1", "-", "-"]));
        assert!(!coalescer.absorb(hash, &row(["1", "a", "-"])));
        coalescer.note_written(hash);
        assert!(coalescer.absorb(hash, &row(["1", "b", "large"])));
        assert!(coalescer.absorb(hash, &row(["1", "c", "-"])));
        assert_eq!(drained(&mut coalescer), ["1 c large"]);
        assert!(!coalescer.absorb(hash, &row(["1", "d", "-"])));
    }

    #[test]
    fn rows_whose_keys_share_a_hash_stay_apart() {
        let mut coalescer = UpdateCoalescer::new(&[0], 3);
        coalescer.note_written(7);
        assert!(coalescer.absorb(7, &row(["1", "a", "-"])));
        assert!(!coalescer.absorb(7, &row(["2", "b", "-"])));
        assert_eq!(drained(&mut coalescer), ["1 a -"]);
    }

    #[test]
    fn it_is_full_by_bytes_as_well_as_by_rows() {
        let mut coalescer = UpdateCoalescer::new(&[0], 3);
        coalescer.note_written(7);
        assert!(!coalescer.is_full());
        coalescer.absorb(7, &row(["1", &"x".repeat(MOST_WAITING_BYTES), "-"]));
        assert!(coalescer.is_full());
    }
}
