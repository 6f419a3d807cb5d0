//! How long to wait: after failures, between polls, and until a limit.

use jiff::Timestamp;
use std::time::Duration;

/// Returns the pause after a failure, which doubles with each earlier failure in a row.
pub fn backoff(earlier_failures: u32, longest: Duration) -> Duration {
    (Duration::from_millis(50) * 2u32.pow(earlier_failures.min(16))).min(longest)
}

/// Polling that slows down as the wait drags on.
pub struct Poll {
    /// A pause is the time waited so far, divided by this.
    pub fraction: u32,
    pub millis: std::ops::RangeInclusive<u64>,
}

impl Poll {
    pub fn pause(&self, waited: Duration) -> Duration {
        let [shortest, longest] = [self.millis.start(), self.millis.end()].map(|millis| Duration::from_millis(*millis));
        (waited / self.fraction).clamp(shortest, longest)
    }
}

pub fn seconds(count: i32) -> Duration {
    Duration::from_secs(count.unsigned_abs().into())
}

/// Returns the time from one reading of a clock to a later one.
pub fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}

/// Returns how much is left of `limit` seconds, counted from `since`.
pub fn left(since: Timestamp, limit: i32, now: Timestamp) -> Duration {
    seconds(limit).saturating_sub(between(since, now))
}

/// Formats a duration in its two largest units, as kubectl shows an age.
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 if duration.subsec_millis() > 0 => format!("{:.1}s", duration.as_secs_f64()),
        s @ 0..120 => format!("{s}s"),
        s @ 120..3600 => format!("{}m{}s", s / 60, s % 60),
        s @ 3600..172_800 => format!("{}h{}m", s / 3600, s / 60 % 60),
        s => format!("{}d{}h", s / 86_400, s / 3600 % 24),
    }
}
