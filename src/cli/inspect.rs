//! Looking at pools, jobs and history. None of these commands changes anything by itself.

pub mod history;
pub mod size;
pub mod status;
pub mod ui;
pub mod why;
