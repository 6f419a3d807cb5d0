//! What the loops run on: work queues, caches, leadership, and the ways in which they are woken and report.

pub mod cache;
pub mod leadership;
pub mod metrics;
pub mod objects;
pub mod queue;
pub mod reporter;
pub mod wakeups;
