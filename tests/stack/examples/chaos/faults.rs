//! What goes wrong: with the servers, with Proxmox, and at the hands of a person.

use std::time::{Duration, Instant};

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::json;
use stack::judge::stamp;
use stack::manifests::Manifest;
use stack::proxmox::{Actor, Call, Fault, Guest};
use stack::{Controller, FileStore};
use tokio::sync::SetOnce;
use tokio::time::sleep;

use crate::{NODES, Run};

async fn pause(random: &mut Rng, millis: std::ops::Range<u64>) {
    sleep(Duration::from_millis(random.u64(millis))).await;
}

#[derive(Clone, Copy)]
enum ServerFault {
    Kill,
    Terminate,
    /// The leader is frozen for this many seconds. Its lock outlasts the short freeze, and not the long one.
    Freeze(u64),
    Postgres,
    ApiServer,
}

/// Rests for the last third of every 90 s. Otherwise, on a slow machine, a leader and the file store may never be up together.
async fn rest_now_and_then(since: Instant, jobs_done: &SetOnce<()>) {
    let left = Duration::from_secs(90 - since.elapsed().as_secs() % 90);
    if left <= Duration::from_secs(30) {
        let _ = tokio::time::timeout(left, jobs_done.wait()).await;
    }
}

/// Strikes the leader, PostgreSQL and the API server.
/// The faults are dealt from a shuffled deck, so that even a short run meets most kinds.
pub async fn on_servers(run: &Run, replicas: &mut [Controller; 2], mut random: Rng, jobs_done: &SetOnce<()>) {
    use ServerFault::*;
    let (stack, mut deck, since) = (&run.stack, Vec::new(), Instant::now());
    loop {
        rest_now_and_then(since, jobs_done).await;
        // More jobs take longer to recover, and faults that come sooner than that leave no time for work.
        pause(&mut random, 2000 * u64::from(run.scale)..5000 * u64::from(run.scale)).await;
        if jobs_done.initialized() {
            return;
        }
        if deck.is_empty() {
            deck = vec![Kill, Kill, Kill, Terminate, Freeze(2), Freeze(12), Postgres, ApiServer];
            random.shuffle(&mut deck);
        }
        let leader = &mut replicas[usize::from(replicas[1].is_leader().await)];
        let began = Timestamp::now();
        let fault = match deck.swap_remove(0) {
            Kill => {
                leader.restart();
                "controller killed"
            }
            Terminate => {
                leader.terminate().await;
                leader.restart();
                "controller terminated"
            }
            Freeze(seconds) => {
                leader.freeze();
                sleep(Duration::from_secs(seconds)).await;
                leader.thaw();
                "controller frozen"
            }
            Postgres => {
                stack.stop_postgres().await;
                pause(&mut random, 0..3000).await;
                stack.start_postgres().await;
                "PostgreSQL crashed"
            }
            ApiServer => {
                stack.start_api_server().await;
                "API server killed"
            }
        };
        run.count_outage(fault, began);
    }
}

pub async fn on_proxmox(run: &Run, mut random: Rng, jobs_done: &SetOnce<()>) {
    let proxmox = &run.stack.proxmox;
    while !jobs_done.initialized() {
        pause(&mut random, 100..700).await;
        proxmox.configure(|settings| settings.reason_phrase_only = random.u8(..4) == 0);
        let began = Timestamp::now();
        match random.u8(..40) {
            0 => {
                let node = NODES[random.usize(..NODES.len())];
                proxmox.set_node_up(node, false);
                pause(&mut random, 500..2500).await;
                proxmox.set_node_up(node, true);
                run.count_outage("node down", began);
            }
            1 => {
                proxmox.configure(|settings| settings.quorum = false);
                pause(&mut random, 300..1500).await;
                proxmox.configure(|settings| settings.quorum = true);
                run.count("quorum lost");
            }
            2 => {
                proxmox.configure(|settings| settings.unreachable = true);
                pause(&mut random, 300..1500).await;
                proxmox.configure(|settings| settings.unreachable = false);
                run.count_outage("Proxmox unreachable", began);
            }
            3..5 => intrude(run, &mut random, |vmid| proxmox.try_add(Guest::vm(vmid, "pve3"))).await,
            10 => breach(run, |guest| guest.config.get("description").is_some_and(|text| stamp(text).is_none())),
            5..10 => change_pool(run, &mut random).await,
            _ => {
                let (call, fault) = bad_call(&mut random);
                proxmox.inject(call, fault, 1);
            }
        }
    }
}

/// Takes away the file store or the reading of guests' files, for longer than a job's `outputsTimeoutSeconds`.
pub async fn on_evidence(run: &Run, store: &FileStore, mut random: Rng, jobs_done: &SetOnce<()>) {
    let proxmox = &run.stack.proxmox;
    proxmox.configure(|settings| (settings.agent_misses, settings.agent_timeout) = (0.06, Duration::from_millis(100)));
    let since = Instant::now();
    while !jobs_done.initialized() {
        pause(&mut random, 5000..15_000).await;
        rest_now_and_then(since, jobs_done).await;
        let strikes_store = random.bool();
        if strikes_store {
            store.take_away();
        } else {
            proxmox.configure(|settings| settings.refused_calls = vec![Call::FileRead]);
        }
        run.count(if strikes_store { "file store down" } else { "reads of files refused" });
        tokio::select! { () = pause(&mut random, 9000..12_000) => {}, _ = jobs_done.wait() => {} }
        proxmox.configure(|settings| settings.refused_calls.clear());
        if strikes_store {
            store.bring_back();
        }
    }
}

fn bad_call(random: &mut Rng) -> (Call, Fault) {
    use Call::*;
    let faults = [
        (Clone, Fault::RunLate(Duration::from_millis(500))),
        (Clone, Fault::StorageLockTimeout),
        (Clone, Fault::TaskError("no space left on device".into())),
        (Clone, Fault::ExpireTask),
        (Clone, Fault::StuckLock),
        (Start, Fault::TaskError("start failed: QEMU exited with code 1".into())),
        (Start, Fault::ExpireTask),
        (Upload, Fault::RunLate(Duration::from_millis(500))),
        (Destroy, Fault::StorageLockTimeout),
        (Destroy, Fault::LeakDisk),
        (Destroy, Fault::ExpireTask),
        (Destroy, Fault::StuckLock),
    ];
    let calls = [
        Clone,
        ReadConfig,
        WriteConfig,
        Start,
        Stop,
        Destroy,
        Status,
        TaskStatus,
        NextId,
        Exec,
        ExecStatus,
        Upload,
        DeleteImage,
        FileRead,
        ReadPending,
        Suspend,
        FileSystems,
        Freeze,
    ];
    let losses = [Fault::LoseRequest, Fault::LoseReply, Fault::DropConnection];
    if random.u8(..3) == 0 {
        faults[random.usize(..faults.len())].clone()
    } else {
        (calls[random.usize(..calls.len())], losses[random.usize(..losses.len())].clone())
    }
}

/// Changes a pool's spec at random. The boundary between the pools is moved from either side without looking, so
/// admission has overlaps to refuse. Only the Windows pool may use `takeFrom`.
async fn change_pool(run: &Run, random: &mut Rng) {
    let boundary = random.u32(9116..9132);
    let paused = NODES[random.usize(..NODES.len())];
    let (pool, spec) = match random.u8(..10) {
        9 => return rebuild_template(run, random),
        0 | 1 => ("windows", json!({"vmidRange": {"max": boundary, "takeFrom": random.bool().then_some(["linux"])}})),
        2 | 3 => ("linux", json!({"vmidRange": {"min": boundary}})),
        4 => ("linux", json!({"template": {"vmid": random.u32(9001..=9002)}})),
        5 => ("linux", json!({"nodes": NODES.map(|name| json!({"name": name, "paused": name == paused}))})),
        6 => ("linux", json!({"autoscale": {"max": random.u8(..6)}})),
        _ => ("windows", json!({"warm": random.u8(..6)})),
    };
    if run.stack.patch_pool(pool, json!({"spec": spec})).await.is_ok() {
        run.count("pool changed");
    }
    let Ok(pools) = run.stack.pools().list(&Default::default()).await else { return };
    let named = |name| pools.iter().find(|pool| pool.metadata.name.as_deref() == Some(name)).expect("the pool exists");
    let [linux, windows] = ["linux", "windows"].map(|name| &named(name).data["spec"]["vmidRange"]);
    if windows["max"].as_u64() >= linux["min"].as_u64() && windows["takeFrom"].is_null() {
        run.log().breaches.push(format!("promise 1: admission let {windows} and {linux} overlap"));
    }
}

fn rebuild_template(run: &Run, random: &mut Rng) {
    run.stack.proxmox.set_config(9000, "vmgenid", Some(&uuid::Uuid::from_u128(random.u128(..)).to_string()));
    run.count("template rebuilt");
}

/// Puts a guest on some free vmid of a pool for a while.
async fn intrude(run: &Run, random: &mut Rng, place: impl Fn(u32) -> bool) {
    let Some(vmid) = std::iter::repeat_with(|| random.u32(9112..9148)).take(20).find(|vmid| place(*vmid)) else {
        return;
    };
    run.count("foreign guest in a range");
    let guest = run.stack.proxmox.guest(vmid);
    pause(random, 1000..2500).await;
    guest.into_iter().for_each(|guest| remove(run, &guest));
}

fn remove(run: &Run, guest: &Guest) {
    if run.stack.proxmox.guest(guest.vmid).is_some_and(|now| now.instance == guest.instance) {
        run.stack.proxmox.remove(guest.vmid);
    }
}

pub fn is_stamped(guest: &Guest, holder: &str) -> bool {
    guest.config.get("description").and_then(|text| stamp(text)) == Some(holder)
}

/// Moves the card of a running VM to the bridge that has an uplink.
pub fn breach(run: &Run, chosen: impl Fn(&Guest) -> bool) {
    if let Some(guest) =
        run.stack.proxmox.clones().into_iter().find(|guest| guest.running && !guest.busy && chosen(guest))
    {
        run.stack.proxmox.set_bridge(guest.vmid, "vmbr0");
        run.count("VM moved to another bridge");
    }
}

/// Does what a careless person might do to a worker's VM. No other VM is touched, since it may lie between the
/// controller's check and its call, which is the gap that the promises leave open.
pub async fn disturb(run: &Run, vmid: u32, holder: &str, random: &mut Rng) {
    let proxmox = &run.stack.proxmox;

    let Some(guest) = proxmox.guest(vmid).filter(|guest| is_stamped(guest, holder)) else { return };
    match random.u8(..5) {
        0 => proxmox.remove(vmid),
        1 => proxmox.migrate(vmid, NODES[random.usize(..NODES.len())]),
        2 => return intrude(run, random, |to| proxmox.copy(vmid, to)).await,
        3 => proxmox.make_template(vmid),
        _ => {
            proxmox.remove(guest.vmid);
            proxmox.add(Guest::vm(vmid, &guest.node));
        }
    }
    run.count("leased VM deleted, moved, converted or replaced");
}

/// Plays the operator, who clears the blocked slots that the pools' status names, and nothing else.
pub async fn clear_named_slots(run: &Run, done: &SetOnce<()>) {
    while !done.initialized() {
        sleep(Duration::from_secs(1)).await;
        let Ok(pools) = run.stack.pools().list(&Default::default()).await else { continue };
        for slot in pools.iter().filter_map(|pool| pool.data["status"]["blockedSlots"].as_array()).flatten() {
            let Some(guest) = slot["vmid"].as_u64().and_then(|vmid| run.stack.proxmox.guest(vmid as u32)) else {
                continue;
            };
            let in_the_way = match slot["reason"].text() {
                "StuckLock" => guest.config.contains_key("lock") && !guest.busy,
                _ => guest.template || guest.made_by == Actor::Person,
            };
            if in_the_way {
                remove(run, &guest);
            }
        }
    }
}
