//! Guesses where the next row is, while rows are being found in the order in which they are stored.
//! Plain Rust.
//!
//! A statement that changes many rows mostly meets them in that order on the provider, and they
//! were stored here as they were there. A guess is checked against the row, so a wrong one costs
//! only a look at a page that is at hand.

use super::tid_cache::Tid;

#[derive(Clone, Copy, Default)]
pub struct NextTidGuess {
    last: Option<Tid>,
    in_order: bool,
}

impl NextTidGuess {
    /// Always in the block of the last row, which is known to exist.
    #[inline]
    pub fn guess(self) -> Option<Tid> {
        self.last
            .filter(|_| self.in_order)
            .map(|(block, offset)| (block, offset + 1))
    }

    #[inline]
    pub fn note_found(&mut self, tid: Tid) {
        self.in_order = self
            .last
            .is_some_and(|last| tid == (last.0, last.1 + 1) || tid.0 == last.0 + 1);
        self.last = Some(tid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess_after(tids: &[Tid]) -> Option<Tid> {
        let mut next = NextTidGuess::default();
        tids.iter().for_each(|&tid| next.note_found(tid));
        next.guess()
    }

    #[test]
    fn it_guesses_only_while_rows_come_in_order() {
        assert_eq!(guess_after(&[(4, 7)]), None);
        assert_eq!(guess_after(&[(4, 7), (4, 8)]), Some((4, 9)));
        assert_eq!(guess_after(&[(4, 7), (4, 8), (5, 1)]), Some((5, 2)));
        assert_eq!(guess_after(&[(4, 7), (4, 8), (9, 3)]), None);
    }
}
