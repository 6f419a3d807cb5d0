//! The built binary against a real API server and PostgreSQL, and a simulated Proxmox.

mod admission;
mod bad_input;
mod commands;
mod crashes;
mod failover;
mod foreign_guests;
mod jobs;
mod nodes;
mod outages;
mod proxmox_faults;
mod reaping;
mod replay;
mod restores;
mod sandgnat;
mod sizing;
mod support;
mod warm;
