//! The replicas, and their upgrade from a released program while jobs run.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use stack::{Controller, FileStore, Stack};

use crate::Run;
use crate::pools::{self, Release};

/// How long the released program runs before the upgrade: long enough for jobs to be in every phase.
const LOAD_BEFORE_UPGRADE: Duration = Duration::from_secs(10);

/// Makes `stack.binary` a link to `program`, so that a replica which starts again runs that.
pub fn choose_program(stack: &Stack, program: &Path) -> Result<()> {
    let next = stack.dir.join("next");
    symlink(program.canonicalize()?, &next)?;
    Ok(std::fs::rename(next, &stack.binary)?)
}

/// Starts two replicas. They are set up by environment variables, since a release ignores those that it does not know.
pub async fn start_replicas(stack: &Stack, store: &FileStore) -> [Controller; 2] {
    let (first, _) = stack.install_with_access_unchecked(Some(store), |_| ()).await;
    let (http_addr, webhook_addr) = (stack.free_addr(), stack.free_addr());
    let mut command = stack.controller_command(http_addr, webhook_addr);
    command.envs(store.variables.clone());
    [first, stack.spawn_controller(command, http_addr, webhook_addr)]
}

/// Upgrades as Helm does: the CRDs, then one replica after the other.
/// The old leader is still at work when the migration runs.
pub async fn roll_out(run: &Run, replicas: &mut [Controller; 2], program: &Path) -> Result<()> {
    if run.stack.sandpool(&["upload", "--help"]).await.code == 0 {
        pools::use_features_of(run, Release::WithFiles).await;
    }
    tokio::time::sleep(LOAD_BEFORE_UPGRADE).await;
    let began = jiff::Timestamp::now();
    choose_program(&run.stack, program)?;
    run.stack.install_crds().await;
    let leader = usize::from(replicas[1].is_leader().await);
    for index in [1 - leader, leader] {
        replicas[index].terminate().await;
        replicas[index].restart();
        replicas[index].ready().await;
    }
    run.count_outage("upgrade", began);
    pools::use_features_of(run, Release::Current).await;
    Ok(())
}
