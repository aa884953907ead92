//! Turning the stream into local transactions. [`ApplyLoop`] mirrors `LogicalRepApplyLoop`.
//!
//! | File | Takes |
//! |---|---|
//! | `apply_loop` | each message that begins something, and what follows a commit |
//! | `group` | ordinary transactions, applied as they arrive and committed together |
//! | `parallel` | ordinary transactions that share nothing, applied by several processes |
//! | `spooled` | those that must be seen whole first: streamed, skipped, suspected or held |
//! | `two_phase` | prepared transactions |
//! | `hand_over` | a copied table's backlog |
//! | `schema` | looks at the provider's catalog, and changes that no longer fit |
//! | `format`, `lock_waits`, `prefetch` | the choice of text or binary, waits for locks, and reading ahead |
//! | `recovery` | the decision after an error |

mod apply_loop;
mod format;
mod group;
mod hand_over;
mod lock_waits;
mod parallel;
mod prefetch;
mod recovery;
mod schema;
mod spooled;
mod two_phase;

pub use apply_loop::{ApplyLoop, Halt, Step};
pub use parallel::{await_departure, serve};
pub use recovery::RetryState;
