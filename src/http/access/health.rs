//! Whether anyone is keeping the status of pools and jobs up. Kubernetes alone cannot tell a quiet controller from a dead one.

use super::Access;
use crate::model::timing::span;
use crate::store::reaping::LeaderHealth;
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(3);
/// A leader marks the time each second, and a new one takes over within this.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);

/// Any user who can log in may ask, so it tells nothing of the database but its state.
pub async fn staleness(access: &Access) -> Option<String> {
    let Ok(Ok(LeaderHealth { is_read_only, silent_seconds })) =
        tokio::time::timeout(DEADLINE, access.reader.leader_health()).await
    else {
        return Some(
            "the controller cannot reach its database; bring PostgreSQL back, and see the controller's log".into(),
        );
    };
    let silence = Duration::try_from_secs_f64(silent_seconds.floor()).unwrap_or_default();
    if is_read_only {
        return Some(
            "the controller's database is read-only; make it writable, or point the controller at the primary".into(),
        );
    }
    (silence > LONGEST_SILENCE)
        .then(|| format!("no replica of the controller has led for {}; read their logs", span(silence)))
}
