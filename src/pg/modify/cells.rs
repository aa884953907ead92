//! A row's values in one buffer that is used again for the next row.

use crate::cell::Cell;

/// A buffer that one large row has grown is not kept for the small ones that follow.
const KEPT_BYTES: usize = 256 << 10;
/// A new buffer would otherwise grow at nearly every value of its first row.
const LEAST_ROOM: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Unsent,
    Null,
    Text,
    /// Text that was written under `EXACT_TEXT`, and must be read under it.
    ExactText,
    Binary,
    /// A `jsonb` as the server stores it. Only [`Jsonb`](crate::pg::json::Jsonb) makes one, so it
    /// is sound.
    #[cfg_attr(not(feature = "extension"), allow(dead_code))]
    Jsonb,
}

#[derive(Clone, Copy, Debug)]
struct Span {
    form: Form,
    start: usize,
    end: usize,
}

const UNSENT: Span = Span {
    form: Form::Unsent,
    start: 0,
    end: 0,
};

#[derive(Clone, Debug)]
pub struct Cells {
    /// Each value is followed by a zero, which input functions need.
    bytes: Vec<u8>,
    spans: Vec<Span>,
}

impl Cells {
    pub fn new(width: usize) -> Self {
        Cells {
            bytes: Vec::new(),
            spans: vec![UNSENT; width],
        }
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
        self.spans.fill(UNSENT);
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    #[cfg(feature = "pg_test")]
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    #[inline]
    pub fn set(&mut self, position: usize, cell: Cell) {
        match cell {
            Cell::Unsent => self.spans[position] = UNSENT,
            Cell::Null => {
                self.spans[position] = Span {
                    form: Form::Null,
                    ..UNSENT
                }
            }
            Cell::Text(bytes) => self.store(position, Form::Text, bytes),
            Cell::Binary(bytes) => self.store(position, Form::Binary, bytes),
        }
    }

    pub(super) fn set_exact_text(&mut self, position: usize, bytes: &[u8]) {
        self.store(position, Form::ExactText, bytes);
    }

    #[cfg(feature = "extension")]
    pub fn set_jsonb(&mut self, position: usize, value: &crate::pg::json::Jsonb) {
        self.store(position, Form::Jsonb, value.bytes());
    }

    #[inline]
    fn store(&mut self, position: usize, form: Form, bytes: &[u8]) {
        // Setting one column again and again must not grow the buffer.
        let old = self.spans[position];
        let start = if old.end > old.start && bytes.len() <= old.end - old.start {
            self.bytes[old.start..][..bytes.len()].copy_from_slice(bytes);
            self.bytes[old.start + bytes.len()] = 0;
            old.start
        } else {
            if self.bytes.len() > KEPT_BYTES && !matches!(old.form, Form::Unsent | Form::Null) {
                self.compact();
            }
            if self.bytes.capacity() == 0 {
                self.bytes.reserve((bytes.len() + 1).max(LEAST_ROOM));
            }
            self.bytes.extend_from_slice(bytes);
            self.bytes.push(0);
            self.bytes.len() - bytes.len() - 1
        };
        self.spans[position] = Span {
            form,
            start,
            end: start + bytes.len(),
        };
    }

    #[cold]
    fn compact(&mut self) {
        let old = std::mem::take(&mut self.bytes);
        for span in self
            .spans
            .iter_mut()
            .filter(|span| !matches!(span.form, Form::Unsent | Form::Null))
        {
            let start = self.bytes.len();
            self.bytes.extend_from_slice(&old[span.start..=span.end]);
            (span.start, span.end) = (start, self.bytes.len() - 1);
        }
    }

    pub fn get(&self, position: usize) -> Cell<'_> {
        match self.raw(position) {
            (Form::Unsent | Form::Jsonb, _) => Cell::Unsent,
            (Form::Null, _) => Cell::Null,
            (Form::Text | Form::ExactText, bytes) => Cell::Text(bytes),
            (Form::Binary, bytes) => Cell::Binary(bytes),
        }
    }

    /// A value's form and bytes, and for one that has bytes, a pointer to them that also covers the
    /// zero after them.
    #[inline]
    pub(super) fn terminated(&self, position: usize) -> (Form, &[u8], *const u8) {
        let (form, bytes) = self.raw(position);
        (
            form,
            bytes,
            self.bytes[self.spans[position].start..].as_ptr(),
        )
    }

    #[inline]
    fn raw(&self, position: usize) -> (Form, &[u8]) {
        let Span { form, start, end } = self.spans[position];
        (form, &self.bytes[start..end])
    }

    #[inline]
    pub(super) fn is_sent(&self, position: usize) -> bool {
        self.spans[position].form != Form::Unsent
    }
}
