//! A role that one process holds at a time.

use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use crate::pg::backend::process::{self, Pid};

/// Holds 0 while it is free.
#[derive(Default)]
pub(super) struct PidSlot(AtomicI32);

impl PidSlot {
    pub(super) fn pid(&self) -> Option<Pid> {
        Some(self.0.load(SeqCst)).filter(|&pid| pid != 0)
    }

    /// False if another process has it.
    pub(super) fn claim(&self) -> bool {
        let own = process::own_pid();
        self.0.compare_exchange(0, own, SeqCst, SeqCst).is_ok()
    }

    /// Does nothing unless this process has it.
    pub(super) fn release(&self) {
        let own = process::own_pid();
        let _ = self.0.compare_exchange(own, 0, SeqCst, SeqCst);
    }

    pub(super) fn wake(&self) {
        if let Some(pid) = self.pid() {
            process::wake(pid);
        }
    }
}
