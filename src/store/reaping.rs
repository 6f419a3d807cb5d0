//! The clock by which leases go stale, and the end of those that have.

use super::change::Change;
use super::pools::Pool;
use super::{Leader, Result};
use crate::model::identity::storable;
use jiff::Timestamp;
use serde::Deserialize;
use sqlx::{query, query_scalar};
use std::time::Duration;
use uuid::Uuid;

/// A lease that has had no heartbeat for over half its window.
#[derive(Deserialize, Debug, Default)]
pub struct SilentLease {
    pub vmid: i32,
    pub lease_id: Uuid,
    pub since: Timestamp,
    /// Whether the lease has had no heartbeat for its whole window.
    pub overdue: bool,
    /// The stage that has the lease. A lease that was taken through SQL has none.
    pub holder: Option<Holder>,
}

#[derive(Deserialize, Debug, Default)]
pub struct Holder {
    pub id: i64,
    pub job_uid: Uuid,
    pub namespace: String,
    pub job: String,
    pub name: String,
    pub heartbeat: Option<String>,
}

#[derive(Deserialize)]
pub struct LeaderHealth {
    pub is_read_only: bool,
    /// The seconds since a leader last advanced the clock by which leases go stale.
    pub silent_seconds: f64,
}

impl super::Reader {
    pub async fn leader_health(&self) -> Result<LeaderHealth> {
        let leader_health = query_scalar! {"
            SELECT json_build_object('is_read_only', current_setting('transaction_read_only')::boolean,
                'silent_seconds', coalesce(extract(epoch FROM now() - seen_at), 0)) FROM sandpool.installation"};
        self.one(leader_health).await
    }
}

impl Leader {
    /// Advances the clock by which leases go stale, and returns the pools that have a lease to reap or to heartbeat.
    /// The time since the last tick counts as an outage if the caller says so, or if it is longer than `longest_gap`.
    pub async fn tick(&self, after_outage: bool, longest_gap: Duration) -> Result<Vec<Uuid>> {
        let tick = query_scalar! {"
            WITH outage AS (
                INSERT INTO sandpool.outages SELECT seen_at, now() FROM sandpool.installation
                WHERE epoch = sandpool.writer_epoch() AND seen_at < now() AND ($1 OR now() - seen_at > $2 * interval '1 second')
                ON CONFLICT DO NOTHING),
            clock AS (UPDATE sandpool.installation SET seen_at = now() WHERE epoch = sandpool.writer_epoch())
            SELECT to_json(uid) FROM sandpool.pools p WHERE EXISTS (
                SELECT FROM public.vm_pool_leases l WHERE pool_uid = p.uid AND status = 'leased'
                AND heartbeat_at < now() - coalesce(l.stale_seconds / 2.0, p.stale_seconds / 3) * interval '1 second')",
        after_outage, longest_gap.as_secs_f64()};
        self.all(tick).await
    }

    /// Returns the pool's silent leases, and heartbeats the leases that are the controller's to heartbeat.
    pub async fn silent_leases(&self, pool: &Pool) -> Result<Vec<SilentLease>> {
        let silent = query_scalar! {"
            WITH heartbeat AS (
                UPDATE public.vm_pool_leases SET heartbeat_at = now() WHERE vmid IN (
                    SELECT vmid FROM public.vm_pool_leases WHERE pool_uid = $1 AND status = 'leased' AND stale_seconds IS NULL
                    AND heartbeat_at < now() - greatest($2 / 3, 1) * interval '1 second' FOR UPDATE SKIP LOCKED))
            SELECT json_build_object('vmid', vmid, 'lease_id', lease_id, 'since', heartbeat_at,
                'overdue', sandpool.silence(heartbeat_at) > stale_seconds * interval '1 second',
                'holder', (SELECT to_json(s) FROM sandpool.stages s WHERE id = stage_id))
            FROM public.vm_pool_leases WHERE pool_uid = $1 AND status = 'leased' AND CASE
                WHEN heartbeat_at < now() - stale_seconds * interval '0.5 seconds'
                THEN sandpool.silence(heartbeat_at) > stale_seconds * interval '0.5 seconds' END", pool.uid, pool.stale_seconds};
        self.all(silent).await
    }

    /// Restarts a lease's stale window. `value` is the job's new heartbeat annotation, or `None` if none could be written.
    pub async fn heartbeat(&self, stage_id: i64, value: Option<&str>) -> Result<()> {
        let heartbeat = query! {"
            WITH stage AS (UPDATE sandpool.stages SET heartbeat = coalesce($2, heartbeat) WHERE id = $1 RETURNING id, vmid)
            UPDATE public.vm_pool_leases l SET heartbeat_at = now() FROM stage WHERE l.vmid = stage.vmid AND stage_id = stage.id",
        stage_id, value.map(storable)};
        self.change(heartbeat).await.map(drop)
    }

    /// Orphans the lease, unless a heartbeat has come since. Returns whether it did.
    pub async fn orphan(&self, pool: &Pool, lease: &SilentLease) -> Result<bool> {
        let job = lease.holder.as_ref().map(|holder| holder.job_uid);
        let orphan = query_scalar! {"
            UPDATE public.vm_pool_leases SET status = 'orphaned', end_reason = 'LeaseExpired',
                end_message = format('no heartbeat came for %s seconds', stale_seconds)
            WHERE vmid = $1 AND lease_id = $2 AND status = 'leased' AND sandpool.silence(heartbeat_at) > stale_seconds * interval '1 second'
            RETURNING json_build_object('pool_uid', pool_uid, 'pool', $3::text, 'vmid', vmid, 'job_uid', $4::uuid, 'reason', 'LeaseExpired')",
        lease.vmid, lease.lease_id, &pool.name, job};
        let ended = self.first(orphan).await?;
        let orphaned = ended.is_some();
        self.announce(ended.map(Change::LeaseEnded));
        Ok(orphaned)
    }
}
