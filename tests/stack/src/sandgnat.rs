//! A client that leases as SandGNAT's workers do: plain statements, each in a transaction of its own.

use std::ops::RangeInclusive;

use sqlx::{PgPool, Result};
use uuid::Uuid;

/// The part of SandGNAT's tables that leasing touches.
pub const SCHEMA: &str = "
    CREATE TABLE analysis_jobs (id uuid PRIMARY KEY, sample_hash_sha256 text NOT NULL, sample_name text, status text NOT NULL,
        submitted_at timestamptz DEFAULT now(), started_at timestamptz, completed_at timestamptz, priority integer NOT NULL DEFAULT 5);
    CREATE TABLE vm_pool_leases (vmid integer PRIMARY KEY, node text NOT NULL, analysis_id uuid REFERENCES analysis_jobs ON DELETE SET NULL,
        status text NOT NULL, acquired_at timestamptz NOT NULL DEFAULT now(), heartbeat_at timestamptz NOT NULL DEFAULT now(),
        released_at timestamptz, guest_type text NOT NULL DEFAULT 'windows' CHECK (guest_type IN ('windows', 'linux')));
    CREATE UNIQUE INDEX uq_pool_active_analysis ON vm_pool_leases (analysis_id) WHERE status = 'leased';
    CREATE INDEX idx_pool_analysis ON vm_pool_leases (analysis_id);
    CREATE INDEX idx_pool_status ON vm_pool_leases (status);
    CREATE INDEX idx_pool_heartbeat ON vm_pool_leases (heartbeat_at);
    CREATE INDEX idx_pool_guest_type ON vm_pool_leases (guest_type);";

#[derive(Clone)]
pub struct Worker {
    pub db: PgPool,
    pub vmids: RangeInclusive<i32>,
    pub guest_type: &'static str,
    pub window_seconds: i32,
}

impl Worker {
    /// Inserts an analysis, as SandGNAT's intake does, and returns its id.
    pub async fn submit(&self) -> Result<Uuid> {
        let insert = "INSERT INTO analysis_jobs (id, sample_hash_sha256, status) VALUES (gen_random_uuid(), 'ab', 'queued') RETURNING id";
        sqlx::query_scalar(insert).fetch_one(&self.db).await
    }

    /// Orphans every lease that is older than this worker's window, whoever has it.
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
        // All the tries share one connection, since a pool would add a round trip to each.
        let mut connection = self.db.acquire().await?;
        for vmid in self.vmids.clone() {
            let query =
                sqlx::query_scalar(upsert).bind(vmid).bind(analysis).bind(self.guest_type).bind(self.window_seconds);
            if let Some(vmid) = query.fetch_optional(&mut *connection).await? {
                return Ok(Some(vmid));
            }
        }
        Ok(None)
    }

    /// Renews the lease. Returns false if the lease is lost.
    pub async fn heartbeat(&self, vmid: i32, analysis: Uuid) -> Result<bool> {
        let heartbeat =
            "UPDATE vm_pool_leases SET heartbeat_at = now() WHERE vmid = $1 AND analysis_id = $2 AND status = 'leased'";
        Ok(sqlx::query(heartbeat).bind(vmid).bind(analysis).execute(&self.db).await?.rows_affected() == 1)
    }

    /// Releases the lease. Returns false if the lease was already lost.
    pub async fn release(&self, vmid: i32, analysis: Uuid) -> Result<bool> {
        let release = "UPDATE vm_pool_leases SET status = 'released', released_at = now()
            WHERE vmid = $1 AND analysis_id = $2 AND status = 'leased'";
        Ok(sqlx::query(release).bind(vmid).bind(analysis).execute(&self.db).await?.rows_affected() == 1)
    }
}
