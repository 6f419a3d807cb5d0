//! The controller is killed at each step of a VM's life.

use crate::support::*;
use stack::proxmox::{Moment, Verdict};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

const NOTHING_IS_LEFT: &str =
    "SELECT bool_and(vm_state = 'absent') AND NOT EXISTS (SELECT FROM sandpool.discs) FROM vm_pool_leases";

/// Runs a job, and kills the controller at the `nth` such call. Returns the job's status, and whether there were that many.
async fn kill_at(w: &mut World, job: Value, (call, nth, moment): (Call, usize, Moment)) -> (Value, bool) {
    let (kill, seen) = (w.controller.killer(), Arc::new(AtomicUsize::new(0)));
    let counter = seen.clone();
    w.proxmox.set_observer(Some(Arc::new(move |this, vmid, now| {
        let is_the_jobs = vmid.is_some_and(|vmid| vmid >= 9100) || matches!(this, Call::Upload | Call::DeleteImage);
        if (this, now) != (call, moment) || !is_the_jobs || counter.fetch_add(1, SeqCst) != nth {
            return Verdict::Proceed;
        }
        kill();
        Verdict::Drop
    })));
    let name = w.add(job.with(json!({"backoffLimit": 0}))).await["metadata"]["name"].text().to_owned();
    let killed = until("the kill, or the end of the VM", async || {
        let finished = w.job(&name).await["status"].holds("Finished").is_some();
        let ended = finished && w.value(NOTHING_IS_LEFT).await == true;
        let killed = seen.load(SeqCst) > nth;
        (ended || killed).then_some(killed)
    })
    .await;
    w.proxmox.set_observer(None);
    if killed {
        w.controller.restart();
    }
    let status = w.finished(&name).await;
    w.ends_clean().await;
    (status, killed)
}

async fn world() -> (World, stack::FileStore) {
    let stack = Stack::start(BINARY).await;
    stack
        .proxmox
        .configure(|s| [s.clone_time, s.start_time, s.stop_time, s.destroy_time, s.boot_time] = [Duration::ZERO; 5]);
    let store = stack.folder_store();
    // A resync reads the config too, and could do so just while a command is being sent.
    let (controller, _) =
        stack.install_with_access(Some(&store), |command| _ = command.env("SANDPOOL_RESYNC_SECONDS", "3600")).await;
    (World { controller, stack }, store)
}

async fn kill_at_every_call(moment: Moment) {
    use Call::*;
    let (mut w, _store) = world().await;
    w.add_pool(pool("p", 9100, 9100)).await;
    for call in
        [NextId, Clone, TaskStatus, ReadConfig, Start, AgentPing, Status, WriteConfig, Exec, ExecStatus, Stop, Destroy]
    {
        for nth in 0.. {
            let job = job(&format!("{call:?}-{nth}").to_lowercase(), [exec("run", "p", "echo hello")]);
            let (status, killed) = kill_at(&mut w, job, (call, nth, moment)).await;
            // Between the recorded intent and the recorded answer, a command's fate cannot be known.
            let unknowable = matches!(call, WriteConfig | Exec | ExecStatus) && status["reason"] == "ResultLost";
            assert!(status["phase"] == "Succeeded" || unknowable, "{status}");
            assert!(killed || nth > 0, "a VM's life has no {call:?}");
            if !killed {
                break;
            }
        }
    }
}

/// The calls that make a VM are the same as for any other job, and are left to the tests above.
async fn kill_a_detonation_at(calls: &[Call], moment: Moment) {
    let (mut w, _store) = world().await;
    w.add_shell_pool("Posix", discs().with(range(9100, 9101))).await;
    let sha256 = w.upload("default", b"#!/bin/sh\necho >>\"$0.starts\"\n").await.unwrap();
    let stages = [detonate("run", 0), timed("read", "p", 0).with(json!({"disks": [{"from": "run"}]}))];
    for &call in calls {
        for nth in 0.. {
            let name = format!("{call:?}-{nth}").to_lowercase();
            let job = job(&name, stages.clone()).with(json!({"sample": {"name": name, "sha256": sha256}}));
            let (status, killed) = kill_at(&mut w, job, (call, nth, moment)).await;
            assert!(
                status["phase"] == "Succeeded" && status["stages"][0]["observed"][0]["message"].is_null(),
                "{status}"
            );
            let starts = until("the sample", async || {
                std::fs::read(w.work_dir().join(format!("{name}.starts"))).ok().filter(|it| !it.is_empty())
            });
            assert_eq!(starts.await, b"\n", "{name}");
            assert!(killed || nth > 0, "a detonation has no {call:?}");
            if !killed {
                break;
            }
        }
    }
}

const WITH_EFFECTS: [Call; 8] = [
    Call::Upload,
    Call::WriteConfig,
    Call::Exec,
    Call::ExecStatus,
    Call::DeleteImage,
    Call::Freeze,
    Call::Stop,
    Call::Destroy,
];

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_detonation_is_killed_before_each_call_that_has_an_effect() {
    kill_a_detonation_at(&WITH_EFFECTS, Moment::Before).await;
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_detonation_is_killed_after_each_call_that_has_an_effect() {
    kill_a_detonation_at(&WITH_EFFECTS, Moment::After).await;
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_detonation_is_killed_at_each_call_that_only_reads() {
    use Call::*;
    kill_a_detonation_at(&[ReadConfig, Status, AgentPing, FileSystems, FileRead], Moment::After).await;
}

#[tokio::test]
async fn killed_before_each_proxmox_call() {
    kill_at_every_call(Moment::Before).await;
}

#[tokio::test]
async fn killed_after_each_proxmox_call() {
    kill_at_every_call(Moment::After).await;
}
