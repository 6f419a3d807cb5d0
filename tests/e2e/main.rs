//! The built binary against a real API server and PostgreSQL, and a simulated Proxmox.

mod admission;
mod bad_input;
mod chart;
mod cli_files;
mod cli_inspect;
mod cli_run;
mod commands;
mod crashes;
mod failover;
mod foreign_guests;
mod gitops;
mod guests;
mod jobs;
mod nodes;
mod outages;
mod proxmox_faults;
mod python_worker;
mod real_failures;
mod reaping;
mod replay;
mod restores;
mod sandgnat;
mod shells;
mod sizing;
mod support;
mod warm;
