//! Running a program as a child of this process.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use super::process;

/// Ends the program if an error or a cancel unwinds past it.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            // SAFETY: the child has not been waited for, so the id is still its own. Unlike
            // `Child::kill`, this signal lets it cancel its queries and end its own children.
            unsafe { libc::kill(self.0.id() as libc::pid_t, libc::SIGTERM) };
            let _ = self.0.wait();
        }
    }
}

/// `None` if it was ended at the deadline. It also ends when this process does.
pub fn run(command: &mut Command, deadline: Option<Instant>) -> io::Result<Option<ExitStatus>> {
    // SAFETY: the closure makes one system call, which is allowed between `fork` and `exec`.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM);
            Ok(())
        });
    }
    let (mut child, since) = (Running(command.spawn()?), Instant::now());
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        if let Some(status) = child.0.try_wait()? {
            return Ok(Some(status));
        }
        let pause =
            (since.elapsed() / 50).clamp(Duration::from_millis(2), Duration::from_millis(100));
        process::wait(pause, None);
    }
    Ok(None)
}
