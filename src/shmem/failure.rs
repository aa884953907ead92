//! An error or a finding of a process that cannot write it to the catalog.

use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU8, Ordering::SeqCst};

use super::MEMORY;
use crate::error::{Report, SqlState};
use crate::pg::backend::server;

/// Room for a message or a hint with a few names in it. A longer one is cut, and is whole in the
/// log.
const TEXT_BYTES: usize = 320;

/// UTF-8, filled up with zeros.
struct Text([AtomicU8; TEXT_BYTES]);

impl Default for Text {
    fn default() -> Self {
        Text(std::array::from_fn(|_| AtomicU8::new(0)))
    }
}

impl Text {
    fn set(&self, text: &str) {
        let mut bytes = text[..text.floor_char_boundary(TEXT_BYTES)].bytes();
        for place in &self.0 {
            place.store(bytes.next().unwrap_or(0), SeqCst);
        }
    }

    fn get(&self) -> String {
        let bytes = self.0.iter().map(|place| place.load(SeqCst));
        let bytes: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

#[derive(Default)]
pub struct FailureSlot {
    /// In microseconds since 2000, or 0 while there is no failure.
    occurred_at: AtomicI64,
    sqlstate: AtomicI32,
    message: Text,
    hint: Text,
}

impl FailureSlot {
    pub fn set(&self, report: &Report) {
        MEMORY.exclusively(|| {
            self.sqlstate.store(report.sqlstate.pack(), SeqCst);
            self.message.set(&report.message);
            self.hint.set(report.hint.as_deref().unwrap_or_default());
            self.occurred_at.store(server::now(), SeqCst);
        });
    }

    pub fn clear(&self) {
        self.occurred_at.store(0, SeqCst);
    }

    /// The error, and its time in microseconds since 2000.
    pub fn get(&self) -> Option<(Report, i64)> {
        MEMORY.exclusively(|| {
            let occurred_at = Some(self.occurred_at.load(SeqCst)).filter(|&time| time != 0)?;
            let sqlstate = SqlState::unpack(self.sqlstate.load(SeqCst));
            let report = Report::new(sqlstate, self.message.get()).hint(self.hint.get());
            Some((report, occurred_at))
        })
    }
}
