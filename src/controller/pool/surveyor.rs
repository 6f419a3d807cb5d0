//! The surveyor asks Proxmox what each pool needs to know (the survey), and compares Proxmox's inventory with the slots
//! (the sweep). It has a queue of its own, so that a slow Proxmox delays no reaping.
//!
//! ```text
//! unsurveyed ─▶ read the Secret ─▶ survey ─▶ surveyed ─▶ sweep, if there is an inventory and the pool is stored
//!   ▲                 ▲                      with or       │  doubtful slots go to the VM loop;
//!   │                 │                      without       │  stray VMs and discs of ours are adopted
//!   │                 │                      a fault       ▼
//!   │                 └──── a resync or a wake-up ─────── idle
//!   └──── the surveyed part of the spec changes ───────────┘
//! ```
//!
//! An unusable Secret is itself the survey's fault. The pool loop is woken whenever the result differs from the last.

use crate::api::pool::{VmPoolSpec, VmidRange};
use crate::controller::context::Context;
use crate::fleet::connections::{Connection, Unusable};
use crate::fleet::survey::{self, Fault, Inputs, Survey};
use crate::kubernetes::lacks_right;
use crate::model::reasons::{Notice, Obstacle, PoolFault};
use crate::proxmox::Client;
use crate::proxmox::cluster::Inventory;
use crate::proxmox::ownership::Found;
use crate::runtime::queue::{Lane, Next};
use crate::store::files::Disc;
use crate::store::pools::Pool;
use crate::store::slots::{InUse, VmState};
use crate::sync::lock;
use anyhow::Result;
use kube::ResourceExt;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;
use uuid::Uuid;

pub struct Surveyor {
    pub ctx: Arc<Context>,
    pub results: Mutex<HashMap<Uuid, (Inputs, Survey)>>,
}

impl Surveyor {
    /// Returns the latest survey of this very spec. If there is none, one is started, which will wake the pool.
    pub(super) fn result(&self, uid: Uuid, spec: &VmPoolSpec) -> Option<Survey> {
        let known = lock(&self.results).get(&uid).filter(|(inputs, _)| *inputs == Inputs::of(spec)).cloned();
        if known.is_none() {
            self.ctx.wakeups.surveys.wake_if_idle(Lane::Urgent, uid);
        }
        known.map(|(_, survey)| survey)
    }

    pub(super) fn forget(&self, uid: Uuid) {
        lock(&self.results).remove(&uid);
    }

    pub async fn survey(self: Arc<Self>, uid: Uuid) -> Result<Next> {
        let Some(object) = self.ctx.objects.pools.get(uid) else { return Ok(Next::Idle) };
        let Ok(pool) = &object.0 else { return Ok(Next::Idle) };
        tracing::Span::current().record("pool", pool.name_any());
        let inputs = Inputs::of(&pool.spec);
        // A changed spec shares no earlier answers, since it may rest on a change in Proxmox that is just as new.
        let is_routine = lock(&self.results).get(&uid).is_some_and(|(known, _)| *known == inputs);
        let now = Instant::now();
        let since = now.checked_sub(self.ctx.timers.resync / 2).filter(|_| is_routine).unwrap_or(now);
        let (survey, seen) = match self.ctx.fleet.connections.get_since(&inputs.secret, since).await {
            Err(Unusable::Unread(error)) if lacks_right(&error) => {
                let message = format!("the controller may not read the Secret ({error}); grant its account that");
                (Fault::new(PoolFault::SecretInvalid, message).into(), None)
            }
            Err(error @ Unusable::Unread(_)) => return Err(error.into()),
            Err(error @ Unusable::Missing { .. }) => {
                (Fault::new(PoolFault::SecretMissing, error.to_string()).into(), None)
            }
            Err(error @ Unusable::Invalid { .. }) => {
                (Fault::new(PoolFault::SecretInvalid, error.to_string()).into(), None)
            }
            Ok(connection) => {
                let (survey, inventory) = survey::survey(&connection.client, &inputs, since).await;
                (survey, inventory.map(|inventory| (connection, inventory)))
            }
        };
        let surveyed = (inputs, survey);
        if lock(&self.results).insert(uid, surveyed.clone()).as_ref() != Some(&surveyed) {
            self.ctx.wakeups.pools.wake(uid);
        }
        if let Some((connection, inventory)) = seen {
            connection.note_inventory(inventory.clone());
            let census = match pool.spec.private_network() {
                Some(private) => self.take_census(&private.bridge, &connection, &inventory).await,
                None => Ok(()),
            };
            if let Some(stored) = self.ctx.store.pool(uid).await? {
                self.sweep(&stored, &connection, &inventory).await?;
                self.adopt_discs(&stored, &connection.client.sharing_since(since)).await?;
            }
            census?;
        }
        let inputs_now =
            self.ctx.objects.pools.get(uid).and_then(|object| Some(Inputs::of(&object.0.as_ref().ok()?.spec)));
        Ok(if inputs_now.is_some_and(|now| now != surveyed.0) { Next::Again } else { Next::Idle })
    }

    /// Has the VM loop check the slots that may be wrong, and adopts the VMs of ours that are in no slot.
    async fn sweep(&self, pool: &Pool, connection: &Connection, inventory: &Inventory) -> Result<()> {
        let in_use = self.ctx.store.slots_in_use(pool.uid).await?;
        let first = lock(&connection.swept).insert(pool.uid);
        suspects(pool.range(), &in_use, inventory, first).into_iter().for_each(|vmid| self.ctx.wakeups.suspect(vmid));
        // Every running VM is checked, since the inventory does not show what a VM is connected to.
        let running = in_use.iter().filter(|slot| matches!(slot.vm_state, VmState::Starting | VmState::Ready));
        running.for_each(|slot| self.ctx.wakeups.suspect(slot.vmid));
        self.adopt_strays(pool, connection, inventory).await
    }

    /// Finds the discs of ours that the database has forgotten, or whose upload came late.
    async fn adopt_discs(&self, pool: &Pool, client: &Client) -> Result<()> {
        let Some(storage) = &pool.recipe.disc_storage else { return Ok(()) };
        for node in pool.recipe.sources.iter().map(|source| &source.node) {
            // Errors are ignored, since an upload finds out what is wrong with the storage and has the pool say so.
            let names = client.images(node, storage).await.unwrap_or_default();
            for id in names.iter().filter_map(|name| self.ctx.fleet.disc_id(name)) {
                self.ctx.store.adopt_disc(&Disc { id, node: node.clone(), storage: storage.clone() }, pool).await?;
            }
        }
        Ok(())
    }

    /// Finds our VMs on vmids that are no longer slots. Each was named `<prefix>-<vmid>`, whatever the prefix was then.
    async fn adopt_strays(&self, pool: &Pool, connection: &Connection, inventory: &Inventory) -> Result<()> {
        let named_like_ours =
            |vmid: &i32| inventory.guests.get(vmid).is_some_and(|guest| guest.name.ends_with(&format!("-{vmid}")));
        let candidates: Vec<i32> = {
            let mut foreign_vmids = lock(&connection.foreign_vmids);
            foreign_vmids.retain(named_like_ours);
            inventory
                .guests
                .keys()
                .copied()
                .filter(|vmid| named_like_ours(vmid) && !foreign_vmids.contains(vmid))
                .collect()
        };
        for vmid in self.ctx.store.without_row(&candidates).await? {
            let listed_on = &inventory.guests[&vmid].node;
            match connection.client.inspect(self.ctx.fleet.installation, vmid, None, listed_on).await {
                Ok(Found::Leaked { token, node })
                    if self.ctx.store.adopt_stray(pool.uid, vmid, &node, token).await? =>
                {
                    let note = format!("VM {vmid} has our marker but is in no pool; destroying it");
                    self.ctx.reporter.warn_of_pool(pool, Notice::LeakedVm, &note);
                }
                Ok(Found::Foreign(_)) => _ = lock(&connection.foreign_vmids).insert(vmid),
                // The next sweep looks again.
                _ => {}
            }
        }
        Ok(())
    }
}

/// Returns the vmids that are worth a closer look. The inventory lags and has no markers, so it proves nothing.
/// A term's `first` sweep doubts every spare VM, since the database may have been restored and call a used one warm.
fn suspects(range: VmidRange, in_use: &[InUse], inventory: &Inventory, first: bool) -> Vec<i32> {
    let doubted = in_use.iter().filter(|slot| looks_wrong(slot, inventory) || (first && !slot.leased));
    let expected: HashSet<i32> = in_use.iter().map(|slot| slot.vmid).collect();
    let unexpected = inventory.guests.keys().filter(|vmid| range.contains(**vmid) && !expected.contains(vmid));
    doubted.map(|slot| slot.vmid).chain(unexpected.copied()).collect()
}

fn looks_wrong(slot: &InUse, inventory: &Inventory) -> bool {
    match (slot.vm_state, inventory.guests.get(&slot.vmid)) {
        (VmState::Ready | VmState::Blocked, None) => true,
        // A leased guest may well have shut itself down.
        (VmState::Ready, Some(guest)) => {
            let dead = guest.status == "stopped" || inventory.is_down(&guest.node);
            guest.node != slot.node || guest.template || guest.kind != "qemu" || (dead && !slot.leased)
        }
        (VmState::Blocked, Some(guest)) => slot.problem == Some(Obstacle::StuckLock) && guest.lock.is_none(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxmox::cluster::Resource;

    #[test]
    fn a_slot_is_doubted_only_if_the_inventory_disagrees() {
        let guest = |status: &str, node: &str| Resource {
            kind: "qemu".into(),
            status: status.into(),
            node: node.into(),
            ..Resource::default()
        };
        let ready = |leased| vec![InUse { vmid: 1, node: "a".into(), leased, vm_state: VmState::Ready, problem: None }];
        for (in_use, guest, first, doubted) in [
            (ready(false), Some(guest("running", "a")), false, false),
            (ready(false), Some(guest("running", "a")), true, true),
            (ready(false), Some(guest("stopped", "a")), false, true),
            (ready(true), Some(guest("stopped", "a")), true, false),
            (ready(true), Some(guest("running", "b")), false, true),
            (ready(true), None, false, true),
            (Vec::new(), Some(guest("running", "a")), false, true),
        ] {
            let nodes = [("a".into(), Resource::default())].into();
            let inventory = Inventory {
                nodes,
                guests: guest.map(|guest| (1, guest)).into_iter().collect(),
                ..Inventory::default()
            };
            assert_eq!(
                !suspects(VmidRange { min: 1, max: 1 }, &in_use, &inventory, first).is_empty(),
                doubted,
                "{in_use:?}"
            );
        }
    }
}
