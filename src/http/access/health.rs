//! Whether any replica is updating the status of pools and jobs.
//! Kubernetes alone cannot tell a quiet controller from a dead one.

use super::Access;
use crate::model::timing::span;
use crate::store::reaping::LeaderHealth;
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(3);
/// A leader records the time each second, and a new leader takes over within this long.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);
const UNREACHABLE: &str =
    "the controller cannot reach its database; bring PostgreSQL back, and see the controller's log";
const READ_ONLY: &str =
    "the controller's database is read-only; make it writable, or point the controller at the primary";

/// Returns why statuses may be out of date. Any user who can log in may ask, so this tells only the database's state.
pub async fn staleness(access: &Access) -> Option<String> {
    let health = tokio::time::timeout(DEADLINE, access.reader.leader_health()).await;
    let Ok(Ok(LeaderHealth { is_read_only, silent_seconds })) = health else { return Some(UNREACHABLE.into()) };
    if is_read_only {
        return Some(READ_ONLY.into());
    }
    let silence = Duration::try_from_secs_f64(silent_seconds.floor()).unwrap_or_default();
    (silence > LONGEST_SILENCE)
        .then(|| format!("no replica of the controller has led for {}; read their logs", span(silence)))
}
