//! The transitions that record a stage's evidence: its outputs, the frames of its screen, and what its guest did.

use super::phases::{Ending, Rows, StagePhase, StageRow};
use super::{Leader, Result};
use crate::api::files::File;
use crate::model::frames::Frame;
use crate::model::identity::storable;
use crate::model::watch::Watch;
use serde_json::json;
use sqlx::{query, query_scalar};
use std::time::Duration;

/// An output as it was stored, or else the reason why it is missing.
pub type Collected = std::result::Result<File, String>;

/// The time for which a stage's guest, or its gateway, has been asked for an output.
#[derive(Clone, Copy, Default)]
pub struct Asked {
    pub guest: Duration,
    pub gateway: Duration,
}

pub fn state(output: &Collected) -> &'static str {
    output.as_ref().map_or("missing", File::state)
}

impl Leader {
    /// Records a running stage's verdict, which makes it collect. From here on the controller heartbeats the lease.
    pub async fn begin_collecting(&self, row: &StageRow, verdict: &Ending) -> Result<Rows> {
        let begin = change_job! {"
            stage AS (
                UPDATE sandpool.stages SET verdict = $3, verdict_at = now(), watch = coalesce($3::jsonb -> 'watch', watch)
                WHERE id = $2 AND state = 'running' AND verdict IS NULL RETURNING id, vmid)" then "
            UPDATE public.vm_pool_leases l SET stale_seconds = NULL FROM stage WHERE l.vmid = stage.vmid AND stage_id = stage.id",
        row, json!(verdict)};
        self.one(begin).await
    }

    /// Accounts for an output, unless that has been done.
    pub async fn add_output(&self, row: &StageRow, name: &str, output: &Collected, asked: Asked) -> Result<Rows> {
        let file = output.as_ref().ok();
        let cause = output.as_ref().map_or_else(Some, |file| file.incomplete.as_ref()).map(|why| storable(why));
        let add = change_job! {"
            stage AS (
                UPDATE sandpool.stages SET asked_seconds = coalesce(asked_seconds, 0) + $3,
                    gateway_asked_seconds = coalesce(gateway_asked_seconds, 0) + $9, message = NULL
                WHERE id = $2 AND state = 'running' RETURNING id)" then "
            INSERT INTO sandpool.evidence (stage_id, output, state, sha256, bytes, cause)
            SELECT id, $4, $5, $6, $7, $8 FROM stage ON CONFLICT DO NOTHING",
        row, asked.guest.as_secs_f64(), name, state(output), file.map(|file| &*file.sha256), file.map(|file| file.bytes), cause,
        asked.gateway.as_secs_f64()};
        self.one(add).await
    }

    /// Records what has been seen of the guest. Whatever delayed that is over.
    pub async fn note_watch(&self, row: &StageRow, watch: &Watch) -> Result<Rows> {
        let note = change_job! {"UPDATE sandpool.stages SET watch = $3, message = NULL WHERE id = $2 AND state = 'running'", row, json!(watch)};
        self.one(note).await
    }

    /// Records why the next output has not been read yet, and the time that the attempt took.
    pub async fn note_delay(&self, row: &StageRow, why: &str, asked: Asked) -> Result<Rows> {
        let note = change_job! {"
            UPDATE sandpool.stages SET message = $3, asked_seconds = coalesce(asked_seconds, 0) + $4,
                gateway_asked_seconds = coalesce(gateway_asked_seconds, 0) + $5 WHERE id = $2 AND state = 'running'",
        row, storable(why), asked.guest.as_secs_f64(), asked.gateway.as_secs_f64()};
        self.one(note).await
    }

    /// Records that the VM is about to be paused, so that whoever needs the guest next resumes it.
    pub async fn intend_pause(&self, row: &StageRow) -> Result<()> {
        let intend =
            query!("UPDATE sandpool.stages SET may_be_paused = true WHERE id = $1 AND may_be_paused IS NULL", row.id);
        self.change(intend).await.map(drop)
    }

    /// Ends the stage's leases, and those that its job has kept. The stage goes on until what was seen of it is stored.
    pub async fn release_vms(&self, row: &StageRow, message: Option<&str>) -> Result<Rows> {
        let release = end_leases! {"
            UPDATE public.vm_pool_leases l SET status = 'released', end_reason = 'LeaseReleased', end_message = $3
            FROM sandpool.stages s WHERE job_uid = $1 AND (s.id = $2 OR kept) AND l.vmid IN (s.vmid, gateway_vmid) AND stage_id = s.id
            RETURNING json_build_object('pool_uid', pool_uid, 'pool', CASE l.vmid WHEN s.vmid THEN pool ELSE gateway_pool END,
                'vmid', l.vmid, 'reason', 'LeaseReleased') AS lease",
        row, message};
        self.ending_leases(row, release).await
    }

    /// Adds a frame if the stage is still in the phase that was seen, so that no late one follows the last.
    pub async fn add_frame(&self, row: &StageRow, frame: &Frame) -> Result<Rows> {
        let add = change_job! {"
            INSERT INTO sandpool.evidence (stage_id, taken_at, state, sha256, bytes)
            SELECT id, $3::text::timestamptz, 'whole', $4, $5 FROM sandpool.stages
            WHERE id = $2 AND state = 'running' AND (verdict IS NOT NULL) = $6 FOR SHARE",
        row, frame.time.to_string(), frame.sha256, frame.bytes, matches!(row.phase, StagePhase::Collecting(_))};
        self.one(add).await
    }

    /// Records a look at the screen. Of all the gaps in the frames, only the first is recorded.
    pub async fn note_look(&self, row: &StageRow, gap: Option<&str>) -> Result<()> {
        let note = query! {"
        UPDATE sandpool.stages SET looked_at = now(), frames_gap = coalesce(frames_gap, $2) WHERE id = $1", row.id, gap.map(storable)};
        self.change(note).await.map(drop)
    }
}
