//! The controller is killed at each step of a VM's life.

use crate::support::*;
use stack::proxmox::{Moment, Verdict};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Kills the controller at the first call about a job's VM, then at the second, and so on until a job has none left.
async fn kill_at_every_call(moment: Moment) {
    let stack = Stack::start(BINARY).await;
    stack
        .proxmox
        .configure(|s| [s.clone_time, s.start_time, s.stop_time, s.destroy_time, s.boot_time] = [Duration::ZERO; 5]);
    let mut w = World::on(stack, [pool("p", 9100, 9100)]).await;
    let killed_at = Arc::new(std::sync::Mutex::new(Vec::new()));
    for nth in 0.. {
        let (kill, seen, calls) = (w.controller.killer(), AtomicUsize::new(0), killed_at.clone());
        w.proxmox.set_observer(Some(Arc::new(move |call, vmid, now| {
            if now != moment || vmid != Some(9100) || seen.fetch_add(1, SeqCst) != nth {
                return Verdict::Proceed;
            }
            kill();
            calls.lock().unwrap().push(call);
            Verdict::Drop
        })));
        let name = format!("j{nth}");
        w.add(job(&name, [exec("run", "p", "echo hello")]).with(json!({"backoffLimit": 0}))).await;
        let clean = "SELECT bool_and(vm_state = 'absent') FROM vm_pool_leases";
        let killed = until("the kill, or the end of the VM", async || {
            let ended = w.job(&name).await["status"].holds("Finished").is_some() && w.value(clean).await == true;
            let killed = killed_at.lock().unwrap().get(nth).copied();
            (ended || killed.is_some()).then_some(killed)
        })
        .await;
        let Some(call) = killed else { break };
        w.controller.restart();
        let status = w.finished(&name).await;
        // Between the recorded intent and the recorded answer, a command's fate cannot be known.
        let unknowable =
            matches!(call, Call::WriteConfig | Call::Exec | Call::ExecStatus) && status["reason"] == "ResultLost";
        assert!(status["phase"] == "Succeeded" || unknowable, "killed at {call:?}: {status}");
        w.ends_clean().await;
    }
    let killed_at = killed_at.lock().unwrap();
    use Call::*;
    for call in
        [NextId, Clone, TaskStatus, ReadConfig, Start, AgentPing, Status, WriteConfig, Exec, ExecStatus, Stop, Destroy]
    {
        assert!(killed_at.contains(&call), "never killed at {call:?}: {killed_at:?}");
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
