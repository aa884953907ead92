//! Named steps at which a test can kill the worker or the server. In any other build they are
//! nothing.

/// A test arms a step by writing `worker` or `server` to the file `crash_at_<step>` in the data
/// directory.
#[cfg(feature = "pg_test")]
pub fn reached(step: &str) {
    let file = format!("crash_at_{step}");
    if let Ok(victim) = std::fs::read_to_string(&file)
        && std::fs::remove_file(&file).is_ok()
    {
        if victim == "server" {
            crate::pg::backend::process::crash();
        }
        pgrx::ereport!(
            FATAL,
            pgrx::PgSqlErrorCode::ERRCODE_ADMIN_SHUTDOWN,
            format!("crash point {step}")
        );
    }
}

#[cfg(not(feature = "pg_test"))]
#[inline]
pub fn reached(_step: &str) {}
