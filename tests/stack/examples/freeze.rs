//! Saves an installation in mid-work, as the given release leaves it, for `tests/e2e/released.rs` to carry on from.

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use serde_json::{Value, json};
use stack::manifests::{Manifest, exec, job, pool, timed, worker};
use stack::proxmox::{Call, Fault};
use stack::{Stack, until};

#[derive(Parser)]
struct Args {
    /// The released sandpool program.
    #[arg(long)]
    binary: PathBuf,
    /// The folder for database.sql and world.json.
    #[arg(long)]
    out: PathBuf,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let stack = Stack::start_own(&args.binary).await;
    let controller = stack.install().await;
    let add = async |object: Value| stack.create(object).await.expect("a valid object");
    let reaches = async |name: &str, key: &str, value: &str| {
        until(name, async || (stack.job(name).await["status"][key] == value).then_some(())).await;
    };
    let nodes = json!([{"name": "pve2"}, {"name": "pve1", "template": {"vmid": 9001}}]);
    add(pool("windows", 9100, 9100)).await;
    add(pool("linux", 9200, 9203).with(json!({"warm": 1, "nodes": nodes, "readiness": {"until": "Address"}}))).await;
    add(pool("slow", 9300, 9300)).await;

    let first = exec("static", "linux", "cat")
        .with(json!({"exec": {"stdin": "é", "skipRestOnExitCodes": [10]}, "timeoutSeconds": 60}));
    let identity = json!({"analysisId": "6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6", "sample": {"name": "счёт.exe", "sha256": "9F86D081".repeat(8)}});
    add(job("finished", [first, timed("detonate", "windows", 0)]).with(identity)).await;
    reaches("finished", "phase", "Succeeded").await;
    let kept = timed("static", "linux", 0).with(json!({"keep": true}));
    add(job("running", [kept, worker("work", "windows")]).with(json!({"queueTimeoutSeconds": 600}))).await;
    reaches("running", "stage", "work").await;
    reaches("running", "phase", "Running").await;
    add(job("queued", [timed("run", "windows", 0)])).await;
    reaches("queued", "reason", "PoolExhausted").await;
    until("the used VMs to go", async || {
        (stack.proxmox.clones().len() == 3 && stack.pool("linux").await["status"]["warm"] == 1).then_some(())
    })
    .await;

    stack.proxmox.inject(Call::Destroy, Fault::Refuse(500, "got timeout".into()), usize::MAX);
    stack.proxmox.inject_on(Call::Clone, 9300, Fault::Refuse(595, "No route to host".into()), usize::MAX);
    add(job("dirty", [timed("run", "linux", 0)])).await;
    reaches("dirty", "phase", "Succeeded").await;
    add(job("granted", [timed("run", "slow", 0)])).await;
    reaches("granted", "phase", "Provisioning").await;
    let states = "SELECT string_agg(vm_state, ' ' ORDER BY vm_state) = 'absent dirty pending ready ready ready' FROM vm_pool_leases";
    until("each state", async || {
        sqlx::query_scalar::<_, bool>(states).fetch_one(&stack.db).await.ok().filter(|all| *all)
    })
    .await;
    controller.kill();

    let essentials = |object: &Value| {
        let metadata = json!({"name": object["metadata"]["name"], "uid": object["metadata"]["uid"]});
        json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata, "spec": object["spec"], "status": object["status"]})
    };
    let mut objects: Vec<Value> =
        stack.pools().list(&Default::default()).await?.iter().map(|pool| essentials(&json!(pool))).collect();
    objects.extend(stack.all_jobs().await.iter().map(essentials));
    let guests = stack
        .proxmox
        .clones()
        .into_iter()
        .map(|vm| json!({"vmid": vm.vmid, "node": vm.node, "running": vm.running, "config": vm.config}));
    let world = json!({"objects": objects, "guests": Vec::from_iter(guests)});
    let dump = stack.run("pg_dump", &["--no-owner", &stack.database_url], "").await.stdout;
    let statements: Vec<&str> = dump
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("--") && !line.contains("restrict "))
        .collect();
    std::fs::create_dir_all(&args.out)?;
    std::fs::write(args.out.join("world.json"), format!("{world:#}\n"))?;
    Ok(std::fs::write(args.out.join("database.sql"), statements.join("\n") + "\n")?)
}
