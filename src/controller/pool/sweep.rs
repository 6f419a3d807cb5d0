//! Comparing the inventory with the slots. The inventory lags and has no markers, so it only says where to look.

use super::plan::range;
use crate::controller::connections::Connection;
use crate::controller::context::Context;
use crate::controller::lock;
use crate::controller::ownership::{Found, inspect};
use crate::proxmox::cluster::Inventory;
use crate::store::pools::Pool;
use crate::store::slots::{InUse, VmState};
use anyhow::Result;
use std::collections::HashSet;

pub async fn sweep(ctx: &Context, pool: &Pool, connection: &Connection, inventory: &Inventory) -> Result<()> {
    let in_use = ctx.store.slots_in_use(pool.uid).await?;
    // The database may have been restored since the last leader, and call a used VM warm.
    let first = lock(&connection.swept).insert(pool.uid);
    let suspects = in_use.iter().filter(|slot| looks_wrong(slot, inventory) || (first && !slot.leased));
    suspects.for_each(|slot| ctx.suspect(slot.vmid));
    let in_use: HashSet<i32> = in_use.iter().map(|slot| slot.vmid).collect();
    let unexpected = inventory.guests.keys().filter(|vmid| range(pool).contains(**vmid) && !in_use.contains(vmid));
    unexpected.for_each(|vmid| ctx.suspect(*vmid));
    adopt_strays(ctx, pool, connection, inventory).await
}

fn looks_wrong(slot: &InUse, inventory: &Inventory) -> bool {
    match (slot.vm_state, inventory.guests.get(&slot.vmid)) {
        (VmState::Ready | VmState::Blocked, None) => true,
        // A leased guest may well have shut itself down.
        (VmState::Ready, Some(guest)) => {
            let dead = guest.status == "stopped" || inventory.is_down(&guest.node);
            guest.node != slot.node || guest.template || guest.kind != "qemu" || (dead && !slot.leased)
        }
        (VmState::Blocked, Some(guest)) => slot.problem.as_deref() == Some("StuckLock") && guest.lock.is_none(),
        _ => false,
    }
}

/// Finds our VMs on vmids that are no longer slots. Each was named `<prefix>-<vmid>`, whatever the prefix was then.
async fn adopt_strays(ctx: &Context, pool: &Pool, connection: &Connection, inventory: &Inventory) -> Result<()> {
    let named_like_ours =
        |vmid: &i32| inventory.guests.get(vmid).is_some_and(|guest| guest.name.ends_with(&format!("-{vmid}")));
    let candidates: Vec<i32> = {
        let mut strangers = lock(&connection.strangers);
        strangers.retain(named_like_ours);
        inventory.guests.keys().copied().filter(|vmid| named_like_ours(vmid) && !strangers.contains(vmid)).collect()
    };
    for vmid in ctx.store.without_row(&candidates).await? {
        match inspect(&connection.client, ctx.installation, vmid, &inventory.guests[&vmid].node).await {
            Ok(Found::Ours(own)) if ctx.store.adopt_stray(pool.uid, vmid, &own.vm.node, own.marker.token).await? => {
                ctx.warn_of_pool(
                    pool,
                    "LeakedVm",
                    &format!("VM {vmid} has our marker but is in no pool; destroying it"),
                );
                ctx.vm_queue.wake(vmid);
            }
            Ok(Found::Foreign(_)) => _ = lock(&connection.strangers).insert(vmid),
            // The next sweep looks again.
            _ => {}
        }
    }
    Ok(())
}
