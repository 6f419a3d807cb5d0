//! sandpool leases disposable Proxmox VMs to analysis jobs. `docs/architecture.md` is the map.

mod admission;
mod api;
mod cli;
mod controller;
mod fleet;
mod guest;
mod kubernetes;
mod model;
mod proxmox;
mod store;

// The work is waiting on servers, and passing tasks between threads would cost more than it gains.
#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    cli::main().await
}
