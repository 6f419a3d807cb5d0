//! Sharing between tasks.

pub mod recent;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The one way in which a mutex is locked. No critical section here can leave its data half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
