//! Waiting for a condition, with a deadline.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

/// Long enough for a loaded machine; only a failing test waits this long.
pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(90);

/// Polls `probe` until it gives a value. Panics, naming `what`, after 90 s.
pub async fn until<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    until_within(TIME_LIMIT, what, probe).await
}

/// Like [`until`], with a limit of its own. The limit also cuts short a probe that hangs.
pub async fn until_within<T>(limit: Duration, what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    let polling = async {
        loop {
            if let Some(value) = probe().await {
                return value;
            }
            // Probes cost the servers time that the awaited work needs.
            sleep((began.elapsed() / 4).clamp(Duration::from_millis(30), Duration::from_millis(300))).await;
        }
    };
    within(limit, what, polling).await
}

pub(crate) async fn within<T>(limit: Duration, what: &str, work: impl Future<Output = T>) -> T {
    timeout(limit, work).await.unwrap_or_else(|_| panic!("gave up after {limit:?} waiting for: {what}"))
}
