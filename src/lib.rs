//! sandpool leases disposable Proxmox VMs to analysis jobs.
//!
//! Only [`api`], the resources, is a public interface. All else is the program's own, and changes without notice.
//! `docs/architecture.md` is its map.

pub mod api;
mod bucket;
mod cli;
mod controller;
mod file_store;
mod fleet;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod guest;
mod http;
mod kubernetes;
mod model;
mod namespaces;
mod proxmox;
mod runtime;
mod server;
mod store;
mod sync;
mod ui;
mod views;
mod wire;

// The fuzzer needs none of the program, and builds much faster without it.
#[cfg(not(fuzzing))]
#[doc(hidden)]
pub use cli::main;
