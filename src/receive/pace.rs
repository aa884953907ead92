//! How long to leave the provider's socket alone between two reads.
//!
//! The walsender sends each message by itself, and waking for each costs both sides more than
//! applying it. But a socket may hold only a few hundred messages, and a full one stalls the
//! walsender. So the pause is steered towards a fixed number of messages for each read.

use std::time::Duration;

/// Well short of what a Unix socket holds.
const MESSAGES_PER_READ: u32 = 100;
/// The kernel's timers are not much finer than this.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
/// A guess at what is too short to be noticed as lag.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

pub struct Pace {
    pause: Duration,
    shortest: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Pace {
            pause: SHORTEST_PAUSE,
            shortest: SHORTEST_PAUSE,
        }
    }
}

impl Pace {
    /// A source that sends many messages at once fills no socket in the longest pause.
    pub fn for_bulk() -> Self {
        Pace {
            pause: LONGEST_PAUSE,
            shortest: LONGEST_PAUSE,
        }
    }

    #[inline]
    pub fn pause(&self) -> Duration {
        self.pause
    }

    /// The pause grows slowly and shrinks fast, since one that is too long does the greater harm.
    pub fn note_read(&mut self, messages: u32) {
        let factor = if messages > 2 * MESSAGES_PER_READ {
            0.7
        } else if messages > MESSAGES_PER_READ {
            0.97
        } else {
            1.03
        };
        self.pause = self
            .pause
            .mul_f32(factor)
            .clamp(self.shortest, LONGEST_PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_follows_the_providers_rate() {
        let mut pace = Pace::default();
        for per_second in [200_000, 1_000_000, 400_000] {
            let messages = |pace: &Pace| (pace.pause * per_second).as_secs() as u32;
            (0..200).for_each(|_| pace.note_read(messages(&pace)));
            let reached = messages(&pace);
            assert!((90..=110).contains(&reached), "{reached} at {per_second}");
        }
    }
}
