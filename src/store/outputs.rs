//! The transitions of a stage that has its verdict, while its outputs are read.

use super::stages::{Ending, Gathered, Rows, StageRow};
use super::{Leader, Result};
use crate::model::identity::storable;
use sqlx::types::Json;
use std::time::Duration;

impl Leader {
    /// Records how a running stage will end. From here on the controller heartbeats the lease.
    pub async fn wind_up(&self, row: &StageRow, verdict: &Ending) -> Result<Rows> {
        let wind_up = then_observe!(
            "stage AS (
                UPDATE sandpool.stages SET verdict = $3, verdict_at = now()
                WHERE id = $2 AND state = 'running' AND verdict IS NULL RETURNING id, vmid),",
            "UPDATE public.vm_pool_leases l SET stale_seconds = NULL FROM stage WHERE l.vmid = stage.vmid AND stage_id = stage.id"
        );
        self.one(sql!(wind_up, row.job_uid, row.id, Json(verdict))).await
    }

    /// `asked` is the guest's time that went into it.
    pub async fn add_file(&self, row: &StageRow, file: &Gathered, asked: Duration) -> Result<Rows> {
        let add = then_observe!(
            "UPDATE sandpool.stages SET files = coalesce(files, '[]') || $3, named_files = array_remove(named_files || ($3 ->> 'sha256'), NULL),
                asked_seconds = coalesce(asked_seconds, 0) + $4, message = NULL
            WHERE id = $2 AND state = 'running' AND NOT coalesce(files, '[]') @> jsonb_build_array(jsonb_build_object('name', $3 -> 'name'))"
        );
        self.one(sql!(add, row.job_uid, row.id, Json(file), asked.as_secs_f64())).await
    }

    /// Says why the next output has not been read yet.
    pub async fn note_delay(&self, row: &StageRow, why: &str, asked: Duration) -> Result<Rows> {
        let note = then_observe!(
            "UPDATE sandpool.stages SET message = $3, asked_seconds = coalesce(asked_seconds, 0) + $4 WHERE id = $2 AND state = 'running'"
        );
        self.one(sql!(note, row.job_uid, row.id, storable(why), asked.as_secs_f64())).await
    }

    /// This comes before the pause, so that whoever needs the guest next resumes it.
    pub async fn intend_pause(&self, row: &StageRow) -> Result<()> {
        let intend = "UPDATE sandpool.stages SET may_be_paused = true WHERE id = $1 AND may_be_paused IS NULL";
        self.change(sql!(intend, row.id)).await.map(drop)
    }

    /// Ends the stage's lease, and those that its job has kept. The stage goes on until what has been seen is stored.
    pub async fn release_vms(&self, row: &StageRow, ending: &Ending) -> Result<Rows> {
        let release = "
            WITH lease AS (
                UPDATE public.vm_pool_leases l SET status = 'released', end_reason = 'LeaseReleased', end_message = $3
                FROM sandpool.stages s WHERE job_uid = $1 AND (s.id = $2 OR kept) AND l.vmid = s.vmid AND stage_id = s.id
                RETURNING pool_uid, pool, l.vmid, 'LeaseReleased' AS reason)
            SELECT json_build_array(ended, sandpool.job($1)) FROM (SELECT coalesce(json_agg(lease), '[]') AS ended FROM lease) leases";
        self.ending(row, sql!(release, row.job_uid, row.id, &ending.message)).await
    }
}
