//! The loops. Each observes, plans in a pure `plan`, acts and reports. They meet in PostgreSQL.

mod camera;
mod discards;
mod janitor;
mod job;
mod limits;
mod orders;
mod pool;
mod schedule;
mod term;
mod vm;

pub use term::Controller;
