//! The three loops, and the leadership under which they run.

mod cache;
pub mod connections;
mod context;
mod job;
mod leadership;
pub mod metrics;
pub mod ownership;
pub mod pool;
mod queue;
mod term;
mod vm;

pub use job::Commands;

use crate::store::Database;
use metrics::Metrics;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// What a controller has from start to exit, leader or not.
#[derive(Clone)]
pub struct Controller {
    pub kube: kube::Client,
    pub database: Database,
    pub metrics: Arc<Metrics>,
    pub commands: Arc<Commands>,
    /// Where the pools' Secrets are.
    pub namespace: String,
    pub resync: Duration,
    /// How long a clone whose reply was lost may take to appear.
    pub clone_settle: Duration,
    pub retention_days: i32,
}

/// No critical section here can leave its data half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The time from one reading of the database's clock to a later one.
fn between(earlier: jiff::Timestamp, later: jiff::Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}
