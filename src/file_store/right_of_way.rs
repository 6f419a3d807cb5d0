//! Users' transfers can fill every core of the controller and of the API server. While stages are being queued and handed
//! over, they share a limited rate.

use crate::bucket::Chunks;
use crate::sync::lock;
use bytes::Bytes;
use futures::StreamExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

/// About what a gigabit link carries, so that most users never meet the limit.
const BYTES_A_SECOND: f64 = (100 << 20) as f64;
/// Jobs come in bursts, and one that is being created already needs the API server. So the limit outlasts each claim.
const CLAIM_LASTS: Duration = Duration::from_secs(1);
/// A sleep takes a millisecond or two, in which many small chunks could have passed.
const SHORTEST_WAIT: Duration = Duration::from_millis(3);

#[derive(Clone, Default)]
pub struct RightOfWay(Arc<Mutex<Option<Limit>>>);

struct Limit {
    ends: Instant,
    /// When the chunks that have been let through will have had their time.
    next_turn: Instant,
}

impl RightOfWay {
    pub fn claim(&self) {
        self.claim_at(Instant::now());
    }

    fn claim_at(&self, now: Instant) {
        lock(&self.0).get_or_insert(Limit { ends: now, next_turn: now }).ends = now + CLAIM_LASTS;
    }

    /// Returns when a chunk may pass, if it has to wait.
    fn turn(&self, bytes: usize, now: Instant) -> Option<Instant> {
        let mut limit = lock(&self.0);
        let limit = limit.as_mut().filter(|limit| now < limit.ends)?;
        let turn = limit.next_turn.max(now);
        limit.next_turn = turn + Duration::from_secs_f64(bytes as f64 / BYTES_A_SECOND);
        (turn > now + SHORTEST_WAIT).then_some(turn)
    }

    pub fn yielding(&self, chunks: Chunks) -> Chunks {
        let this = self.clone();
        let in_its_turn = move |chunk: std::io::Result<Bytes>| {
            let turn = this.turn(chunk.as_ref().map_or(0, Bytes::len), Instant::now());
            async move {
                if let Some(turn) = turn {
                    sleep_until(turn).await;
                }
                chunk
            }
        };
        chunks.then(in_its_turn).boxed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfers_share_the_rate_only_for_a_while_after_a_claim() {
        let (way, began) = (RightOfWay::default(), Instant::now());
        let waits = |now| [(); 3].map(|()| way.turn(25 << 20, now).map_or(0, |turn| (turn - now).as_millis()));
        assert_eq!(waits(began), [0, 0, 0]);
        way.claim_at(began);
        assert_eq!(waits(began), [0, 250, 500]);
        assert_eq!(waits(began + CLAIM_LASTS), [0, 0, 0]);
    }
}
