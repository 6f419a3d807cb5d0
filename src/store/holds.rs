//! A hold is a lease that outlasts its stage. It begins with the stage's end, in `stages`.

use super::stages::{Rows, StageRow};
use super::{Leader, Result};
use uuid::Uuid;

impl Leader {
    /// Returns why the pool cannot spare the VM, if it cannot.
    pub async fn reserve_hold(&self, row: &StageRow, pool: Uuid) -> Result<Option<String>> {
        self.first(sql!("SELECT to_json(sandpool.reserve_hold($1, $2))", row.id, pool)).await
    }

    /// `seconds` count from the stage's end.
    pub async fn resize_hold(&self, row: &StageRow, seconds: i32, message: Option<&str>) -> Result<Rows> {
        let resize = then_observe!(
            "UPDATE sandpool.stages SET held_until = ended_at + $3 * interval '1 second', hold_message = $4 WHERE id = $2"
        );
        self.one(sql!(resize, row.job_uid, row.id, seconds, message)).await
    }

    pub async fn note_woken(&self, row: &StageRow) -> Result<Rows> {
        let note = then_observe!("UPDATE sandpool.stages SET hold_woken = true WHERE id = $2");
        self.one(sql!(note, row.job_uid, row.id)).await
    }

    /// History gives the lease the reason for which its stage ended.
    pub async fn end_hold(&self, row: &StageRow) -> Result<Rows> {
        let end = "
            WITH lease AS (
                UPDATE public.vm_pool_leases l SET status = 'released', end_reason = coalesce(reason, 'Succeeded'), end_message = message
                FROM sandpool.stages s WHERE s.id = $2 AND l.vmid = s.vmid AND stage_id = s.id
                RETURNING pool_uid, pool, l.vmid, coalesce(reason, 'Succeeded') AS reason)
            SELECT json_build_array(ended, sandpool.job($1)) FROM (SELECT coalesce(json_agg(lease), '[]') AS ended FROM lease) leases";
        self.ending(row, sql!(end, row.job_uid, row.id)).await
    }
}
