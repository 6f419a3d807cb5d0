//! Each pool's limit on clones and destroys.
//!
//! Permits go out in the order in which they are asked for. The scheduler keeps one place in that line and destroys
//! keep one between them, so when permits are scarce the two take turns.

use crate::store::pools::Pool;
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use uuid::Uuid;

#[derive(Default)]
pub struct Operations(Mutex<HashMap<Uuid, Arc<Gate>>>);

pub struct Gate {
    size: i32,
    permits: Arc<Semaphore>,
    turnstile: tokio::sync::Mutex<()>,
}

pub struct Permit(#[expect(dead_code, reason = "dropping it frees the permit")] Option<OwnedSemaphorePermit>);

impl Operations {
    pub fn of(&self, pool: &Pool) -> Arc<Gate> {
        let size = pool.recipe.max_operations.max(1);
        let mut gates = lock(&self.0);
        let in_use = |gate: &Arc<Gate>| Arc::strong_count(gate) > 1 || Arc::strong_count(&gate.permits) > 1;
        gates.retain(|uid, gate| if *uid == pool.uid { gate.size == size } else { in_use(gate) });
        let new = || Gate { size, permits: Arc::new(Semaphore::new(size as usize)), turnstile: Default::default() };
        gates.entry(pool.uid).or_insert_with(|| Arc::new(new())).clone()
    }
}

impl Gate {
    pub fn take_free(&self) -> Vec<Permit> {
        let free = std::iter::from_fn(|| self.permits.clone().try_acquire_owned().ok());
        free.map(|permit| Permit(Some(permit))).collect()
    }

    /// The scheduler's place in the line.
    pub async fn next(&self) -> Permit {
        Permit(self.permits.clone().acquire_owned().await.ok())
    }

    /// For all else.
    pub async fn in_turn(&self) -> Permit {
        let _first = self.turnstile.lock().await;
        self.next().await
    }
}
