//! The harness's own promise: it leaves nothing behind.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::proxmox::Guest;
use crate::wait::{TIME_LIMIT, within};
use crate::{Stack, until};

const VICTIM: &str = "STACK_TEST_VICTIM";
/// The name of QEMU's process. QEMU is started through its own copy of the loader, which names the process.
const QEMU: &str = "ld-linux";

/// Runs itself again as the victim, which starts a stack and then waits for its input to close.
#[tokio::test]
async fn nothing_is_left_when_the_owner_returns_or_is_killed() {
    if std::env::var_os(VICTIM).is_some() {
        return victim().await;
    }
    tokio::join!(end_victim(false), end_victim(true));
}

async fn victim() {
    let stack = Stack::start_own("unused").await;
    stack.enable_postgres_tls().await;
    tokio::join!(stack.stop_postgres(), stack.stop_api_server());
    tokio::join!(stack.start_postgres(), stack.start_api_server());
    stack.start_controller_manager().await;
    if let Some(mut guest) = Guest::real_template(9002, "pve1") {
        (guest.template, guest.running) = (false, true);
        stack.proxmox.add(guest);
        until("QEMU", async || (processes_in(&stack.dir, QEMU) == 1).then_some(())).await;
    }
    let mut stubborn = Command::new("sh");
    stubborn.args(["-c", "trap '' HUP; sleep 600 & wait"]);
    stubborn.current_dir(&stack.dir);
    let controller = stack.spawn_controller(stubborn, stack.free_addr(), stack.free_addr());
    let forked = async || (processes_in(&stack.dir, "sleep") == 1).then_some(());
    until("a grandchild", forked).await;
    controller.freeze();
    println!("\nstack in {}", stack.dir.display());
    std::io::stdin().lines().next();
}

async fn end_victim(kill: bool) {
    let mut victim = tokio::process::Command::new(std::env::current_exe().unwrap())
        .args(["--nocapture", "nothing_is_left_when_the_owner"])
        .env(VICTIM, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(victim.stdout.take().unwrap()).lines();
    let dir = until("the victim's stack", async || {
        let line = lines.next_line().await.unwrap().expect("the victim failed");
        line.strip_prefix("stack in ").map(PathBuf::from)
    })
    .await;
    let lock = fs::read_to_string(dir.join("postgres/data/postmaster.pid")).unwrap();
    let segment: Vec<_> = lock.lines().nth(6).unwrap().split_whitespace().collect();
    assert!(segment_exists(&segment));
    for program in ["etcd", "kube-apiserver", "kube-controller", "postgres"] {
        assert!(processes_in(&dir, program) > 0, "{program} is not running");
    }

    if kill {
        victim.start_kill().unwrap();
    }
    let status = within(TIME_LIMIT, "the victim to end", victim.wait()).await;
    assert_eq!(status.unwrap().success(), !kill);
    until("the stack to vanish", async || {
        (!dir.exists() && processes_in(&dir, "") == 0 && !segment_exists(&segment)).then_some(())
    })
    .await;
}

/// Counts the processes whose name starts with `name` and that work in `dir`, deleted or not.
fn processes_in(dir: &Path, name: &str) -> usize {
    let dir = dir.file_name().unwrap().to_str().unwrap();
    let matches = |process: PathBuf| {
        let cwd = fs::read_link(process.join("cwd")).ok()?;
        let comm = fs::read_to_string(process.join("comm")).ok()?;
        (cwd.to_str()?.contains(dir) && comm.starts_with(name)).then_some(())
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| matches(entry.path())).count()
}

fn segment_exists(key_and_id: &[&str]) -> bool {
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    let is_ours = |row: &str| row.split_whitespace().take(2).eq(key_and_id.iter().copied());
    table.lines().any(is_ours)
}
