//! From a used or blocked slot to a free one. Ownership is read afresh before each stop and each destroy.

use super::plan::{self, Cleanup};
use super::{AGAIN, Driver};
use crate::controller::between;
use crate::controller::ownership::{Own, stuck_lock};
use crate::controller::queue::Next;
use crate::proxmox::{self, Cause, Client, Fate};
use crate::store::slots::{LEFTOVER_VOLUME, Slot, VmState};
use std::time::Duration;
use uuid::Uuid;

/// Failures in a row after which a slot is named in its pool's status.
const PATIENCE: u32 = 5;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct StuckLock(String);

impl Driver {
    pub(super) async fn clean(&self, slot: &Slot, failures: u32) -> Next {
        let next = self.try_clean(slot).await;
        if let Err(error) = &next
            && failures >= PATIENCE
            && slot.vm_token.is_some()
        {
            let (problem, message) = match error.downcast_ref() {
                Some(StuckLock(message)) => ("StuckLock", message.clone()),
                None => (
                    "CleanupFailing",
                    format!("cannot destroy VM {} on {}, and will keep trying: {error}", slot.vmid, slot.node),
                ),
            };
            if slot.problem.as_deref() != Some(problem) {
                self.ctx.store.note_problem(slot, problem, &message).await?;
                self.ctx.warn_of_pool(&slot.pool, problem, &message);
                self.ctx.pool_queue.wake(slot.pool.uid);
            }
        }
        next
    }

    async fn try_clean(&self, slot: &Slot) -> Next {
        let connection = self.ctx.proxmox.get(&slot.pool.recipe.secret).await?;
        let client = &connection.client;
        if let Some(task) = &slot.vm_task {
            match client.finish(task).await {
                Ok(()) => self.ctx.store.close_clone(slot, false).await?,
                Err(error) if error.fate == Fate::TaskFailed => self.ctx.store.close_clone(slot, false).await?,
                Err(error) if error.is(Cause::TaskUnknown) => self.ctx.store.track_clone(slot, None).await?,
                // The task's node may never come back.
                Err(error)
                    if matches!(error.fate, Fate::Refused(_))
                        && !plan::settling(slot, self.ctx.controller.clone_settle) =>
                {
                    self.ctx.store.track_clone(slot, None).await?;
                }
                Err(error) => return Err(error.into()),
            }
            return AGAIN;
        }
        let observe = async || {
            proxmox::Result::Ok(plan::cleanup(
                slot,
                self.inspect(client, slot).await?,
                self.ctx.controller.clone_settle,
            ))
        };
        let own = match observe().await? {
            Cleanup::Destroy(own) => own,
            Cleanup::Vacate if slot.problem.as_deref() == Some(LEFTOVER_VOLUME) => {
                return self.try_volume(client, slot).await;
            }
            Cleanup::Vacate => return self.vacate(slot, None).await,
            Cleanup::Settle => return Ok(Some(self.ctx.controller.clone_settle / 20)),
            Cleanup::Locked(lock) => return Err(StuckLock(stuck_lock(slot.vmid, &lock)).into()),
            // The sweep wakes the slot sooner if the guest goes.
            Cleanup::Discard(why)
                if slot.vm_state == VmState::Blocked && slot.problem_message.as_ref() == Some(&why.message) =>
            {
                return Ok(Some(self.ctx.controller.resync * 6));
            }
            Cleanup::Discard(why) => return self.discard(slot, &why).await,
        };
        if slot.vm_clone_open {
            self.ctx.store.close_clone(slot, false).await?;
            return AGAIN;
        }
        client.finish(&client.stop(&own.vm).await?).await?;

        let operation = self.operation(&slot.pool).await?;
        let Cleanup::Destroy(own) = observe().await? else { return AGAIN };
        if clear_inherited_flags(client, &own).await? {
            return AGAIN;
        }
        let warnings = client.finish_destroy(&client.destroy(&own.vm).await?).await?;
        drop(operation);
        if let Some(warnings) = &warnings {
            let note =
                format!("VM {} is destroyed, but may have left a disk on {}: {warnings}", slot.vmid, own.vm.node);
            self.ctx.warn_of_pool(&slot.pool, "LeakedDisk", &note);
            self.ctx.controller.metrics.destroy_warned(&slot.pool.name);
        }
        if client.is_free(slot.vmid).await? {
            return self.vacate(slot, warnings.as_deref()).await;
        }
        // The node that answers may not have heard yet.
        Ok(Some(Duration::from_millis(200)))
    }

    /// The token cannot list volumes, so only a clone can tell whether a leftover one has gone. If that works, the VM
    /// is destroyed like any other, and that frees the slot.
    async fn try_volume(&self, client: &Client, slot: &Slot) -> Next {
        if slot.vm_token.is_some() {
            self.ctx.store.end_trial(slot).await?;
            return AGAIN;
        }
        let interval = self.ctx.controller.resync * 6;
        let since_last = slot.vm_created_at.map_or(interval, |at| between(at, slot.now));
        if since_last < interval || slot.pool.not_ready.is_some() || slot.pool.paused {
            return Ok(Some(self.ctx.controller.resync));
        }
        let Some(source) = slot.pool.recipe.sources.iter().find(|source| source.node == slot.node) else {
            return self.vacate(slot, None).await;
        };
        let (token, _operation) = (Uuid::new_v4(), self.operation(&slot.pool).await?);
        if !self.ctx.store.intend_trial(slot, token).await? {
            return Ok(Some(interval));
        }
        let slot = Slot { vm_token: Some(token), ..slot.clone() };
        let task = self.ask_for_clone(client, &slot, token, source).await?;
        self.ctx.store.track_clone(&slot, Some(&task)).await?;
        // The next pass reads the verdict. This only keeps the turn until then.
        let _ = client.finish(&task).await;
        AGAIN
    }

    /// The slot goes to the next job at once.
    async fn vacate(&self, slot: &Slot, warnings: Option<&str>) -> Next {
        self.ctx.store.vacate(slot, warnings).await?;
        self.ctx.pool_queue.wake(slot.pool.uid);
        self.ctx.grant(&slot.pool.name, None).await?;
        self.offer_room().await?;
        Ok(None)
    }
}

/// `protection` would forbid the destroy, and `onboot` would run the sample again when its node restarts.
/// Returns whether there was anything to clear.
pub(super) async fn clear_inherited_flags(client: &Client, own: &Own) -> proxmox::Result<bool> {
    let inherited = own.config.protection || own.config.onboot;
    if inherited {
        client.configure(&own.vm, &own.config, &[("protection", "0"), ("onboot", "0")]).await?;
    }
    Ok(inherited)
}
