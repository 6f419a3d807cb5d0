//! What happened: reading it, and forgetting it in time.

use super::{Result, Store};

impl Store {
    /// Forgets a batch of what ended more than `days` ago, and says whether there may be more.
    /// An analysis is forgotten whole, so that a replay is never partial.
    pub async fn prune(&self, days: i32) -> Result<bool> {
        let prune = "
            WITH horizon AS (SELECT now() - $1 * interval '1 day' AS at),
            history AS (
                DELETE FROM sandpool.lease_history WHERE lease_id IN (
                    SELECT lease_id FROM sandpool.lease_history WHERE ended_at < (SELECT at FROM horizon) LIMIT 2000) RETURNING 1),
            analysis AS (
                DELETE FROM sandpool.analyses WHERE id IN (
                    SELECT id FROM sandpool.analyses a, horizon WHERE created_at < at AND NOT EXISTS (
                        SELECT FROM sandpool.stages WHERE analysis_id = a.id AND (closed_at IS NULL OR closed_at >= at))
                    LIMIT 2000 FOR UPDATE OF a SKIP LOCKED) RETURNING id),
            stage AS (DELETE FROM sandpool.stages WHERE analysis_id IN (SELECT id FROM analysis)),
            outage AS (
                DELETE FROM sandpool.outages WHERE ended_at < now() - interval '1 day' AND NOT EXISTS (
                    SELECT FROM public.vm_pool_leases WHERE status = 'leased' AND pool_uid IS NOT NULL AND heartbeat_at < ended_at))
            SELECT to_json(EXISTS (SELECT FROM history) OR EXISTS (SELECT FROM analysis))";
        self.one(sql!(prune, days)).await
    }
}
