//! Takes a slot from dirty or blocked to free. Ownership is read afresh before each stop and each destroy.

use super::Driver;
use super::plan::{self, Cleanup};
use crate::fleet::occupants::{stuck_lock, stuck_stub};
use crate::fleet::readers;
use crate::model::reasons::{Notice, Obstacle};
use crate::model::timing::{Poll, between};
use crate::proxmox::ownership::OwnedVm;
use crate::proxmox::{self, Cause, Client, Delivery};
use crate::runtime::queue::Next;
use crate::store::pools::Source;
use crate::store::slots::Slot;
use anyhow::{Result, ensure};
use std::time::{Duration, Instant};
use uuid::Uuid;

/// The number of failures in a row after which a slot is named in its pool's status.
const FAILURES_BEFORE_WARNING: u32 = 5;
const READER_POLL: Poll = Poll { fraction: 4, millis: 200..=5000 };
/// After this long, a VM that waits for the one that has its disks counts as failing to be destroyed.
const READER_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct StuckLock(String);

fn under_backup(vmid: i32) -> String {
    format!(
        "VM {vmid} has the lock \"backup\", so it is paused until it can be destroyed; keep the pool's range out of backup jobs, \
         and if no backup is at work on it, run as root on its node: qm unlock {vmid}"
    )
}

impl Driver {
    pub(super) async fn clean(&self, slot: &Slot, failures: u32) -> Result<Next> {
        let next = self.try_clean(slot).await;
        if let Err(error) = &next
            && failures >= FAILURES_BEFORE_WARNING
            && slot.vm_token.is_some()
        {
            let failing = || format!("cannot destroy VM {} on {}, and will keep trying: {error}", slot.vmid, slot.node);
            let (obstacle, message) = match error.downcast_ref() {
                Some(StuckLock(message)) => (Obstacle::StuckLock, message.clone()),
                None => (Obstacle::CleanupFailing, failing()),
            };
            if slot.problem != Some(obstacle) {
                self.ctx.store.note_obstacle(slot, obstacle, &message).await?;
                self.ctx.reporter.warn_of_pool(&slot.pool, obstacle, &message);
            }
        }
        next
    }

    async fn try_clean(&self, slot: &Slot) -> Result<Next> {
        let connection = self.connection(slot).await?;
        let client = &connection.client;
        if let Some(task) = &slot.vm_task {
            return self.await_clone_end(client, slot, task).await;
        }
        match self.assess(client, slot).await? {
            Cleanup::Destroy(own) => return self.destroy(client, slot, &own).await,
            Cleanup::Vacate => return self.vacate(slot, None, Duration::ZERO).await,
            Cleanup::Wait(pause) => return Ok(Next::After(pause)),
            Cleanup::Locked(lock) => return Err(StuckLock(stuck_lock(slot.vmid, &lock)).into()),
            Cleanup::Stub(lock) => return Err(StuckLock(stuck_stub(slot.vmid, &lock)).into()),
            Cleanup::Pause(own) => {
                client.ensure_paused(&own).await?;
                return Err(StuckLock(under_backup(slot.vmid)).into());
            }
            Cleanup::Discard(why) => return self.discard(slot, &why).await,
            Cleanup::TryClone(source) => return self.try_clone(client, slot, source).await,
            Cleanup::CloseClone => self.ctx.store.close_clone(slot, false).await?,
            Cleanup::EndTrial => self.ctx.store.end_trial(slot).await?,
        }
        Ok(Next::Again)
    }

    async fn assess<'a>(&self, client: &Client, slot: &'a Slot) -> proxmox::Result<Cleanup<'a>> {
        Ok(plan::cleanup(slot, self.inspect(client, slot).await?, self.ctx.timers))
    }

    /// Waits for the clone task of a VM that is no longer wanted.
    async fn await_clone_end(&self, client: &Client, slot: &Slot, task: &str) -> Result<Next> {
        // A refusal ends the wait once the settle time has passed, since the task's node may never come back.
        let is_hopeless = |delivery| matches!(delivery, Delivery::Refused(_)) && !plan::settling(slot, self.ctx.timers);
        match client.finish(task).await {
            Err(error) if error.is(Cause::TaskUnknown) || is_hopeless(error.delivery) => {
                self.ctx.store.track_clone(slot, None).await?
            }
            Err(error) if error.delivery != Delivery::TaskFailed => return Err(error.into()),
            _ => self.ctx.store.close_clone(slot, false).await?,
        }
        Ok(Next::Again)
    }

    async fn destroy(&self, client: &Client, slot: &Slot, own: &OwnedVm) -> Result<Next> {
        if let Some((reader, _)) = readers::remaining(client, own).await?.first() {
            client.ensure_stopped(own).await?;
            let waited = slot.released_at.map_or(Duration::MAX, |at| between(at, slot.now));
            ensure!(waited < READER_PATIENCE, "the guest on vmid {reader} may still have its disks, and must go first");
            return Ok(Next::After(READER_POLL.pause(waited)));
        }
        client.finish(&client.stop(own).await?).await?;
        let stopped_at = Instant::now();

        let permit = self.ctx.fleet.operations.of(&slot.pool).acquire().await;
        let own = match self.assess(client, slot).await? {
            Cleanup::Destroy(now) if now.marker.readers == own.marker.readers => now,
            _ => return Ok(Next::Again),
        };
        let flags = plan::inherited_flags(&own.config);
        if !flags.is_empty() {
            client.configure(&own, &flags).await?;
            return Ok(Next::Again);
        }
        let warnings = client.finish_destroy(&client.destroy(&own).await?).await?;
        drop(permit);
        if let Some(warnings) = &warnings {
            let note =
                format!("VM {} is destroyed, but may have left a disk on {}: {warnings}", slot.vmid, own.vm.node);
            self.ctx.reporter.warn_of_pool(&slot.pool, Notice::LeakedDisk, &note);
            self.ctx.metrics.destroy_warned(&slot.pool.name);
        }
        if client.is_free(slot.vmid).await? {
            return self.vacate(slot, warnings.as_deref(), stopped_at.elapsed()).await;
        }
        // The node that answered may not have heard of the destroy yet.
        Ok(Next::After(Duration::from_millis(200)))
    }

    /// Makes a trial clone. The token cannot list volumes, so only a clone can tell whether a leftover one has gone.
    /// If the clone works, its VM is destroyed like any other, and that frees the slot.
    async fn try_clone(&self, client: &Client, slot: &Slot, source: &Source) -> Result<Next> {
        let (token, _permit) = (Uuid::new_v4(), self.ctx.fleet.operations.of(&slot.pool).acquire().await);
        if !self.ctx.store.intend_trial(slot, token).await? {
            return Ok(Next::After(self.ctx.timers.resync));
        }
        let slot = Slot { vm_token: Some(token), ..slot.clone() };
        let task = self.ask_for_clone(client, &slot, source).await?;
        self.ctx.store.track_clone(&slot, Some(&task)).await?;
        // The next pass reads the task's result. This wait only makes the permit last as long as the task.
        let _ = client.finish(&task).await;
        Ok(Next::Again)
    }

    async fn vacate(&self, slot: &Slot, warnings: Option<&str>, rested: Duration) -> Result<Next> {
        self.ctx.store.vacate(slot, warnings, rested).await?;
        Ok(Next::Idle)
    }
}
