//! A stage's screenshots: each frame is a file, and the output `screenshots` is their index.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub const MOST_FRAMES: usize = 200;

/// A PNG that sandpool has made from the screen's pixels.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Frame {
    pub time: Timestamp,
    pub sha256: String,
    pub bytes: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Index {
    pub frames: Vec<Frame>,
}

/// Returns whether a frame is to be added to those that are stored. One place is reserved for the last frame.
pub fn is_wanted(stored: &[Frame], sha256: &str, is_last: bool) -> bool {
    stored.len() + usize::from(!is_last) < MOST_FRAMES && stored.last().is_none_or(|latest| latest.sha256 != sha256)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_changed_frame_is_kept_and_there_is_always_room_for_the_last() {
        let stored = |count| vec![Frame { time: Timestamp::UNIX_EPOCH, sha256: "old".into(), bytes: 1 }; count];
        for (count, sha256, is_last, wanted) in [
            (0, "old", false, true),
            (1, "old", true, false),
            (198, "new", false, true),
            (199, "new", false, false),
            (199, "new", true, true),
            (200, "new", true, false),
        ] {
            assert_eq!(is_wanted(&stored(count), sha256, is_last), wanted, "{count} {sha256} {is_last}");
        }
    }
}
