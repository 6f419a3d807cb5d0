//! Users' transfers can fill every core of the controller and of the API server. They pause briefly for each hand-over.

use crate::bucket::Chunks;
use crate::sync::lock;
use futures::StreamExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

/// This is long enough for the hand-over of a warm VM, and for its status to reach whoever waits.
const PAUSE: Duration = Duration::from_millis(30);

/// The end of the latest pause.
#[derive(Clone, Default)]
pub struct RightOfWay(Arc<Mutex<Option<Instant>>>);

impl RightOfWay {
    /// Pauses the transfers, unless they have yet to run for as long as they last paused.
    pub fn claim(&self) {
        self.claim_at(Instant::now());
    }

    fn claim_at(&self, now: Instant) {
        let mut end = lock(&self.0);
        if end.is_none_or(|end| now >= end + PAUSE) {
            *end = Some(now + PAUSE);
        }
    }

    /// Makes a transfer stand still during each pause.
    pub fn yielding(&self, chunks: Chunks) -> Chunks {
        let this = self.clone();
        let in_its_time = move |chunk| {
            let end = lock(&this.0).filter(|end| *end > Instant::now());
            async move {
                if let Some(end) = end {
                    sleep_until(end).await;
                }
                chunk
            }
        };
        chunks.then(in_its_time).boxed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfers_keep_half_of_the_time_however_many_claim_it() {
        let (way, began) = (RightOfWay::default(), Instant::now());
        let is_paused = |now: &Instant| {
            way.claim_at(*now);
            *lock(&way.0) > Some(*now)
        };
        assert_eq!((0..600).map(|millis| began + Duration::from_millis(millis)).filter(is_paused).count(), 300);
    }
}
