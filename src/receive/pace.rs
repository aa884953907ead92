//! How often to read the provider's socket, and how much. Plain Rust.
//!
//! The provider sends each message by itself, and waking for each costs both sides more than
//! applying it. So while we are behind, an empty socket is left to fill. What helps beyond that
//! depends on the kind of socket:
//!
//! - A Unix socket holds only a few hundred messages, and a full one stalls the provider. It is
//!   emptied often, far ahead of what is being applied, because the provider decodes a transaction
//!   in silence and then sends it in a burst.
//! - TCP holds far more, and while our side of it is full, the sender's kernel joins messages into
//!   large packets. Reading ahead would prevent that.
//! - Over loopback the sender also does the receiver's work for each packet, so keeping up with it
//!   can halve its speed. Its kernel holds megabytes there. So when we are far behind and yet often
//!   idle, we rest until our side has long been full. On a network that could stall the sender.

use std::ops::Range;
use std::time::Duration;

use crate::pg::backend::connection::Transport;

pub const FARTHEST_READ_AHEAD: usize = 4 << 20;
const TCP_READ_AHEAD: usize = 16 << 10;

/// Well short of what a Unix socket holds.
const MESSAGES_PER_READ: u32 = 100;
const PAUSES: Range<Duration> = Duration::from_micros(50)..Duration::from_micros(1000);

const REST: Duration = Duration::from_millis(100);
/// Each pause should be followed by this much. We rest when the provider has fallen short by that
/// much in all.
const BYTES_PER_PAUSE: usize = 64 << 10;
const TOLERATED_SHORTFALL: usize = 512 << 10;

pub struct Pace {
    transport: Transport,
    /// From one read to the next.
    pub pause: Duration,
    shortfall: usize,
}

impl Pace {
    pub fn new(transport: Transport) -> Self {
        Pace {
            transport,
            pause: if transport == Transport::Unix {
                PAUSES.start
            } else {
                PAUSES.end
            },
            shortfall: 0,
        }
    }

    /// In bytes.
    #[inline]
    pub fn read_ahead(&self) -> usize {
        if self.transport == Transport::Unix {
            FARTHEST_READ_AHEAD
        } else {
            TCP_READ_AHEAD
        }
    }

    /// The pause grows slowly and shrinks fast, since one that is too long does the greater harm.
    pub fn note_read(&mut self, messages: u32, bytes: usize) {
        self.shortfall = self.shortfall.saturating_sub(bytes);
        if self.transport == Transport::Unix {
            let factor = if messages > 2 * MESSAGES_PER_READ {
                0.7
            } else if messages > MESSAGES_PER_READ {
                0.97
            } else {
                1.03
            };
            self.pause = self.pause.mul_f32(factor).clamp(PAUSES.start, PAUSES.end);
        }
    }

    /// How long to leave an empty socket alone, from the last read.
    pub fn when_idle(&mut self, far_behind: bool) -> Duration {
        let may_rest = far_behind && self.transport == Transport::Loopback;
        self.shortfall = if may_rest {
            self.shortfall + BYTES_PER_PAUSE
        } else {
            0
        };
        if self.shortfall < TOLERATED_SHORTFALL {
            return self.pause;
        }
        self.shortfall = 0;
        REST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_follows_the_providers_rate() {
        let mut pace = Pace::new(Transport::Unix);
        for per_second in [200_000, 1_000_000, 400_000] {
            let messages = |pace: &Pace| (pace.pause * per_second).as_secs() as u32;
            (0..200).for_each(|_| pace.note_read(messages(&pace), 0));
            assert!(
                (90..=110).contains(&messages(&pace)),
                "{} at {per_second}",
                messages(&pace)
            );
        }
    }

    #[test]
    fn it_rests_only_over_loopback_while_far_behind_and_underfed() {
        let rests = |transport, far_behind, bytes| {
            let mut pace = Pace::new(transport);
            (0..100).any(|_| {
                pace.note_read(1, bytes);
                pace.when_idle(far_behind) == REST
            })
        };
        assert!(rests(Transport::Loopback, true, 1000));
        assert!(
            !rests(Transport::Loopback, false, 1000)
                && !rests(Transport::Loopback, true, BYTES_PER_PAUSE)
        );
        assert!(!rests(Transport::Network, true, 1000) && !rests(Transport::Unix, true, 1000));
    }
}
