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

    /// Ends the hold of a VM whose lease goes on, since a later stage needs its disks.
    pub async fn drop_hold(&self, row: &StageRow) -> Result<Rows> {
        self.one(change_job!("UPDATE sandpool.stages SET held_until = NULL WHERE id = $2", row)).await
    }
}
