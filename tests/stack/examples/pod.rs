//! Installs the chart on a real node as the docs say, and disturbs it while jobs run. Run it with `scripts/check-pod`.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use serde_json::{Value, json};
use stack::manifests::{Manifest, exec, job, pool, timed, worker};
use stack::manual::commands;
use stack::proxmox::Guest;
use stack::{Stack, until_within};

const TIME_LIMIT: Duration = Duration::from_secs(600);
const REGISTRY: &str = "registry.example";
const ROLLED_OUT: &str = "kubectl -n sandpool rollout status deployment/sandpool --timeout=10m";

#[derive(Parser)]
#[command(bin_name = "scripts/check-pod")]
struct Args {
    /// What to check, each on a node of its own [default: both]
    parts: Vec<Part>,
    /// After a failure, leave the cluster up until Ctrl-C.
    #[arg(long)]
    keep: bool,
    #[arg(long, hide = true)]
    binary: PathBuf,
    #[arg(long, hide = true)]
    node: PathBuf,
    #[arg(long, hide = true)]
    images: PathBuf,
    #[arg(long, hide = true)]
    released_chart: PathBuf,
}

#[derive(ValueEnum, Clone, Copy)]
enum Part {
    Install,
    Upgrade,
}

struct Lab {
    stack: Stack,
    began: Instant,
    jobs_made: Cell<usize>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        check(&args, *part).await?;
    }
    Ok(())
}

async fn check(args: &Args, part: Part) -> Result<()> {
    let files =
        std::fs::read_dir(&args.node)?.chain(std::fs::read_dir(&args.images)?).flatten().map(|file| file.path());
    let images: Vec<_> = files.filter(|file| file.extension().is_some_and(|kind| kind == "tar")).collect();
    println!("== Booting the node. Its images of PostgreSQL and of the pause container are stand-ins.");
    let began = Instant::now();
    let (stack, _node) = Stack::start_with_node(&args.binary, &args.node.join("disk.raw"), &images).await;
    let lab = Lab { stack, began, jobs_made: Cell::new(0) };

    let outcome = lab.check(part, &args.released_chart).await;
    if let Err(error) = &outcome {
        eprintln!("{error:#}");
        let _ = lab.shell("kubectl -n sandpool get pods,events; kubectl -n sandpool logs deployment/sandpool --all-pods --tail=40").await;
        if args.keep {
            println!("export KUBECONFIG={}", lab.stack.kubeconfig.display());
            tokio::signal::ctrl_c().await?;
        }
    }
    outcome
}

impl Lab {
    async fn check(&self, part: Part, released_chart: &Path) -> Result<()> {
        self.prepare_namespace().await?;
        let install = commands("docs/tutorial.md", "1. Install the chart").remove(0).replace("YOUR-REGISTRY", REGISTRY);
        let install = install.lines().find(|line| line.starts_with("helm install")).unwrap_or("false");
        match part {
            Part::Install => self.installs(install).await?,
            Part::Upgrade => self.upgrades(install, released_chart).await?,
        }
        self.heading("Removing everything");
        self.shell(&commands("docs/install.md", "Uninstall")[0]).await?;
        ensure!(self.stack.proxmox.clones().is_empty(), "VMs are left");
        let breaches = stack::judge::breaches(&self.stack.proxmox.record());
        ensure!(breaches.is_empty(), "{breaches:?}");
        self.heading(&format!("All passed, with {} jobs", self.jobs_made.get()));
        Ok(())
    }

    async fn installs(&self, install: &str) -> Result<()> {
        self.heading("The tutorial's install, with default values, in a restricted namespace");
        self.install(install).await?;
        self.refuses_an_overlap().await?;
        self.analyses_a_file().await?;

        let with_policy = format!("{install} --set networkPolicy.enabled=true");
        self.shell(&format!("{}\n{ROLLED_OUT}", with_policy.replace("helm install", "helm upgrade"))).await?;
        let leader = format!("kubectl -n sandpool delete pod {}\n{ROLLED_OUT}", self.leader().await);
        self.survives("Deleting the leader's pod", &leader).await?;
        self.survives("Restarting the database's pod", "kubectl -n sandpool delete pod sandpool-postgresql-0").await?;
        let reinstall = format!(
            "helm uninstall sandpool -n sandpool --wait --cascade foreground --timeout 10m\n{with_policy}\n{ROLLED_OUT}"
        );
        self.survives("Uninstalling and reinstalling", &reinstall).await?;
        self.shell(
            "sandpool get $(sha256sum invoice.sh | cut -c 1-16) --output-dir again/ && diff -r again out/invoice.sh",
        )
        .await?;
        self.restores_a_backup().await
    }

    async fn upgrades(&self, install: &str, released_chart: &Path) -> Result<()> {
        self.heading("Installing the release");
        self.install(&install.replace("charts/sandpool", &released_chart.display().to_string())).await?;
        let upgrade = install.replace("helm install", "helm upgrade --reset-then-reuse-values");
        self.survives("Upgrading from it", &format!("{upgrade}\n{ROLLED_OUT}")).await?;
        self.shell("kubectl -n sandpool exec deployment/sandpool -- sandpool --version\nsandpool history").await
    }

    fn heading(&self, text: &str) {
        println!("\n== {text} ({} s)", self.began.elapsed().as_secs());
    }

    /// Runs commands as a user would, in the repository. Files that they make go to the stack's folder.
    async fn shell(&self, script: &str) -> Result<()> {
        script.lines().for_each(|line| println!("$ {line}"));
        let script = script.replace(" charts/", &format!(" {}/charts/", std::env::current_dir()?.display()));
        let mut bash = self.stack.command("bash");
        bash.args(["-ec", &format!("sandpool() {{ \"$0\" \"$@\"; }}\n{script}")]).arg(&self.stack.binary);
        ensure!(bash.current_dir(&self.stack.dir).status().await?.success(), "failed: {script}");
        Ok(())
    }

    async fn apply(&self, object: Value) -> Result<()> {
        self.stack.apply(&object.to_string()).await.map(drop).map_err(|refusal| anyhow!(refusal))
    }

    async fn prepare_namespace(&self) -> Result<()> {
        self.shell("kubectl label namespace sandpool pod-security.kubernetes.io/enforce=restricted").await?;
        self.stack.install_secret_for_pods().await;
        let anywhere = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]});
        // Like most default storage classes, this one has no volume that several nodes can share.
        let is_default = json!({"storageclass.kubernetes.io/is-default-class": "true"});
        let metadata = json!({"name": "local", "annotations": is_default});
        self.apply(json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, "provisioner": "kubernetes.io/no-provisioner"})).await?;
        for (name, size) in [("database", "8Gi"), ("files", "20Gi")] {
            let spec = json!({
                "capacity": {"storage": size},
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": "local",
                "local": {"path": format!("/volumes/{name}")},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
            });
            self.apply(
                json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}),
            )
            .await?;
        }
        Ok(())
    }

    async fn install(&self, command: &str) -> Result<()> {
        self.shell(&format!("{command}\n{ROLLED_OUT}\nkubectl -n sandpool get pods")).await?;
        let ready = ["-n", "sandpool", "get", "deployment/sandpool", "-o=jsonpath={.status.readyReplicas}"];
        ensure!(self.stack.kubectl(&ready).await == "2", "two replicas should be ready");
        // The node's proxy takes a moment to learn of a Service's pods.
        until_within(TIME_LIMIT, "a pool to be admitted", async || self.apply(pool("p", 9100, 9107)).await.ok()).await;
        self.shell("kubectl wait vmpool/p --for=condition=Ready --timeout=5m").await
    }

    async fn refuses_an_overlap(&self) -> Result<()> {
        self.heading("An overlapping pool");
        let refusal = self.stack.create(pool("q", 9107, 9110)).await.err().unwrap_or_default();
        println!("{refusal}");
        ensure!(
            refusal.contains("denied the request") && refusal.contains("overlaps pool \"p\""),
            "it was not refused"
        );
        Ok(())
    }

    async fn analyses_a_file(&self) -> Result<()> {
        self.heading("A file through the access API, into a real guest");
        self.stack.proxmox.add(Guest::tools_template(9003, "pve1").ok_or(anyhow!("no real guests"))?.parked());
        self.stack.apply(include_str!("../../../examples/profiles.yaml")).await.map_err(|refusal| anyhow!(refusal))?;
        self.shell("kubectl wait vmpool/triage vmpool/tools --for=condition=Ready --timeout=5m").await?;
        self.shell(&commands("docs/tutorial.md", "7. Analyse a file").concat()).await?;
        self.shell("grep /etc/dropped out/invoice.sh/examine/report").await
    }

    async fn controller_pods(&self) -> Vec<String> {
        let list =
            "-n sandpool get pods -l app.kubernetes.io/component=controller -o=jsonpath={.items[*].metadata.name}";
        self.stack.kubectl(&Vec::from_iter(list.split(' '))).await.split_whitespace().map(Into::into).collect()
    }

    async fn leader(&self) -> String {
        until_within(TIME_LIMIT, "a leader", async || {
            for pod in self.controller_pods().await {
                let metrics = format!("/api/v1/namespaces/sandpool/pods/{pod}:8080/proxy/metrics");
                if self
                    .stack
                    .run("kubectl", &["get", "--raw", &metrics], "")
                    .await
                    .stdout
                    .contains("\nsandpool_leader 1")
                {
                    return Some(pod);
                }
            }
            None
        })
        .await
    }

    async fn start_job(&self, stage: Value) -> Result<String> {
        let name = format!("job-{}", self.jobs_made.replace(self.jobs_made.get() + 1));
        self.stack.create(job(&name, [stage])).await.map_err(|refusal| anyhow!(refusal))?;
        Ok(name)
    }

    async fn reaches(&self, name: &str, phase: &str) -> Result<Value> {
        let settled = async || {
            Some(self.stack.job(name).await["status"].take())
                .filter(|status| status["phase"] == phase || status.holds("Finished").is_some())
        };
        let status = tokio::time::timeout(TIME_LIMIT, until_within(TIME_LIMIT * 2, name, settled)).await?;
        ensure!(status["phase"] == phase, "{name} should be {phase}: {status}");
        Ok(status)
    }

    /// Checks that a worker has one VM from before `script` until after it, while short jobs come and go.
    async fn survives(&self, what: &str, script: &str) -> Result<()> {
        self.heading(what);
        let long = self.start_job(worker("work", "p")).await?;
        let vmid = self.reaches(&long, "Running").await?["vmid"].as_u64().unwrap_or_default() as u32;
        let instance = || self.stack.proxmox.guest(vmid).map(|vm| vm.instance);
        let (before, done) = (instance(), Cell::new(false));
        let load = async |stage: Value| {
            let mut is_last = false;
            while !is_last {
                is_last = done.get();
                self.reaches(&self.start_job(stage.clone()).await?, "Succeeded").await?;
            }
            Ok(())
        };
        let disturb = async { self.shell(script).await.map(|()| done.set(true)) };
        tokio::try_join!(load(timed("run", "p", 3)), load(exec("run", "p", "sleep 5")), disturb)?;
        ensure!(before.is_some() && instance() == before, "the worker lost its VM");
        self.shell(&format!("kubectl annotate analysisjob {long} finish.sandpool.dev/work=succeeded")).await?;
        self.reaches(&long, "Succeeded").await.map(drop)
    }

    async fn restores_a_backup(&self) -> Result<()> {
        self.heading("Backing up and restoring");
        let steps = commands("docs/backup.md", "The bundled database");
        self.shell(&steps[0]).await?;
        let forgotten = self.start_job(timed("run", "p", 0)).await?;
        self.reaches(&forgotten, "Succeeded").await?;
        self.shell(&format!("{}{ROLLED_OUT}", steps[1])).await?;
        self.reaches(&self.start_job(timed("run", "p", 0)).await?, "Succeeded").await?;
        let history = until_within(TIME_LIMIT, "history", async || {
            Some(self.stack.sandpool(&["history"]).await).filter(|output| output.code == 0)
        })
        .await
        .stdout;
        ensure!(
            history.contains("/job-0/") && !history.contains(&format!("/{forgotten}/")),
            "not the backup's history:\n{history}"
        );
        Ok(())
    }
}
