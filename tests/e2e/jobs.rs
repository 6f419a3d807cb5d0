//! The life of a job: queue, stages, and the ways in which it ends.

use crate::support::*;
use std::collections::{HashMap, HashSet};

#[tokio::test]
async fn two_hundred_two_stage_jobs_pass_through_two_pools_of_eight() {
    let linux = pool("linux", 9200, 9207).with(json!({"template": {"vmid": 9001}}));
    let w = World::new([pool("windows", 9100, 9107), linux]).await;
    for n in 0..200 {
        w.add(job(&format!("job-{n}"), [timed("static", "linux", 0), timed("detonate", "windows", 0)])).await;
    }
    let jobs = w.all_succeed(200).await;
    w.ends_clean().await;

    let record = w.proxmox.record();
    let stamped = record.iter().filter_map(|entry| Some((stack::judge::stamp(&entry.description)?, entry)));
    let served: HashMap<_, _> = stamped.collect();
    assert_eq!(served.values().map(|entry| entry.instance).collect::<HashSet<_>>().len(), 400);
    for job in jobs {
        for (stage, template, vmids) in [(0, 9001, 9200..=9207), (1, 9000, 9100..=9107)] {
            let stage = &job["status"]["stages"][stage];
            let vm = served[&*format!("default/{}/{}", job["metadata"]["name"].text(), stage["name"].text())];
            assert_eq!((vm.vmid, vm.source), (vmid(stage), Some(template)));
            assert!(vmids.contains(&vm.vmid));
        }
    }
    assert_eq!([Action::Created, Action::Started, Action::Destroyed].map(|action| w.count(action)), [400; 3]);
    let shared = "SELECT count(*) FROM sandpool.lease_history a JOIN sandpool.lease_history b
        ON a.vmid = b.vmid AND a.granted_at < b.granted_at AND b.granted_at < a.destroyed_at";
    assert_eq!(w.value(shared).await, 0);
    assert!(w.proxmox.peak_operations() <= 8);
}

#[tokio::test]
async fn waiting_jobs_are_served_by_priority_then_in_order_and_nobody_is_held_up() {
    let only_default = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}}});
    let w = World::new([pool("one", 9100, 9100).with(only_default)]).await;
    w.add_namespace("guests").await;
    w.lease("holder", "one").await;
    for (name, pool, reason) in [("lost", "nowhere", "PoolNotFound"), ("guests/barred", "one", "NamespaceNotAllowed")] {
        w.add(job(name, [timed("run", pool, 0)]).with(json!({"priority": 1000}))).await;
        w.waiting(name, reason).await;
    }
    for (name, priority) in [("z", 0), ("low", -5), ("y", 0), ("high", 9), ("x", 0), ("raised", -9), ("also-high", 9)] {
        w.add(job(name, [timed("run", "one", 0)]).with(json!({"priority": priority}))).await;
    }
    w.waiting("also-high", "PoolExhausted").await;
    w.patch_job("raised", json!({"spec": {"priority": 3}})).await.unwrap();
    w.waiting("raised", "PoolExhausted").await;
    w.pool_holds("one", "Saturated").await;

    w.release("holder").await;
    w.succeeded("low").await;
    let record = w.proxmox.record();
    let mut order: Vec<_> =
        record.iter().filter_map(|e| stack::judge::stamp(&e.description)?.split('/').nth(1)).collect();
    order.dedup();
    assert_eq!(order, ["holder", "high", "also-high", "raised", "z", "y", "x", "low"]);

    w.change_pool("one", json!({"namespaceSelector": null})).await;
    w.succeeded("guests/barred").await;
    w.add_pool(pool("nowhere", 9200, 9200)).await;
    w.succeeded("lost").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_freed_slot_goes_to_the_next_job_without_any_timer() {
    let w = World::without_resyncs(Stack::start(BINARY).await).await;
    w.add_pool(pool("one", 9100, 9100)).await;
    w.lease("by-annotation", "one").await;
    for (next, previous) in [("by-sql", "by-annotation"), ("by-deletion", "by-sql"), ("last", "by-deletion")] {
        w.add(job(next, [worker("work", "one")])).await;
        w.waiting(next, "PoolExhausted").await;
        match previous {
            "by-annotation" => _ = w.release(previous).await,
            "by-sql" => _ = w.execute("UPDATE vm_pool_leases SET status = 'released'").await,
            _ => w.delete_job(previous).await,
        }
        w.running(next, "work").await;
    }
    w.release("last").await;
    w.ends_clean().await;
    w.pool_status("one", |status| status["free"] == 1 && status["leased"] == 0).await;
}

#[tokio::test]
async fn a_job_holds_a_linux_and_a_windows_lease_at_once_but_never_two_of_one_type() {
    let office = pool("office", 9300, 9301).with(json!({"guestType": "windows"}));
    let w = World::new([pool("windows", 9100, 9101), pool("linux", 9200, 9201), office]).await;
    let keep = |stage: Value| stage.with(json!({"keep": true}));
    let analysis = json!({"analysisId": "6f1c0000-0000-4000-8000-000000000001", "queueTimeoutSeconds": 600});
    w.add(job("both", [keep(timed("static", "linux", 0)), worker("work", "windows")]).with(analysis.clone())).await;
    let status = w.running("both", "work").await;
    let held = "SELECT guest_type, vmid FROM vm_pool_leases WHERE status = 'leased' ORDER BY 1";
    assert_eq!(w.rows(held).await, json!([["linux", status["stages"][0]["vmid"]], ["windows", status["vmid"]]]));
    assert!(w.proxmox.clones().iter().filter(|vm| vm.running).count() == 2);

    w.add(job("sibling", [timed("other", "office", 0)]).with(analysis)).await;
    w.waiting("sibling", "AnalysisBusy").await;
    w.run_job("behind", "office").await;
    w.release("both").await;
    w.succeeded("sibling").await;

    let stages = [keep(timed("first", "windows", 0)), timed("second", "office", 0)];
    w.add(job("greedy", stages).with(json!({"queueTimeoutSeconds": 600}))).await;
    w.failed("greedy", "InvalidSpec", "stage \"first\" keeps a VM of the guest type").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_worker_ends_its_stage_by_annotation() {
    let w = World::new([pool("p", 9100, 9107)]).await;
    let two_stages = |name| job(name, [worker("work", "p"), timed("after", "p", 0)]);
    for (name, value) in [("good", "Succeeded"), ("skips", "SKIP-REST"), ("bad", "failed"), ("typo", "done")] {
        w.add(two_stages(name)).await;
        let status = w.running(name, "work").await;
        assert!(status.holds("VmReady").is_some() && status["node"] == "pve1", "{status}");
        assert_eq!(w.proxmox.guest(vmid(&status)).unwrap().config["name"], format!("sandpool-{}", vmid(&status)));
        w.finish(name, "work", value).await;
    }
    let phases = |status: Value| [0, 1].map(|stage| status["stages"][stage]["phase"].clone());
    assert_eq!(phases(w.succeeded("good").await), ["Succeeded", "Succeeded"]);
    assert_eq!(phases(w.succeeded("skips").await), ["Succeeded", "Skipped"]);
    assert_eq!(phases(w.failed("bad", "WorkerFailed", "was set to failed").await), ["Failed", "Skipped"]);
    let status = w.failed("typo", "WorkerFailed", "is \"done\"; use succeeded, failed or skip-rest").await;
    assert!(status["vmid"].is_null() && status["stages"][0]["vmid"].is_u64(), "{status}");

    w.add(job("early", [worker("work", "nowhere")])).await;
    w.finish("early", "work", "succeeded").await;
    w.failed("early", "WorkerFailed", "before a VM was handed over").await;
    w.add(job("cancelled", [timed("long", "p", 3600)])).await;
    w.running("cancelled", "long").await;
    w.finish("cancelled", "long", "failed").await;
    w.failed("cancelled", "WorkerFailed", "was set to failed").await;
    assert_contains(&w.event("WorkerFailed").await, &["was set to failed"]);
    w.ends_clean().await;
}

#[tokio::test]
async fn timeouts_and_time_to_live() {
    let w = World::new([pool("p", 9100, 9101), pool("paused", 9200, 9200).with(json!({"paused": true}))]).await;
    w.add(job("impatient", [timed("run", "paused", 0)]).with(json!({"queueTimeoutSeconds": 3}))).await;
    w.waiting("impatient", "PoolPaused").await;
    w.add(job("slow", [worker("work", "p").with(json!({"timeoutSeconds": 1}))])).await;
    w.add(job("timed", [timed("run", "p", 2)])).await;
    w.failed("impatient", "QueueTimeout", "within 3 seconds").await;
    w.failed("slow", "StageTimeout", "within 1 seconds").await;
    w.succeeded("timed").await;
    w.until_true("SELECT ended_at - handed_over_at >= '2 s' FROM sandpool.lease_history WHERE job = 'timed'").await;

    w.patch_job("timed", json!({"spec": {"ttlSecondsAfterFinished": 1}})).await.unwrap();
    until("the job to be deleted", async || w.job("timed").await.is_null().then_some(())).await;
    assert!(!w.job("slow").await.is_null());
    w.ends_clean().await;
}

#[tokio::test]
async fn a_job_that_is_deleted_while_the_controller_is_down_loses_its_vm_to_no_namesake() {
    let mut w = World::new([pool("p", 9100, 9101)]).await;
    let old = w.proxmox.guest(w.lease("same", "p").await).unwrap();
    w.controller.kill();
    w.delete_job("same").await;
    w.add(job("same", [worker("work", "p")])).await;
    w.controller.restart();
    let new = w.proxmox.guest(vmid(&w.running("same", "work").await)).unwrap();
    assert_ne!(new.instance, old.instance);
    w.destroyed(&old).await;
    assert_eq!(
        w.rows("SELECT reason, message FROM sandpool.lease_history").await,
        json!([["LeaseReleased", "the job was deleted"]])
    );
    w.release("same").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_late_status_does_not_land_on_a_later_job_of_the_same_name() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    let (hold, held) =
        (std::sync::Mutex::new(Some(w.controller.pid())), std::sync::Arc::new(tokio::sync::Notify::new()));
    let notify = held.clone();
    // Frozen in mid-hand-over, the controller is about to write the first job's status.
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, _, _| {
        if let Some(pid) = hold.lock().unwrap().take_if(|_| call == Call::WriteConfig) {
            rustix::process::kill_process(
                rustix::process::Pid::from_raw(pid as i32).unwrap(),
                rustix::process::Signal::STOP,
            )
            .unwrap();
            notify.notify_one();
        }
        stack::proxmox::Verdict::Proceed
    })));
    w.add(job("same", [worker("work", "p")])).await;
    held.notified().await;
    w.delete_job("same").await;
    let uid = w.add(job("same", [worker("work", "nowhere")])).await["metadata"]["uid"].clone();
    w.controller.thaw();
    let status = w.job_status("same", |status| status["phase"].is_string()).await;
    assert_eq!((&status["analysisId"], status["reason"].text()), (&uid, "PoolNotFound"));
    w.ends_clean().await;
}

#[tokio::test]
async fn a_job_that_gitops_would_run_again_outlives_its_ttl_and_says_so() {
    let w = World::new([pool("p", 9100, 9103)]).await;
    let from_git = |name: &str, field: &str, mark: &str| {
        let mut job = job(name, [timed("run", "p", 0)]).with(json!({"ttlSecondsAfterFinished": 0}));
        job["metadata"][field] = json!({mark: "lab"});
        job
    };
    let kept = [
        ("flux", "labels", "kustomize.toolkit.fluxcd.io/name"),
        ("argo", "annotations", "argocd.argoproj.io/tracking-id"),
    ];
    for (name, field, mark) in kept {
        w.add(from_git(name, field, mark)).await;
        assert_contains(w.succeeded(name).await["ttlMessage"].text(), &["is not applied", mark]);
    }
    let with_id = json!({"analysisId": "6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6"});
    w.add(from_git("replayable", "labels", kept[0].2).with(with_id)).await;
    until("the job with an analysisId to expire", async || w.job("replayable").await.is_null().then_some(())).await;
    assert_eq!(w.all_jobs().await.len(), 2);
    assert_contains(&w.event("TtlIgnored").await, &["would run it again"]);
    w.prints(&["why", "flux"], 0, &["Note:   ttlSecondsAfterFinished is not applied"]).await;

    w.patch_job("flux", json!({"metadata": {"labels": null}})).await.unwrap();
    until("the job that Flux has let go to expire", async || w.job("flux").await.is_null().then_some(())).await;
}
