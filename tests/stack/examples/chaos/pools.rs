//! The pools, from their creation to their deletion.

use std::time::Duration;

use serde_json::{Value, json};
use stack::manifests::{Manifest, pool, private};
use stack::proxmox::{Guest, Runs};
use stack::{NAMESPACE, Stack, until};
use tokio::time::{sleep, timeout};

use crate::{NODES, Run, clients};

/// The Windows pool's quota for a namespace, at scale 1.
const QUOTA: u32 = 12;
const SLOTS: u32 = 24;
/// The first vmid of the Linux pool.
const BOUNDARY: u32 = 9124;

/// What the program that the replicas run can do.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Release {
    First,
    WithFiles,
    Current,
}

/// Adds two pools with adjacent ranges, so that a resize can pass vmids from one to the other.
/// They use only fields that every release knows.
pub async fn add(stack: &Stack, scale: u32) {
    stack.proxmox.add(Guest::template(9002, "pve2").with("protection", 1).with("onboot", 1));
    let urls = json!({"stringData": {"url": NODES.map(|node| stack.proxmox.url_of(node)).join(",")}});
    stack.kubectl(&["-n", NAMESPACE, "patch", "secret", "proxmox", "-p", &urls.to_string()]).await;
    let common = json!({"warm": 2, "nodes": NODES.map(|name| json!({"name": name}))});
    let windows = json!({"staleLeaseSeconds": clients::LONG_WINDOW});
    let linux = json!({"staleLeaseSeconds": clients::SHORT_WINDOW, "template": {"vmid": 9001}, "readiness": {"until": "Address"}});
    let (first, last) = (BOUNDARY - SLOTS * scale, BOUNDARY + SLOTS * scale - 1);
    for pool in [pool("windows", first, BOUNDARY - 1).with(windows), pool("linux", BOUNDARY, last).with(linux)] {
        let name = stack.create(pool.with(common.clone())).await.expect("a valid pool")["metadata"]["name"].clone();
        until("a warm pool", async || (stack.pool(name.text()).await["status"]["warm"] == 2).then_some(())).await;
    }
}

/// Gives the pools the features of a release that the replicas have begun to run, and then has jobs use them.
pub async fn use_features_of(run: &Run, release: Release) {
    let earlier = *run.release.borrow();
    if earlier < Release::WithFiles && release >= Release::WithFiles {
        use_files_and_holds(run).await;
    }
    if release == Release::Current {
        add_victims(&run.stack, run.scale).await;
        let limited =
            json!({"template": {"vmid": 9001}, "warm": 2, "sharing": {"default": {"max": limited_quota(run.scale)}}});
        let limited = pool("limited", 9500, 9500 + SLOTS * run.scale / 2).with(limited);
        until("the pool to be admitted", async || run.stack.create(limited.clone()).await.ok()).await;
    }
    run.release.send_replace(release);
}

/// The quota of the pool `limited`.
pub fn limited_quota(scale: u32) -> usize {
    scale as usize
}

async fn use_files_and_holds(Run { stack, scale, .. }: &Run) {
    stack.access_available().await;
    for (name, sharing) in [("windows", json!({"default": {"max": QUOTA * scale}})), ("linux", json!(null))] {
        let patch = json!({"spec": {
            "guest": {"discStorage": "discs"},
            "isolation": {"networks": [{"bridge": "vmbr9"}]},
            "holds": {"max": 3 * scale},
            "sharing": sharing,
        }});
        let patched = until("the new fields to be stored", async || {
            stack.patch_pool(name, patch.clone()).await.ok().filter(|pool| pool["spec"]["holds"].is_object())
        });
        let generation = patched.await["metadata"]["generation"].clone();
        let is_seen = async || (stack.pool(name).await["status"]["observedGeneration"] == generation).then_some(());
        until("the new fields to be seen", is_seen).await;
    }
}

pub fn gateway() -> Value {
    json!({"pool": "gateways", "start": ["true"], "stop": ["true"], "outputs": []})
}

/// Adds two pools on a private bridge, with fewer tags than slots. Their guests run sandpool's own scripts, and the samples
/// that those start.
async fn add_victims(stack: &Stack, scale: u32) {
    let mut template = Guest::template(9003, "pve1").parked();
    template.runs = Runs::HostPrograms;
    stack.proxmox.add(template);
    // The simulator gives each guest a /dev/shm of its own.
    let spec = json!({
        "template": {"vmid": 9003},
        "nodes": NODES.map(|name| json!({"name": name})),
        "guest": {"shell": "Posix", "discStorage": "discs", "workDir": "/dev/shm/work"},
    });
    let gateways = pool("gateways", 9900 + SLOTS * scale, 9899 + (SLOTS + 4) * scale).with(json!({"warm": 1}));
    for pool in [pool("victims", 9300, 9300 + SLOTS * scale / 2), gateways] {
        let pool = pool.with(spec.clone()).with(private(100, 99 + SLOTS * scale / 2));
        until("the pool to be admitted", async || stack.create(pool.clone()).await.ok()).await;
    }
}

/// Deletes the pools. Promise 4 says that every VM then goes.
pub async fn drain(run: &Run, pools: &[&str]) {
    let stack = &run.stack;
    stack.proxmox.clear_faults();
    for pool in pools {
        stack.delete_pool(pool).await;
    }
    let gone = async {
        for pool in pools {
            while !stack.pool(pool).await.is_null() {
                sleep(Duration::from_millis(200)).await;
            }
        }
    };
    if timeout(Duration::from_secs(90), gone).await.is_err() {
        run.log().breaches.push("promise 4: the pools did not drain".into());
    }
    run.log().breaches.extend(stack.proxmox.images().iter().map(|disc| format!("promise 4: the disc {disc} is left")));
}
