//! Finds the VM that a job's name stands for, and records who has opened a console on it.

use super::history::ExternalWriter;
use super::phases::Lease;
use super::{Reader, Result};
use crate::model::identity::storable;
use serde::Deserialize;
use sqlx::{query, query_scalar};
use uuid::Uuid;

/// A VM that has been handed over, and is still leased.
#[derive(Deserialize)]
pub struct HandedOverVm {
    pub installation: Uuid,
    pub job_uid: Uuid,
    pub lease: Lease,
    /// Whether its stage is at work or has kept it, as opposed to its being read, held or stopped.
    pub is_in_use: bool,
    is_held: bool,
}

impl Reader {
    /// Returns the VM of the named stage, or the job's latest VM if no stage is named.
    pub async fn handed_over_vm(
        &self,
        namespace: &str,
        job: &str,
        stage: Option<&str>,
    ) -> Result<Option<HandedOverVm>> {
        let handed_over_vm = query_scalar! {"
            SELECT json_build_object('installation', (SELECT id FROM sandpool.installation), 'job_uid', job_uid,
                'is_in_use', kept OR (s.state = 'running' AND verdict IS NULL), 'is_held', s.state = 'ended' AND held_until IS NOT NULL,
                'lease', (SELECT to_json(lease) FROM (SELECT l.*, p AS pool) lease))
            FROM public.vm_pool_leases l JOIN sandpool.stages s ON s.id = stage_id JOIN sandpool.pools p ON uid = pool_uid
            WHERE status = 'leased' AND l.vmid = s.vmid AND namespace = $1 AND job = $2 AND s.name = coalesce($3, s.name) AND handed_over_at IS NOT NULL
            AND queued_at >= sandpool.namespace_since($1)
            ORDER BY s.id DESC LIMIT 1", namespace, job, stage};
        self.first(handed_over_vm).await
    }

    pub async fn is_still_in_use(&self, vm: &HandedOverVm) -> Result<bool> {
        let in_use = query_scalar! {"
            SELECT to_json(EXISTS (SELECT FROM public.vm_pool_leases l JOIN sandpool.stages s ON s.id = stage_id
                WHERE l.vmid = $1 AND l.lease_id = $2 AND status = 'leased' AND (kept OR (s.state = 'running' AND verdict IS NULL))))",
        vm.lease.vmid, vm.lease.id};
        self.one(in_use).await
    }

    /// Returns whether the VM is still leased, and no hold has begun since. A hold pauses it, which would freeze a console.
    pub async fn can_still_be_watched(&self, vm: &HandedOverVm) -> Result<bool> {
        let watchable = query_scalar! {"
            SELECT to_json(EXISTS (SELECT FROM public.vm_pool_leases l JOIN sandpool.stages s ON s.id = stage_id
                WHERE l.vmid = $1 AND l.lease_id = $2 AND status = 'leased' AND ($3 OR s.state <> 'ended' OR held_until IS NULL)))",
        vm.lease.vmid, vm.lease.id, vm.is_held};
        self.one(watchable).await
    }
}

impl ExternalWriter {
    /// Records that a user has opened a console on the VM, and notifies the leader.
    pub async fn note_console(&self, vm: &HandedOverVm, user: &str) -> Result<()> {
        let note = query! {"
            WITH console AS (INSERT INTO sandpool.consoles (lease_id, opened_by) VALUES ($1, left($2, 253)))
            SELECT FROM pg_notify('sandpool', json_build_object('console_of', $3::uuid)::text)", vm.lease.id, storable(user), vm.job_uid};
        self.0.change(note).await.map(drop)
    }
}
