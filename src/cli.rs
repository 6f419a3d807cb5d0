//! The command line: a file per command.

mod controller;
mod crds;

use clap::{Parser, Subcommand};
use std::process::ExitCode;

/// Leases disposable Proxmox VMs to malware-analysis jobs
#[derive(Parser)]
#[command(name = "sandpool", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Controller(controller::Arguments),
    /// Print the CustomResourceDefinitions
    Crds,
}

pub async fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Controller(arguments) => controller::run(arguments).await,
        Command::Crds => crds::run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
