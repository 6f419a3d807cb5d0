//! The command line. Each command has a file, in the folder for what the user is doing.

mod analyse;
mod configure;
mod inspect;
mod interact;
mod operate;
mod shared;
mod steer;

use analyse::{erase, get, report, submit, upload, wait};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use configure::{check, grants, import, plan};
use inspect::{history, size, status, ui, why};
use interact::{console, cp, exec, process_tree, run, screenshot, shell};
use operate::{adopt, controller, crds, database_password, doctor};
use shared::{options, terminal};
use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use steer::{hold, release, stop};

/// Leases disposable Proxmox VMs to malware-analysis jobs
#[derive(Parser)]
#[command(
    name = "sandpool",
    version,
    after_help = "Examples:
  sandpool submit invoice.exe --profile triage --wait --output-dir out/
  sandpool report invoice-exe-k2m8x
  sandpool run --pool windows -- ./detonate.sh
  sandpool status --watch
  sandpool why invoice-exe-k2m8x"
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: options::Cluster,
}

#[derive(Subcommand)]
enum Command {
    Submit(submit::Arguments),
    Wait(wait::Arguments),
    Report(report::Arguments),
    Get(get::Arguments),
    Upload(upload::Arguments),
    Erase(erase::Arguments),
    Ui(ui::Arguments),
    Run(run::Arguments),
    Exec(exec::Arguments),
    Cp(cp::Arguments),
    Shell(shell::Arguments),
    Console(console::Arguments),
    Screenshot(screenshot::Arguments),
    Hold(hold::Arguments),
    Status(status::Arguments),
    Why(why::Arguments),
    Stop(stop::Arguments),
    Release(release::Arguments),
    History(history::Arguments),
    Size(size::Arguments),
    Check(check::Arguments),
    Plan(plan::Arguments),
    Grants(grants::Arguments),
    Import(import::Arguments),
    Adopt(adopt::Arguments),
    Doctor(doctor::Arguments),
    Controller(controller::Arguments),
    /// Print the CustomResourceDefinitions
    #[command(after_help = "Example:\n  sandpool crds | kubectl apply -f -")]
    Crds,
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(sandpool completion bash)")]
    Completion {
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    DatabasePassword(database_password::Arguments),
    #[command(hide = true)]
    Watchdog,
    #[command(hide = true)]
    Launch(process_tree::Launch),
}

// Commands mostly wait on servers, so passing tasks between threads would cost more than it gains.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> ExitCode {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let is_plugin =
        std::env::args_os().next().is_some_and(|path| std::path::Path::new(&path).ends_with("kubectl-sandpool"));
    let matches = Arguments::command().bin_name(if is_plugin { "kubectl sandpool" } else { "sandpool" }).get_matches();
    let Arguments { command, cluster } = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let result = match command {
        Command::Run(arguments) => {
            return run::run(arguments, cluster).await.unwrap_or_else(|error| fail(&error, run::OWN_FAILURE));
        }
        Command::Exec(arguments) => {
            return exec::run(arguments, cluster).await.unwrap_or_else(|error| fail(&error, run::OWN_FAILURE));
        }
        Command::Launch(command) => return run::launch(&command),
        Command::Cp(arguments) => cp::run(arguments, cluster).await,
        Command::Wait(arguments) => wait::run(arguments, cluster).await,
        Command::Erase(arguments) => erase::run(arguments, cluster).await,
        Command::Submit(arguments) => submit::run(arguments, cluster).await,
        Command::Ui(arguments) => ui::run(arguments, cluster).await,
        Command::Shell(arguments) => shell::run(arguments, cluster).await,
        Command::Console(arguments) => console::run(arguments, cluster).await,
        Command::Screenshot(arguments) => screenshot::run(arguments, cluster).await,
        Command::Hold(arguments) => hold::run(arguments, cluster).await,
        Command::Report(arguments) => report::run(arguments, cluster).await,
        Command::Get(arguments) => get::run(arguments, cluster).await,
        Command::Upload(arguments) => upload::run(arguments, cluster).await,
        Command::Status(arguments) => status::run(arguments, cluster).await,
        Command::Why(arguments) => why::run(arguments, cluster).await,
        Command::Stop(arguments) => stop::run(arguments, cluster).await,
        Command::Release(arguments) => release::run(arguments, cluster).await,
        Command::History(arguments) => history::run(arguments, cluster).await,
        Command::Size(arguments) => size::run(arguments, cluster).await,
        Command::Check(arguments) => check::run(arguments),
        Command::Plan(arguments) => plan::run(arguments, cluster).await,
        Command::Grants(arguments) => grants::run(arguments),
        Command::Import(arguments) => import::run(arguments, cluster),
        Command::Adopt(arguments) => adopt::run(arguments, cluster).await,
        Command::Doctor(arguments) => doctor::run(arguments, cluster).await,
        Command::Controller(arguments) => controller::run(arguments, cluster).await,
        Command::Watchdog => process_tree::watch().await,
        Command::Crds => crds::run(),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "sandpool", &mut script);
            std::io::stdout().write_all(&script).map_err(Into::into)
        }
        Command::DatabasePassword(arguments) => database_password::run(arguments, cluster).await,
    };
    result.map_or_else(|error| fail(&error, 1), |()| ExitCode::SUCCESS)
}

/// Prints the error, and returns the code to exit with.
fn fail(error: &anyhow::Error, code: u8) -> ExitCode {
    // A broken pipe means that the reader, such as `head`, has seen enough. 141 is the exit code for SIGPIPE.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::from(141);
    }
    terminal::note(&format!("error: {error:#}"));
    ExitCode::from(code)
}
