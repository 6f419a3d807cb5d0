//! A hold is a lease that outlasts its stage. It begins with the stage's end, in `stages`.

use super::phases::{Rows, StageRow};
use super::{Leader, Result};
use sqlx::query_scalar;
use uuid::Uuid;

impl Leader {
    /// Reserves one of the pool's holds for the stage. Returns why the pool cannot spare the VM, if it cannot.
    pub async fn reserve_hold(&self, row: &StageRow, pool: Uuid) -> Result<Option<String>> {
        self.first(query_scalar!("SELECT to_json(sandpool.reserve_hold($1, $2))", row.id, pool)).await
    }

    /// Gives a hold a new length, in seconds from the stage's end.
    pub async fn resize_hold(&self, row: &StageRow, seconds: i32, message: Option<&str>) -> Result<Rows> {
        let resize = change_job! {"
        UPDATE sandpool.stages SET held_until = ended_at + $3::integer * interval '1 second', hold_message = $4 WHERE id = $2",
        row, seconds, message};
        self.one(resize).await
    }

    pub async fn note_woken(&self, row: &StageRow) -> Result<Rows> {
        self.one(change_job!("UPDATE sandpool.stages SET hold_woken = true WHERE id = $2", row)).await
    }

    /// Ends a held VM's lease. History gives the lease the reason for which its stage ended.
    pub async fn end_hold(&self, row: &StageRow) -> Result<Rows> {
        let end = end_leases! {"
            UPDATE public.vm_pool_leases l SET status = 'released', end_reason = coalesce(reason, 'Succeeded'), end_message = message
            FROM sandpool.stages s WHERE s.id = $2 AND l.vmid = s.vmid AND stage_id = s.id
            RETURNING json_build_object('pool_uid', pool_uid, 'pool', pool, 'vmid', l.vmid, 'reason', coalesce(reason, 'Succeeded')) AS lease",
        row};
        self.ending_leases(row, end).await
    }
}
