//! Each pool's limit on clones and destroys.
//!
//! Permits go out in the order in which they are asked for. The scheduler has one place among the waiters, and all other
//! work shares a second, so clones and destroys alternate when permits are scarce.

use crate::store::pools::Pool;
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use uuid::Uuid;

#[derive(Default)]
pub struct Operations(Mutex<HashMap<Uuid, Arc<Gate>>>);

/// The permits of one pool.
pub struct Gate {
    sizes: Mutex<Sizes>,
    permits: Arc<Semaphore>,
    one_waiter: tokio::sync::Mutex<()>,
}

/// How many permits a pool should have, and how many exist. The two differ while surplus permits are still in use.
struct Sizes {
    wanted: usize,
    issued: usize,
}

/// The right to run one clone or destroy. Dropping it frees the permit, or retires it if the limit has been lowered.
pub struct Permit(Option<OwnedSemaphorePermit>, Arc<Gate>);

impl Drop for Permit {
    fn drop(&mut self) {
        let mut sizes = lock(&self.1.sizes);
        if sizes.issued > sizes.wanted {
            sizes.issued -= 1;
            self.0.take().into_iter().for_each(OwnedSemaphorePermit::forget);
        }
    }
}

fn size(pool: &Pool) -> usize {
    pool.recipe.max_operations.max(1) as usize
}

impl Operations {
    pub fn of(&self, pool: &Pool) -> Arc<Gate> {
        let mut gates = lock(&self.0);
        gates.retain(|uid, gate| *uid == pool.uid || Arc::strong_count(gate) > 1);
        let new = || Gate {
            sizes: Mutex::new(Sizes { wanted: size(pool), issued: size(pool) }),
            permits: Arc::new(Semaphore::new(size(pool))),
            one_waiter: Default::default(),
        };
        gates.entry(pool.uid).or_insert_with(|| Arc::new(new())).clone()
    }

    /// Applies a pool's limit. The pool must just have been read or written, or an outdated limit would come back.
    pub fn resize(&self, pool: &Pool) {
        let gate = self.of(pool);
        let Sizes { wanted, issued } = &mut *lock(&gate.sizes);
        *wanted = size(pool);
        if *wanted >= *issued {
            gate.permits.add_permits(*wanted - std::mem::replace(issued, *wanted));
        } else {
            *issued -= gate.permits.forget_permits(*issued - *wanted);
        }
    }
}

impl Gate {
    pub fn take_free(self: &Arc<Self>) -> Vec<Permit> {
        let free = std::iter::from_fn(|| self.permits.clone().try_acquire_owned().ok());
        free.map(|permit| Permit(Some(permit), self.clone())).collect()
    }

    /// Waits for a permit, directly on the semaphore. Only the scheduler calls this, and all other work calls `acquire`.
    pub async fn next(self: &Arc<Self>) -> Permit {
        Permit(self.permits.clone().acquire_owned().await.ok(), self.clone())
    }

    /// Waits for a permit. Only one caller at a time waits on the semaphore, so that these callers share one place.
    pub async fn acquire(self: &Arc<Self>) -> Permit {
        let _first = self.one_waiter.lock().await;
        self.next().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_limit_counts_the_operations_that_are_under_way() {
        let (operations, mut pool, mut busy) = (Operations::default(), Pool::default(), Vec::new());
        for (limit, ending, expected) in [(8, 0, 8), (2, 3, 5), (2, 4, 2), (3, 0, 3)] {
            pool.recipe.max_operations = limit;
            operations.resize(&pool);
            busy.truncate(busy.len() - ending);
            busy.extend(operations.of(&pool).take_free());
            assert_eq!(busy.len(), expected);
        }
    }
}
