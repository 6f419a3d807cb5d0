//! Whose screen a job's name stands for, who has looked at it, and its frames.

use super::history::Outsider;
use super::stages::{Lease, Rows, StageRow};
use super::{Leader, Reader, Result};
use crate::model::frames::Frame;
use crate::model::identity::storable;
use serde::Deserialize;
use sqlx::types::Json;
use uuid::Uuid;

/// A VM that has been handed over, and is still leased.
#[derive(Deserialize)]
pub struct Watchable {
    pub installation: Uuid,
    pub secret: String,
    pub job_uid: Uuid,
    pub lease_id: Uuid,
    pub lease: Lease,
}

impl Reader {
    /// That of the stage, or else the job's latest.
    pub async fn watchable(&self, namespace: &str, job: &str, stage: Option<&str>) -> Result<Option<Watchable>> {
        let watchable = "
            SELECT json_build_object('installation', (SELECT id FROM sandpool.installation), 'secret', recipe -> 'secret',
                'job_uid', job_uid, 'lease_id', l.lease_id, 'lease', to_json(l))
            FROM public.vm_pool_leases l JOIN sandpool.stages s ON s.id = stage_id JOIN sandpool.pools ON uid = pool_uid
            WHERE status = 'leased' AND namespace = $1 AND job = $2 AND s.name = coalesce($3, s.name) AND handed_over_at IS NOT NULL
            AND queued_at >= sandpool.namespace_since($1)
            ORDER BY s.id DESC LIMIT 1";
        self.first(sql!(watchable, namespace, job, stage)).await
    }

    pub async fn is_still_leased(&self, vm: &Watchable) -> Result<bool> {
        let leased = "SELECT to_json(EXISTS (SELECT FROM public.vm_pool_leases WHERE vmid = $1 AND lease_id = $2 AND status = 'leased'))";
        self.one(sql!(leased, vm.lease.vmid, vm.lease_id)).await
    }
}

impl Outsider {
    /// Also tells the leader.
    pub async fn note_console(&self, vm: &Watchable, user: &str) -> Result<()> {
        let note = "
            WITH console AS (INSERT INTO sandpool.consoles (lease_id, opened_by) VALUES ($1, left($2, 253)))
            SELECT 'true'::json FROM pg_notify('sandpool', json_build_object('console_of', $3::uuid)::text)";
        self.0.one::<bool>(sql!(note, vm.lease_id, storable(user), vm.job_uid)).await.map(drop)
    }
}

impl Leader {
    /// Only the last frame is added once the stage has its verdict.
    pub async fn add_frame(&self, row: &StageRow, frame: &Frame) -> Result<Rows> {
        let add = then_observe!(
            "UPDATE sandpool.stages SET frames = coalesce(frames, '[]') || $3, named_files = named_files || ($3 ->> 'sha256')
             WHERE id = $2 AND state = 'running' AND (verdict IS NOT NULL) = $4"
        );
        self.one(sql!(add, row.job_uid, row.id, Json(frame), row.verdict.is_some())).await
    }

    /// Records a look at the screen. Of all the gaps in its frames, the first is kept.
    pub async fn note_look(&self, row: &StageRow, gap: Option<&str>) -> Result<()> {
        let note = "UPDATE sandpool.stages SET looked_at = now(), frames_gap = coalesce(frames_gap, $2) WHERE id = $1";
        self.change(sql!(note, row.id, gap.map(storable))).await.map(drop)
    }
}
