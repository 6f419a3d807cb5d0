//! How long each pool's guests are left to boot before their agent is first asked.
//!
//! A call to a guest that is still booting occupies one of its node's API workers for 3 s, and tells nothing.

use crate::store::pools::Pool;
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;
use uuid::Uuid;

/// An agent that is up answers within this time.
const PROMPT: Duration = Duration::from_millis(1500);
/// One slow boot delays the next guests by no more than this.
const LONGEST_RISE: Duration = Duration::from_secs(3);

/// Each pool's wait, and the revision of the pool from which it was learnt.
#[derive(Default)]
pub struct Boots(Mutex<HashMap<Uuid, (String, Duration)>>);

impl Boots {
    pub fn wait(&self, pool: &Pool) -> Duration {
        let waits = lock(&self.0);
        waits
            .get(&pool.uid)
            .filter(|(revision, _)| *revision == pool.revision)
            .map_or(Duration::ZERO, |(_, wait)| *wait)
    }

    /// Notes that a guest first answered this long after its start, not counting the wait for a turn to ask.
    pub fn answered(&self, pool: &Pool, after: Duration) {
        let wait = next_wait(self.wait(pool), after);
        lock(&self.0).insert(pool.uid, (pool.revision.clone(), wait));
    }

    pub fn forget(&self, pool: Uuid) {
        lock(&self.0).remove(&pool);
    }
}

fn next_wait(wait: Duration, answered_after: Duration) -> Duration {
    match answered_after.checked_sub(wait + PROMPT) {
        Some(too_early_by) => wait + too_early_by.min(LONGEST_RISE),
        // The guest may have been up for any time.
        None => wait * 9 / 10,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_settles_just_below_the_time_of_a_boot_and_follows_it() {
        let mut wait = Duration::ZERO;
        for (boot, boots, range) in
            [(1.0, 5, 0.0..=0.0), (15.0, 10, 12.0..=15.0), (300.0, 1, 12.0..=17.0), (5.0, 20, 3.0..=5.0)]
        {
            for _ in 0..boots {
                wait = next_wait(wait, wait.max(Duration::from_secs_f64(boot)) + Duration::from_millis(250));
            }
            assert!(range.contains(&wait.as_secs_f64()), "{wait:?} after boots of {boot} s");
        }
    }
}
