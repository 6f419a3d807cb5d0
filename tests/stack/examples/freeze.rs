//! Saves an installation in mid-work, as the given release leaves it, for `tests/e2e/released.rs` to carry on from.

use std::path::PathBuf;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Parser;
use serde_json::{Value, json};
use stack::manifests::{Manifest, exec, job, pool, timed, worker};
use stack::proxmox::{Call, Fault};
use stack::{FileStore, Stack, until};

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
    let store = stack.folder_store();
    let (controller, _) = stack.install_with_access(Some(&store), |_| ()).await;
    keep_busy(&stack).await;
    controller.kill();

    std::fs::create_dir_all(&args.out)?;
    std::fs::write(args.out.join("world.json"), format!("{:#}\n", world(&stack, &store).await?))?;
    Ok(std::fs::write(args.out.join("database.sql"), dump(&stack).await)?)
}

/// Leaves a job in each phase, and a VM in each state.
async fn keep_busy(stack: &Stack) {
    let add = async |object: Value| stack.create(object).await.expect("a valid object");
    let reaches = async |name: &str, key: &str, value: &str| {
        until(name, async || (stack.job(name).await["status"][key] == value).then_some(())).await;
    };
    let nodes = json!([{"name": "pve2"}, {"name": "pve1", "template": {"vmid": 9001}}]);
    add(pool("windows", 9100, 9100).with(json!({"isolation": null}))).await;
    let warm = json!({"warm": 1, "nodes": nodes, "readiness": {"until": "Address"}});
    add(pool("linux", 9200, 9203).with(warm)).await;
    add(pool("slow", 9300, 9300).with(json!({"isolation": null}))).await;
    add(pool("lab", 9400, 9405).with(json!({"guest": {"discStorage": "discs"}, "holds": {"maxSeconds": 2_592_000}})))
        .await;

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

    let sample = stack.upload("default", b"a harmless sample").await.expect("an upload");
    let files = json!({"inputs": [{"sample": true, "name": "s"}], "outputs": [{"name": "back", "path": "/disc/s"}]});
    let identity =
        json!({"analysisId": "0b5e7c1d-8a42-4f63-b9d0-7e3a1c6f2d85", "sample": {"name": "s", "sha256": sample}});
    let screenshots = || json!({"screenshots": {"everySeconds": 1}});
    add(job("with-files", [timed("run", "lab", 0).with(files).with(screenshots())]).with(identity)).await;
    reaches("with-files", "phase", "Succeeded").await;
    add(job("held", [exec("run", "lab", "exit 3").with(json!({"hold": {"seconds": 2_592_000}}))])).await;
    reaches("held", "phase", "Failed").await;
    add(job("filmed", [worker("work", "lab").with(screenshots())])).await;
    add(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "gone"}})).await;
    stack.upload("gone", b"another tenant's sample").await.expect("an upload");
    add(job("gone/past", [timed("run", "lab", 0)])).await;
    reaches("gone/past", "phase", "Succeeded").await;
    stack.delete_job("gone/past").await;
    until("the used VMs to go", async || {
        (stack.proxmox.clones().len() == 5 && stack.pool("linux").await["status"]["warm"] == 1).then_some(())
    })
    .await;

    let unavailable = || Fault::Refuse(503, "Service Unavailable".into());
    stack.proxmox.inject(Call::Destroy, Fault::Refuse(500, "got timeout".into()), usize::MAX);
    stack.proxmox.inject_on(Call::Start, 9300, unavailable(), usize::MAX);
    stack.proxmox.inject(Call::FileRead, unavailable(), usize::MAX);
    add(job("dirty", [timed("run", "linux", 0)])).await;
    reaches("dirty", "phase", "Succeeded").await;
    add(job("granted", [timed("run", "slow", 0)])).await;
    let zeros = json!({"outputs": [{"name": "zeros", "path": "/dev/zero", "maxBytes": 5}]});
    add(job("collecting", [timed("run", "lab", 2).with(zeros)])).await;
    let is_busy = "
        SELECT count(verdict) = 1 AND count(frames) = 1 AND EXISTS (SELECT FROM vm_pool_leases WHERE vmid = 9300 AND vm_state = 'starting')
        FROM sandpool.stages";
    until("each state", async || {
        sqlx::query_scalar::<_, bool>(is_busy).fetch_one(&stack.db).await.ok().filter(|all| *all)
    })
    .await;
    reaches("collecting", "phase", "Running").await;
}

/// Returns what Kubernetes, Proxmox and the file store have, for `world.json`.
async fn world(stack: &Stack, store: &FileStore) -> Result<Value> {
    let essentials = |object: &Value| {
        let metadata = json!({"name": object["metadata"]["name"], "uid": object["metadata"]["uid"]});
        json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata, "spec": object["spec"], "status": object["status"]})
    };
    let mut objects: Vec<Value> =
        stack.pools().list(&Default::default()).await?.iter().map(|pool| essentials(&json!(pool))).collect();
    objects.extend(stack.all_jobs().await.iter().map(essentials));
    let guests = stack.proxmox.clones().into_iter().map(
        |vm| json!({"vmid": vm.vmid, "node": vm.node, "running": vm.running, "paused": vm.paused, "config": vm.config}),
    );
    let mut files = json!({});
    for namespace in ["default", "gone"] {
        for entry in store.folder.join(namespace).read_dir()? {
            let entry = entry?;
            files[format!("{namespace}/{}", entry.file_name().display())] =
                BASE64_STANDARD.encode(std::fs::read(entry.path())?).into();
        }
    }
    Ok(json!({"objects": objects, "guests": Vec::from_iter(guests), "files": files}))
}

async fn dump(stack: &Stack) -> String {
    let dump = stack.run("pg_dump", &["--no-owner", &stack.database_url], "").await.stdout;
    let statements =
        dump.lines().filter(|line| !line.is_empty() && !line.starts_with("--") && !line.contains("restrict "));
    statements.map(|line| format!("{line}\n")).collect()
}
