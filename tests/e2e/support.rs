//! A stack with sandpool installed, and the things that tests do to it and wait for.

pub use serde_json::{Value, json};
pub use stack::manifests::{Manifest, exec, job, pool, range, timed, worker};
pub use stack::proxmox::{Action, Actor, Call, Fault, Guest, Runs};
pub use stack::{Controller, Stack, until};
pub use std::time::Duration;

pub const BINARY: &str = env!("CARGO_BIN_EXE_sandpool");

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/sandpool");

pub struct World {
    pub controller: Controller,
    pub stack: Stack,
}

impl std::ops::Deref for World {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

pub fn vmid(status: &Value) -> u32 {
    status["vmid"].as_u64().unwrap_or_else(|| panic!("no vmid in {status}")) as u32
}

pub fn posix() -> Value {
    json!({"guest": {"shell": "Posix"}})
}

pub fn discs() -> Value {
    json!({"guest": {"discStorage": "discs"}})
}

pub fn sh(name: &str, script: &str) -> Value {
    json!({"name": name, "pool": "p", "exec": {"command": ["sh", "-c", script]}})
}

pub fn detonate(name: &str, seconds: u32) -> Value {
    json!({"name": name, "pool": "p", "detonate": {"seconds": seconds}})
}

/// The types of a stage's observations, each with its exit code if it has one.
pub fn observed(stage: &Value) -> String {
    let outline = |seen: &Value| format!("{} {}", seen["type"].text(), seen["exitCode"]).replace(" null", "");
    Vec::from_iter(stage["observed"].as_array().into_iter().flatten().map(outline)).join(", ")
}

/// One of the kernel's figures for a process's memory, such as `RssAnon:`.
pub fn memory_kib(pid: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split(field).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

pub fn peak_mib(pid: u32) -> u64 {
    memory_kib(pid, "VmHWM:") / 1024
}

pub fn output(name: &str, path: &str) -> Value {
    json!({"name": name, "path": path})
}

#[track_caller]
pub fn file<'a>(stage: &'a Value, name: &str) -> &'a Value {
    let found = stage["files"].as_array().and_then(|files| files.iter().find(|file| file["name"] == name));
    found.unwrap_or_else(|| panic!("no file {name} in {stage}"))
}

#[track_caller]
pub fn why_missing<'a>(stage: &'a Value, name: &str) -> &'a str {
    let found = stage["missingFiles"].as_array().and_then(|files| files.iter().find(|file| file["name"] == name));
    found.unwrap_or_else(|| panic!("{name} is not missing in {stage}"))["message"].text()
}

/// The sample goes in on a disc, and an agent with no shell reads it back from there.
pub fn echo_job(name: &str, sample: &[u8]) -> Value {
    let files = json!({"inputs": [{"sample": true, "name": "s"}], "outputs": [output("back", "/disc/s")]});
    job(name, [timed("run", "p", 0).with(files)])
        .with(json!({"sample": {"sha256": stack::sha256(sample)}, "backoffLimit": 0}))
}

pub fn random_bytes(count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    fastrand::fill(&mut bytes);
    bytes
}

/// Waits for a status, and shows each different one on the way, for when the test fails.
async fn until_status(name: &str, get: impl AsyncFn() -> Value, wanted: impl Fn(&Value) -> bool) -> Value {
    let mut last = String::new();
    until(&format!("the status of {name}"), async || {
        let object = get().await;
        let status = object["status"].clone();
        let mut brief = status.clone();
        if let Some(fields) = brief.as_object_mut() {
            fields.retain(|key, _| !["stages", "conditions"].contains(&&**key));
        }
        let held = status["conditions"].as_array().into_iter().flatten().filter(|c| c["status"] == "True");
        let line = format!("{name}: {brief} {:?}", held.map(|c| c["reason"].text()).collect::<Vec<_>>());
        if std::mem::replace(&mut last, line.clone()) != line {
            println!("{line}");
        }
        (status["observedGeneration"] == object["metadata"]["generation"] && wanted(&status)).then_some(status)
    })
    .await
}

impl World {
    pub async fn new(pools: impl IntoIterator<Item = Value>) -> Self {
        Self::on(Stack::start(BINARY).await, pools).await
    }

    pub async fn on(stack: Stack, pools: impl IntoIterator<Item = Value>) -> Self {
        let world = Self { controller: stack.install().await, stack };
        for pool in pools {
            world.add_pool(pool).await;
        }
        world
    }

    /// With no pool, and a controller that acts only on what wakes it.
    pub async fn without_resyncs(stack: Stack) -> Self {
        let controller = stack.install_with(|command| _ = command.env("SANDPOOL_RESYNC_SECONDS", "3600")).await;
        Self { controller, stack }
    }

    /// With a pool `p` of real guests, unless those were left out.
    pub async fn with_real_guests(spec: Value) -> Option<Self> {
        let template = Guest::real_template(9002, "pve1")?;
        let world = Self::new([]).await;
        world.proxmox.add(template);
        world.add_pool(pool("p", 9100, 9103).with(json!({"template": {"vmid": 9002}})).with(spec)).await;
        Some(world)
    }

    /// With a pool `p` whose guests run this machine's programs, all in `work_dir`.
    pub async fn with_shell(shell: &str) -> Self {
        let world = Self::new([]).await;
        world.add_shell_pool(shell, json!({})).await;
        world
    }

    pub async fn add_shell_pool(&self, shell: &str, more: Value) {
        let mut template = Guest::template(9002, "pve1");
        template.runs = Runs::HostPrograms;
        self.proxmox.add(template);
        let spec = json!({"template": {"vmid": 9002}, "guest": {"shell": shell, "workDir": self.work_dir()}});
        self.add_pool(pool("p", 9100, 9119).with(spec).with(more)).await;
    }

    /// With the access API and a file store, and no pool.
    pub async fn with_store(s3: bool) -> (Self, stack::FileStore) {
        let stack = Stack::start(BINARY).await;
        let store = if s3 { stack.s3_store().await } else { stack.folder_store() };
        (Self { controller: stack.install_with_access(Some(&store), |_| ()).await.0, stack }, store)
    }

    /// With a file store, and a pool `p` that takes discs and has no shell.
    pub async fn with_bare_pool(s3: bool) -> (Self, stack::FileStore) {
        let (world, store) = Self::with_store(s3).await;
        world.add_pool(pool("p", 9100, 9107).with(discs())).await;
        (world, store)
    }

    /// Uploads a sample, and adds a job of the same name for it.
    pub async fn add_sample(&self, name: &str, content: impl AsRef<[u8]>, stages: impl IntoIterator<Item = Value>) {
        let sha256 = self.upload("default", content.as_ref()).await.unwrap();
        self.add(job(name, stages).with(json!({"sample": {"name": name, "sha256": sha256}}))).await;
    }

    /// The content of one of a stage's outputs.
    pub async fn content(&self, stage: &Value, name: &str) -> Vec<u8> {
        self.download("default", file(stage, name)["sha256"].text()).await.unwrap()
    }

    /// Writes a file in the stack's folder, and returns its path.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.dir.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(&path, content)).unwrap();
        path.display().to_string()
    }

    /// Runs the program, checks its exit code and what it printed, and returns its stdout.
    pub async fn prints(&self, arguments: &[&str], code: i32, parts: &[&str]) -> String {
        let output = self.sandpool(arguments).await;
        let all = format!("{}{}", output.stdout, output.stderr);
        assert_eq!(output.code, code, "{all}");
        assert_contains(&all, parts);
        output.stdout
    }

    /// The kubeconfig of a new user in `namespace`, who has one of the chart's roles there.
    pub async fn user(&self, namespace: &str, role: &str) -> String {
        let template = ["template", "sandpool", CHART, "-n", "sandpool", "--show-only", "templates/roles.yaml"];
        self.apply(&self.run("helm", &template, "").await.stdout).await.unwrap();
        self.kubectl(&["-n", namespace, "create", "serviceaccount", role]).await;
        let (granted, account) =
            (format!("--clusterrole=sandpool-{role}"), format!("--serviceaccount={namespace}:{role}"));
        self.kubectl(&["-n", namespace, "create", "rolebinding", role, &granted, &account]).await;
        self.service_account_kubeconfig(namespace, role).await.display().to_string()
    }

    pub fn work_dir(&self) -> std::path::PathBuf {
        self.dir.join("guest's work")
    }

    /// Waits for as long as emulated guests may take on a busy machine.
    pub async fn finished_or(&self, name: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        stack::until_within(Duration::from_secs(400), &format!("the status of {name}"), async || {
            Some(self.job(name).await["status"].take()).filter(|s| s.holds("Finished").is_some() || wanted(s))
        })
        .await
    }

    pub async fn succeeded_slowly(&self, name: &str) -> Value {
        self.finished_or(name, |_| false).await;
        self.succeeded(name).await
    }

    pub async fn add(&self, object: Value) -> Value {
        self.create(object).await.unwrap()
    }

    pub async fn add_pool(&self, pool: Value) {
        let name = self.add(pool).await["metadata"]["name"].text().to_owned();
        self.pool_holds(&name, "Ready").await;
    }

    pub async fn add_namespace(&self, name: &str) {
        self.add(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await;
    }

    /// Changes a pool's spec, and waits until that is in force.
    pub async fn change_pool(&self, name: &str, spec: Value) -> Value {
        self.patch_pool(name, json!({"spec": spec})).await.unwrap();
        self.pool_status(name, |_| true).await
    }

    pub async fn change_secret(&self, data: Value) {
        let patch = json!({"stringData": data}).to_string();
        self.kubectl(&["-n", stack::NAMESPACE, "patch", "secret", "proxmox", "-p", &patch]).await;
    }

    /// For long work, which is given up only once it stops making progress.
    pub async fn counts_up_to(&self, query: &'static str, wanted: i64) {
        let mut count = 0;
        while count < wanted {
            count = until(query, async || self.value(query).await.as_i64().filter(|now| *now > count)).await;
        }
    }

    pub async fn pool_status(&self, name: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        until_status(name, async || self.pool(name).await, wanted).await
    }

    /// Waits for this many warm VMs by the database. A pool's status can still count one that a job has just taken.
    pub async fn warm_vms(&self, count: usize) {
        let warm = "FROM vm_pool_leases WHERE vm_state = 'ready' AND status <> 'leased'";
        self.until_true(&format!("SELECT count(*) = {count} {warm}")).await;
    }

    pub async fn pool_holds(&self, name: &str, condition: &str) -> Value {
        let status = self.pool_status(name, |status| status.holds(condition).is_some()).await;
        status.holds(condition).unwrap().clone()
    }

    /// Waits until one slot is blocked for this reason, and returns the message.
    pub async fn blocked(&self, pool: &str, vmid: u32, reason: &str) -> String {
        let entry = |status: &Value| {
            let slots = status["blockedSlots"].as_array()?;
            Some(
                slots.iter().find(|slot| slot["vmid"] == vmid && slot["reason"] == reason)?["message"]
                    .text()
                    .to_owned(),
            )
        };
        entry(&self.pool_status(pool, |status| entry(status).is_some()).await).unwrap()
    }

    pub async fn pool_gone(&self, name: &str) {
        until(&format!("pool {name} to go"), async || self.pool(name).await.is_null().then_some(())).await;
    }

    pub async fn job_status(&self, name: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        until_status(name, async || self.job(name).await, wanted).await
    }

    pub async fn running(&self, name: &str, stage: &str) -> Value {
        let status = self
            .job_status(name, |s| (s["phase"] == "Running" && s["stage"] == stage) || s.holds("Finished").is_some())
            .await;
        assert_eq!(status["phase"], "Running", "{status}");
        status
    }

    /// Starts a job of one worker stage, `work`, and returns its vmid.
    pub async fn lease(&self, name: &str, pool: &str) -> u32 {
        self.add(job(name, [worker("work", pool)])).await;
        vmid(&self.running(name, "work").await)
    }

    pub async fn waiting(&self, name: &str, reason: &str) -> Value {
        self.job_status(name, |status| status["phase"] == "Queued" && status["reason"] == reason).await
    }

    pub async fn finished(&self, name: &str) -> Value {
        self.job_status(name, |status| status.holds("Finished").is_some()).await
    }

    pub async fn succeeded(&self, name: &str) -> Value {
        let status = self.finished(name).await;
        assert_eq!(status["phase"], "Succeeded", "{status}");
        status
    }

    pub async fn failed(&self, name: &str, reason: &str, message: &str) -> Value {
        let status = self.finished(name).await;
        assert_eq!((status["phase"].text(), status["reason"].text()), ("Failed", reason), "{status}");
        assert_contains(status["message"].text(), &[message]);
        status
    }

    /// Runs a job that needs nothing but a VM.
    pub async fn run_job(&self, name: &str, pool: &str) -> Value {
        self.add(job(name, [timed("run", pool, 0)])).await;
        self.succeeded(name).await["stages"][0].clone()
    }

    /// Waits until every job has finished, and checks that all `count` succeeded.
    pub async fn all_succeed(&self, count: usize) -> Vec<Value> {
        let jobs = stack::until_within(Duration::from_secs(240), "every job to finish", async || {
            let unfinished = self.value("SELECT count(*) FROM sandpool.stages WHERE closed_at IS NULL").await;
            let jobs = if unfinished == 0 { self.all_jobs().await } else { return None };
            jobs.iter().all(|job| job["status"].holds("Finished").is_some()).then_some(jobs)
        })
        .await;
        jobs.iter().for_each(|job| assert_eq!(job["status"]["phase"], "Succeeded", "{}", job["status"]));
        assert_eq!(jobs.len(), count);
        jobs
    }

    pub async fn annotate(&self, name: &str, key: &str, value: &str) -> Result<Value, String> {
        self.patch_job(name, json!({"metadata": {"annotations": {key: value}}})).await
    }

    pub async fn heartbeat(&self, name: &str) -> Result<Value, String> {
        self.annotate(name, "sandpool.dev/heartbeat", &fastrand::u64(..).to_string()).await
    }

    /// Heartbeats, whatever the answers, for as long as `work` takes.
    pub async fn heartbeating<T>(&self, name: &str, work: impl Future<Output = T>) -> T {
        let beat = async {
            loop {
                let _ = self.heartbeat(name).await;
                tokio::time::sleep(Duration::from_millis(300)).await;
            }
        };
        tokio::select! { result = work => result, never = beat => never }
    }

    pub async fn finish(&self, name: &str, stage: &str, value: &str) {
        self.annotate(name, &format!("finish.sandpool.dev/{stage}"), value).await.unwrap();
    }

    /// Ends the stage that `lease` began.
    pub async fn release(&self, name: &str) -> Value {
        self.finish(name, "work", "succeeded").await;
        self.succeeded(name).await
    }

    /// A query's rows, each as a list of its columns.
    pub async fn rows(&self, query: &str) -> Value {
        let wrapped =
            format!("SELECT coalesce(json_agg(array(SELECT value FROM json_each(to_json(q)))), '[]') FROM ({query}) q");
        sqlx::query_scalar(sqlx::AssertSqlSafe(wrapped)).fetch_one(&self.db).await.unwrap()
    }

    pub async fn value(&self, query: &str) -> Value {
        self.rows(query).await[0][0].clone()
    }

    /// Returns how many rows changed.
    pub async fn execute(&self, statements: &str) -> u64 {
        sqlx::raw_sql(sqlx::AssertSqlSafe(statements)).execute(&self.db).await.unwrap().rows_affected()
    }

    pub async fn until_true(&self, query: &str) {
        until(query, async || (self.value(query).await == true).then_some(())).await;
    }

    pub async fn event(&self, reason: &str) -> String {
        let selector = format!("--field-selector=reason={reason}");
        let get = ["get", "events", "-A", &selector, "-o", "jsonpath={.items[*].message}"];
        until(&format!("an Event {reason}"), async || Some(self.kubectl(&get).await).filter(|note| !note.is_empty()))
            .await
    }

    /// Waits until Proxmox has been surveyed a few more times, so that whatever was going to happen has.
    pub async fn resyncs(&self) {
        let before = self.proxmox.calls(Call::Resources);
        until("three surveys", async || (self.proxmox.calls(Call::Resources) >= before + 3).then_some(())).await;
    }

    pub fn count(&self, action: Action) -> usize {
        self.proxmox.record().iter().filter(|entry| entry.actor == Actor::Api && entry.action == action).count()
    }

    pub async fn destroyed(&self, guest: &Guest) {
        let gone =
            async || self.proxmox.guest(guest.vmid).is_none_or(|now| now.instance != guest.instance).then_some(());
        until(&format!("VM {} to be destroyed", guest.vmid), gone).await;
    }

    #[track_caller]
    pub fn assert_promises(&self) {
        assert_eq!(stack::judge::breaches(&self.proxmox.record()), [""; 0]);
    }

    /// Waits until no VM and no lease is left, and judges the simulator's record.
    pub async fn ends_clean(&self) {
        self.until_true("SELECT count(*) = 0 FROM vm_pool_leases WHERE pool_uid IS NOT NULL AND (status = 'leased' OR vm_token IS NOT NULL)").await;
        until("every VM to be destroyed", async || self.proxmox.clones().is_empty().then_some(())).await;
        until("every disc to be deleted", async || self.proxmox.images().is_empty().then_some(())).await;
        self.assert_promises();
    }
}
