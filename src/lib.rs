//! sandpool leases disposable Proxmox VMs to analysis jobs.
//!
//! Only [`api`], the resources, is a public interface. All else is the program's own, and changes without notice.
//! `docs/architecture.md` is its map.

pub mod api;
mod cli;
mod controller;
mod fleet;
mod guest;
mod http;
mod kubernetes;
mod library;
mod model;
mod objects;
mod proxmox;
mod runtime;
mod server;
mod store;
mod sync;
mod ui;
mod views;
mod wire;

#[doc(hidden)]
pub use cli::main;
