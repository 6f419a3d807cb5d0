//! sandpool leases disposable Proxmox VMs to analysis jobs. `docs/architecture.md` is the map.

mod admission;
mod api;
mod cli;
mod controller;
mod kubernetes;
mod proxmox;
mod store;

#[tokio::main]
async fn main() -> std::process::ExitCode {
    cli::main().await
}
