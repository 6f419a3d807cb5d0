//! What tasks use to share things: mutexes, turns at something rationed, and recent answers.

pub mod recent;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Locks a mutex even if it is poisoned, since no critical section in sandpool can leave its data half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The right to use something that is rationed. The turn ends when this value is dropped.
#[derive(Default)]
pub struct Turn(Vec<OwnedSemaphorePermit>);

impl Turn {
    /// Waits for a turn at a ration.
    pub async fn at(ration: &Arc<Semaphore>) -> Self {
        Self::default().and_at(ration).await
    }

    /// Waits for a turn at a second ration, while keeping this one.
    pub async fn and_at(self, ration: &Arc<Semaphore>) -> Self {
        ration.clone().acquire_owned().await.into_iter().fold(self, Self::with)
    }

    pub fn with(mut self, permit: OwnedSemaphorePermit) -> Self {
        self.0.push(permit);
        self
    }
}
