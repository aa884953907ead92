//! Folds repeated updates of one row, within one local transaction, into one.
//!
//! A row's first update is written at once, which shows that the row exists and locks it. Only
//! later ones wait here.

use std::hash::Hasher;

use rustc_hash::{FxHashMap, FxHasher};

use crate::cell::Cell;
use crate::error::{Result, failure};
use crate::writer::{RelationWriter, ReplicatedRow};

const MOST_ROWS: usize = 4096;
const MOST_WAITING_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct UpdateCoalescer {
    /// By the hash of the key: each row that was updated, and where its later update waits.
    seen: FxHashMap<u64, Option<usize>>,
    /// The first `waiting` are in use; the others keep their memory for later.
    rows: Vec<ReplicatedRow>,
    waiting: usize,
    bytes: usize,
}

impl UpdateCoalescer {
    #[inline]
    pub fn hash(row: &ReplicatedRow) -> u64 {
        let mut hasher = FxHasher::default();
        for &position in row.descriptor().key() {
            if let Cell::Text(bytes) | Cell::Binary(bytes) = row.cells.get(position) {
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
    pub fn absorb(&mut self, hash: u64, update: &ReplicatedRow) -> bool {
        let Some(place) = self.seen.get_mut(&hash) else {
            return false;
        };
        let descriptor = update.descriptor();
        let at = *place.get_or_insert_with(|| {
            match self.rows.get_mut(self.waiting) {
                Some(spare) => spare.clear(),
                None => self.rows.push(ReplicatedRow::new(descriptor)),
            }
            self.waiting += 1;
            self.waiting - 1
        });
        let waiting = &mut self.rows[at].cells;
        let differs = |&position: &usize| {
            ![Cell::Unsent, update.cells.get(position)].contains(&waiting.get(position))
        };
        if descriptor.key().iter().any(differs) {
            return false;
        }
        self.bytes -= waiting.size();
        for position in 0..descriptor.columns().len() {
            match update.cells.get(position) {
                Cell::Unsent => {}
                cell => waiting.set(position, cell),
            }
        }
        self.bytes += waiting.size();
        true
    }

    /// Writes what waits, and forgets every row.
    #[inline]
    pub fn flush(&mut self, writer: &mut RelationWriter) -> Result<()> {
        for row in &self.rows[..self.waiting] {
            if !writer.update(row, row)? {
                let hint = "The transactions are applied again, one by one.";
                return Err(failure!(
                    ERRCODE_T_R_SERIALIZATION_FAILURE,
                    hint,
                    "the row of a folded update is missing"
                ));
            }
        }
        self.seen.clear();
        (self.waiting, self.bytes) = (0, 0);
        Ok(())
    }
}
