//! A client that leases as SandGNAT's workers do: plain statements, each in a transaction of its own.

use std::ops::RangeInclusive;

use sqlx::{PgPool, Result};
use uuid::Uuid;

#[derive(Clone)]
pub struct Worker {
    pub db: PgPool,
    pub vmids: RangeInclusive<i32>,
    pub guest_type: &'static str,
    pub window_seconds: i32,
}

impl Worker {
    /// What SandGNAT's intake does.
    pub async fn submit(&self) -> Result<Uuid> {
        let insert = "INSERT INTO analysis_jobs (id, sample_hash_sha256, status) VALUES (gen_random_uuid(), 'ab', 'queued') RETURNING id";
        sqlx::query_scalar(insert).fetch_one(&self.db).await
    }

    /// Orphans every lease that is older than this worker's window, whoever holds it.
    pub async fn reap(&self) -> Result<u64> {
        let reap = "UPDATE vm_pool_leases SET status = 'orphaned', released_at = now()
            WHERE status = 'leased' AND heartbeat_at < now() - make_interval(secs => $1)";
        Ok(sqlx::query(reap).bind(self.window_seconds).execute(&self.db).await?.rows_affected())
    }

    pub async fn acquire(&self, analysis: Uuid) -> Result<Option<i32>> {
        let upsert = "
            INSERT INTO vm_pool_leases AS l (vmid, node, analysis_id, status, guest_type) VALUES ($1, 'pve1', $2, 'leased', $3)
            ON CONFLICT (vmid) DO UPDATE SET (node, analysis_id, status, guest_type, acquired_at, heartbeat_at, released_at) =
                ('pve1', $2, 'leased', $3, now(), now(), NULL)
            WHERE l.status <> 'leased' OR l.heartbeat_at < now() - make_interval(secs => $4) RETURNING vmid";
        self.reap().await?;
        for vmid in self.vmids.clone() {
            let query =
                sqlx::query_scalar(upsert).bind(vmid).bind(analysis).bind(self.guest_type).bind(self.window_seconds);
            if let Some(vmid) = query.fetch_optional(&self.db).await? {
                return Ok(Some(vmid));
            }
        }
        Ok(None)
    }

    /// False if the lease is lost.
    pub async fn heartbeat(&self, vmid: i32, analysis: Uuid) -> Result<bool> {
        let heartbeat =
            "UPDATE vm_pool_leases SET heartbeat_at = now() WHERE vmid = $1 AND analysis_id = $2 AND status = 'leased'";
        Ok(sqlx::query(heartbeat).bind(vmid).bind(analysis).execute(&self.db).await?.rows_affected() == 1)
    }

    /// False if the lease was lost.
    pub async fn release(&self, vmid: i32, analysis: Uuid) -> Result<bool> {
        let release = "UPDATE vm_pool_leases SET status = 'released', released_at = now()
            WHERE vmid = $1 AND analysis_id = $2 AND status = 'leased'";
        Ok(sqlx::query(release).bind(vmid).bind(analysis).execute(&self.db).await?.rows_affected() == 1)
    }
}
