//! What each slot of a pool is doing.

use super::{Reader, Result};
use serde::{Deserialize, Serialize};
use sqlx::query_scalar;

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum SlotState {
    Leased,
    Held,
    Preparing,
    Warm,
    Cleaning,
    Blocked,
    Free,
}

/// Consecutive slots that are in the same state.
#[derive(Serialize, Deserialize, Debug, PartialEq)]
pub struct SlotRun {
    pub state: SlotState,
    /// The vmid of the first slot, if it is known.
    pub first: Option<i32>,
    pub count: i32,
}

impl Reader {
    pub async fn slot_runs(&self, pool: &str) -> Result<Vec<SlotRun>> {
        let runs = query_scalar! {"
            WITH slots AS (
                SELECT l.vmid, CASE
                    WHEN l.status = 'leased' AND s.state = 'ended' AND held_until IS NOT NULL THEN 'held'
                    WHEN l.status = 'leased' AND (s.id IS NULL OR handed_over_at IS NOT NULL) THEN 'leased'
                    WHEN l.status = 'leased' OR vm_state IN ('cloning', 'starting') THEN 'preparing'
                    WHEN vm_state = 'ready' THEN 'warm'
                    WHEN vm_state = 'absent' THEN 'free'
                    WHEN problem IS NULL THEN 'cleaning'
                    ELSE 'blocked' END AS state
                FROM public.vm_pool_leases l JOIN sandpool.pools p ON p.uid = pool_uid
                LEFT JOIN sandpool.stages s ON s.id = stage_id WHERE p.name = $1)
            SELECT json_build_object('state', state, 'first', min(vmid), 'count', count(*))
            FROM (SELECT *, vmid - row_number() OVER (PARTITION BY state ORDER BY vmid) AS run FROM slots) numbered
            GROUP BY state, run ORDER BY min(vmid)", pool};
        self.all(runs).await
    }
}
