//! The controller is killed at each step of a VM's life.

use crate::support::*;
use stack::proxmox::{Moment, Verdict};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Runs a job, and kills the controller at the `nth` such call about its VM. False if there were not that many.
async fn kill_at(w: &mut World, call: Call, nth: usize, moment: Moment) -> bool {
    let (kill, seen) = (w.controller.killer(), Arc::new(AtomicUsize::new(0)));
    let counter = seen.clone();
    w.proxmox.set_observer(Some(Arc::new(move |this, vmid, now| {
        if (this, vmid, now) != (call, Some(9100), moment) || counter.fetch_add(1, SeqCst) != nth {
            return Verdict::Proceed;
        }
        kill();
        Verdict::Drop
    })));
    let name = format!("{call:?}-{nth}").to_lowercase();
    w.add(job(&name, [exec("run", "p", "echo hello")]).with(json!({"backoffLimit": 0}))).await;
    let killed = until("the kill, or the end of the VM", async || {
        let finished = w.job(&name).await["status"].holds("Finished").is_some();
        let ended = finished && w.value("SELECT vm_state FROM vm_pool_leases").await == "absent";
        let killed = seen.load(SeqCst) > nth;
        (ended || killed).then_some(killed)
    })
    .await;
    w.proxmox.set_observer(None);
    if killed {
        w.controller.restart();
    }
    let status = w.finished(&name).await;
    // Between the recorded intent and the recorded answer, a command's fate cannot be known.
    let unknowable =
        matches!(call, Call::WriteConfig | Call::Exec | Call::ExecStatus) && status["reason"] == "ResultLost";
    assert!(status["phase"] == "Succeeded" || unknowable, "{status}");
    w.ends_clean().await;
    killed
}

async fn kill_at_every_call(moment: Moment) {
    use Call::*;
    let stack = Stack::start(BINARY).await;
    stack
        .proxmox
        .configure(|s| [s.clone_time, s.start_time, s.stop_time, s.destroy_time, s.boot_time] = [Duration::ZERO; 5]);
    // A resync reads the config too, and could do so just while a command is being sent.
    let controller = stack.install_with(|command| _ = command.env("SANDPOOL_RESYNC_SECONDS", "3600")).await;
    let mut w = World { controller, stack };
    w.add_pool(pool("p", 9100, 9100)).await;
    for call in
        [NextId, Clone, TaskStatus, ReadConfig, Start, AgentPing, Status, WriteConfig, Exec, ExecStatus, Stop, Destroy]
    {
        let mut nth = 0;
        while kill_at(&mut w, call, nth, moment).await {
            nth += 1;
        }
        assert!(nth > 0, "a VM's life has no {call:?}");
    }
}

#[tokio::test]
async fn killed_before_each_proxmox_call() {
    kill_at_every_call(Moment::Before).await;
}

#[tokio::test]
async fn killed_after_each_proxmox_call() {
    kill_at_every_call(Moment::After).await;
}
