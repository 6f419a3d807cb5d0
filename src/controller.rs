//! The leader's loops. Each observes, plans in a pure `plan`, acts and reports. They share state through PostgreSQL.

mod context;
mod erasure;
mod garbage;
mod job;
mod limits;
mod orders;
mod pool;
mod schedule;
mod screenshots;
mod term;
mod vm;

pub use context::Timers;
pub use term::Controller;
