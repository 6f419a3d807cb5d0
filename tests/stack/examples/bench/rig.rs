//! A stack with sandpool installed as in production, and the instruments on it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch};
use serde_json::{Value, json};
use stack::manifests::Manifest;
use stack::{Board, Controller, Stack, until};

use crate::Args;

pub struct Rig {
    pub controller: Controller,
    pub board: Board,
    pub stack: Stack,
}

/// A copy of the AnalysisJob CRD that no controller watches: what the API server costs by itself.
pub struct Bare {
    api: Api<DynamicObject>,
    pub board: Board,
}

impl Rig {
    /// Starts a stack with sandpool installed, in which Proxmox's tasks take no time.
    pub async fn start(args: &Args) -> Self {
        Self::on(args, Stack::start_own(&args.binary).await).await
    }

    pub async fn on(args: &Args, stack: Stack) -> Self {
        stack.proxmox.configure(|s| [s.clone_time, s.start_time, s.stop_time, s.destroy_time] = [Duration::ZERO; 4]);
        // The controller reuses vmids at once here, since letting them rest would only measure that timer.
        stack.proxmox.configure(|s| s.cleanup_time = Duration::ZERO);
        let store = stack.folder_store();
        let controller = stack.install_with_access(Some(&store), |command| {
            if !args.tiny {
                command.env_remove("SANDPOOL_RESYNC_SECONDS").env_remove("SANDPOOL_CLONE_SETTLE_SECONDS");
            }
        });
        Self { controller: controller.await.0, board: Board::of(stack.jobs("default")), stack }
    }

    pub async fn add(&self, object: Value) -> Value {
        self.stack.create(object).await.expect("a valid object")
    }

    pub async fn add_pool(&self, pool: Value) {
        let name = self.add(pool).await["metadata"]["name"].clone();
        self.until_settled(name.text()).await;
    }

    /// Waits until every slot of the pool is free, and its warm VMs are there.
    pub async fn until_settled(&self, pool: &str) {
        until("the pool to settle", async || {
            let pool = self.stack.pool(pool).await;
            let status = &pool["status"];
            let current = status["observedGeneration"] == pool["metadata"]["generation"];
            (current && status["free"] == status["capacity"] && status["warm"] == status["warmTarget"]).then_some(())
        })
        .await;
    }

    pub async fn bare(&self) -> Result<Bare> {
        let crd = include_str!("../../../../crds/analysisjobs.yaml").replace("sandpool.dev", "bare.test");
        self.stack.install_crd(serde_yaml::from_str(&crd)?).await;
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("bare.test", "v1alpha1", "AnalysisJob"));
        let api = Api::namespaced_with(self.stack.kube.clone(), "default", &resource);
        Ok(Bare { board: Board::of(api.clone()), api })
    }

    pub fn memory_mib(&self) -> Result<f64> {
        self.mib("VmRSS:")
    }

    pub fn peak_memory_mib(&self) -> Result<f64> {
        self.mib("VmHWM:")
    }

    fn mib(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.controller.pid()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
        Ok(kib.context("no figure for memory")?.parse::<f64>()? / 1024.0)
    }

    /// Runs `sandpool` with these arguments, and returns the milliseconds that it took.
    pub async fn time_program(&self, arguments: &[&str]) -> Result<f64> {
        let (millis, output) = timed(self.stack.sandpool(arguments)).await;
        ensure!(output.code == 0, "sandpool {arguments:?}: {}", output.stderr);
        Ok(millis)
    }

    pub async fn get(&self, path: &str) -> Result<String> {
        Ok(self.stack.kube.request_text(hyper::Request::get(path).body(Vec::new())?).await?)
    }

    /// Returns PostgreSQL's counts of the statements that it has been sent, and of the transactions that have written.
    pub async fn statements_and_commits(&self) -> Result<(f64, f64)> {
        sqlx::raw_sql("CREATE EXTENSION IF NOT EXISTS pg_stat_statements").execute(&self.stack.db).await?;
        let count =
            "SELECT sum(calls)::float8, pg_snapshot_xmax(pg_current_snapshot())::text::float8 FROM pg_stat_statements";
        Ok(sqlx::query_as(count).fetch_one(&self.stack.db).await?)
    }

    /// Returns the API server's count of the writes of every kind that the controller makes and the benchmark does not.
    pub async fn controller_writes(&self) -> Result<f64> {
        let metrics = self.get("/metrics").await?;
        let writes = metrics.lines().filter(|line| {
            let has = |labels: &[&str]| labels.iter().any(|label| line.contains(&format!("\"{label}\"")));
            let ours = has(&["events", "secrets", "validatingwebhookconfigurations"])
                || (has(&["sandpool.dev"]) && !has(&["POST"]));
            line.starts_with("apiserver_request_total{") && has(&["POST", "PUT", "PATCH", "APPLY", "DELETE"]) && ours
        });
        writes.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
    }
}

impl Bare {
    /// Creates the job, writes each status as the controller would, and waits for the last one's watch event.
    pub async fn run(&self, mut job: Value, statuses: &[Value]) -> Result<()> {
        job["apiVersion"] = json!("bare.test/v1alpha1");
        let created = self.api.create(&Default::default(), &serde_json::from_value(job)?).await?.metadata;
        let name = created.name.unwrap_or_default();
        for status in statuses {
            let patch = json!([
                {"op": "test", "path": "/metadata/uid", "value": created.uid},
                {"op": "add", "path": "/status", "value": status},
            ]);
            self.api
                .patch_status(&name, &Default::default(), &Patch::Json::<()>(serde_json::from_value(patch)?))
                .await?;
        }
        self.board.until(&name, |status| statuses.last().is_some_and(|last| last["phase"] == status["phase"])).await;
        Ok(())
    }
}

/// Returns the milliseconds that `work` takes, and its result.
pub async fn timed<T>(work: impl Future<Output = T>) -> (f64, T) {
    let began = Instant::now();
    let result = tokio::time::timeout(Duration::from_secs(1800), work).await.expect("a measurement hangs");
    (began.elapsed().as_secs_f64() * 1000.0, result)
}

pub fn random_bytes(count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    fastrand::fill(&mut bytes);
    bytes
}

pub fn mib_a_second(bytes: usize, millis: f64) -> f64 {
    bytes as f64 / f64::from(1 << 20) / millis * 1000.0
}
