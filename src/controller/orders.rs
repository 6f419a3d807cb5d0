//! The clones that the scheduler has decided on and the VM driver has yet to ask for.
//!
//! An order is the only proof that Proxmox has not been asked, so it is taken once. A slot that is `cloning` with
//! neither an order nor a task has a clone of unknown outcome.

use crate::fleet::operations::Permit;
use crate::store::pools::Source;
use crate::store::slots::Slot;
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::Mutex;
use uuid::Uuid;

pub struct Order {
    pub source: Source,
    pub permit: Permit,
}

/// The open orders, by the token of the VM to be made. Each has its slot too, once the scheduler knows it.
#[derive(Default)]
pub struct Orders(Mutex<HashMap<Uuid, (Order, Option<Slot>)>>);

impl Orders {
    /// Adds an order. Call this before the intent is committed, since the VM loop may find the slot any time after that.
    pub fn place(&self, token: Uuid, order: Order) {
        lock(&self.0).insert(token, (order, None));
    }

    /// Records the slot that the store has given to an order.
    pub fn confirm(&self, slot: Slot) {
        let mut orders = lock(&self.0);
        if let Some((_, known)) = slot.vm_token.and_then(|token| orders.get_mut(&token)) {
            *known = Some(slot);
        }
    }

    pub fn withdraw_unconfirmed(&self) {
        lock(&self.0).retain(|_, (_, slot)| slot.is_some());
    }

    /// Returns the slot as it was when its order was confirmed, which saves a read from the store.
    pub fn slot(&self, vmid: i32) -> Option<Slot> {
        lock(&self.0).values().filter_map(|(_, slot)| slot.as_ref()).find(|slot| slot.vmid == vmid).cloned()
    }

    pub fn take(&self, slot: &Slot) -> Option<Order> {
        lock(&self.0).remove(&slot.vm_token?).map(|(order, _)| order)
    }
}
