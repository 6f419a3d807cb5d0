//! What sandpool runs against in tests and in the demo: real etcd, kube-apiserver and
//! PostgreSQL, and a simulated Proxmox, all on loopback.
//!
//! The servers come from `PATH`; `scripts/servers.sh` puts them there. Stacks share nothing
//! while they live, so any number can run at once. Helpers panic rather than return errors, except where a
//! refusal is something that a test may expect.

mod access;
mod board;
mod browser;
mod controller;
mod install;
pub mod judge;
mod kubernetes;
pub mod manifests;
pub mod manual;
mod network;
pub mod node;
mod objects;
mod postgres;
mod process;
mod programs;
pub mod proxmox;
pub mod proxy;
mod reuse;
pub mod sandgnat;
mod scratch;
#[cfg(test)]
mod tests;
mod tls;
mod wait;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::json;

pub use access::{ACCESS, FileStore};
pub use board::Board;
pub use browser::{Browser, Ui};
pub use controller::Controller;
pub use postgres::Pooler;
pub use programs::Output;
pub use tls::Identity;
pub use wait::{until, until_within};

use kubernetes::Kubernetes;
use network::Network;
use postgres::Postgres;
use proxmox::{Guest, Host, Proxmox};
use reuse::Loan;
use scratch::Scratch;

/// The controller's namespace.
pub const NAMESPACE: &str = "sandpool";

/// A set of running servers. Its processes and files go when it is dropped, or when the
/// process that owns it dies.
pub struct Stack {
    /// A client with every right.
    pub kube: kube::Client,
    /// A pool that connects on demand, so it outlasts a restart of PostgreSQL.
    pub db: sqlx::PgPool,
    pub proxmox: Proxmox,
    /// The folder of the stack's data and logs. Tests may add files.
    pub dir: PathBuf,
    pub kubeconfig: PathBuf,
    pub database_url: String,
    /// The `sandpool` program under test.
    pub binary: PathBuf,
    controller_logs: Mutex<Vec<PathBuf>>,
    // These fields are dropped in this order: the watchdog stops the servers, then they are reaped, and only then may
    // another stack have their addresses.
    scratch: Arc<Scratch>,
    kubernetes: Arc<Kubernetes>,
    postgres: Postgres,
    network: Arc<Network>,
    loan: Option<Loan>,
}

/// A running PostgreSQL, without the rest of a stack.
pub struct Database {
    pub url: String,
    pub db: sqlx::PgPool,
    _servers: (Scratch, Postgres, Network),
}

impl Database {
    pub async fn start() -> Self {
        let (network, scratch) = (Network::claim(), Scratch::new());
        let postgres = Postgres::start(&scratch, network.free_addr(), Writes::Cached).await;
        Self { url: postgres.url.clone(), db: postgres.pool(), _servers: (scratch, postgres, network) }
    }
}

pub fn sha256(content: impl AsRef<[u8]>) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, content.as_ref()))
}

enum ApiServer {
    Borrowed,
    Own,
    ForANode,
}

/// Whether a server waits for the disk. Tests kill processes but never the machine, so only a benchmark could tell.
#[derive(Clone, Copy, PartialEq)]
enum Writes {
    Synced,
    Cached,
}

const TIB: u64 = 1024 * 1024;
const NODES: [(&str, u64); 3] = [("pve1", TIB), ("pve2", TIB), ("pve3", TIB)];

impl Stack {
    /// Starts a stack whose Proxmox has the nodes pve1 to pve3, with 1 TiB of memory each.
    pub async fn start(binary: impl AsRef<Path>) -> Self {
        Self::start_with(binary, &NODES).await
    }

    /// Like [`start`](Self::start), with an API server that no other test has used or will use: one that has no CRDs,
    /// or whose roles may change.
    pub async fn start_own(binary: impl AsRef<Path>) -> Self {
        Self::start_own_with(binary, &NODES).await
    }

    pub async fn start_own_with(binary: impl AsRef<Path>, nodes: &[(&str, u64)]) -> Self {
        Self::assemble(binary.as_ref(), nodes, ApiServer::Own).await
    }

    /// Starts a stack with these Proxmox nodes, each a name and its memory in MiB.
    /// The first node has the templates 9000 and 9001.
    pub async fn start_with(binary: impl AsRef<Path>, nodes: &[(&str, u64)]) -> Self {
        let stack = Self::assemble(binary.as_ref(), nodes, ApiServer::Borrowed).await;
        let forgotten = async || (!stack.try_pool().await.is_err_and(|error| error.contains("webhook"))).then_some(());
        until("the last test's webhook to be forgotten", forgotten).await;
        stack
    }

    async fn assemble(binary: &Path, nodes: &[(&str, u64)], api_server: ApiServer) -> Self {
        let (network, scratch) = (Arc::new(Network::claim()), Arc::new(Scratch::new()));
        let writes = if matches!(api_server, ApiServer::Borrowed) { Writes::Cached } else { Writes::Synced };
        let kubernetes = async {
            match api_server {
                ApiServer::Borrowed => {
                    let loan = Loan::take().await;
                    (loan.0.clone(), Some(loan))
                }
                ApiServer::Own => (Arc::new(Kubernetes::start(&scratch, &network, writes).await), None),
                ApiServer::ForANode => (Arc::new(node::start_api_server(&scratch, &network).await), None),
            }
        };
        // These futures are boxed, to keep the future of every test that calls this small.
        let ((kubernetes, loan), postgres, proxmox) = tokio::join!(
            Box::pin(kubernetes),
            Box::pin(Postgres::start(&scratch, network.free_addr(), writes)),
            Box::pin(Proxmox::start(nodes)),
        );
        let proxmox = proxmox.expect("cannot start the Proxmox simulator");
        proxmox.run_guests_on(Host { dir: scratch.dir.clone(), group: scratch.program_group() });
        for vmid in [9000, 9001] {
            proxmox.add(Guest::template(vmid, nodes[0].0));
        }
        let stack = Self {
            kube: kubernetes.client().await,
            db: postgres.pool(),
            proxmox,
            dir: scratch.dir.clone(),
            kubeconfig: kubernetes.kubeconfig.clone(),
            database_url: postgres.url.clone(),
            binary: binary.to_owned(),
            controller_logs: Mutex::default(),
            scratch,
            kubernetes,
            postgres,
            network,
            loan,
        };
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}});
        let created = stack.create(namespace).await;
        created.expect("cannot create the controller's namespace");
        stack
    }

    /// Writes up to 128 jobs, each with its status, straight into etcd. That takes a tenth of the API server's time.
    pub async fn plant_jobs(&self, jobs: &[serde_json::Value]) {
        let put = |job: &serde_json::Value| {
            let [namespace, name] =
                ["namespace", "name"].map(|field| job["metadata"][field].as_str().unwrap_or_default());
            format!("put /registry/sandpool.dev/analysisjobs/{namespace}/{name} {}\n", json!(job.to_string()))
        };
        reuse::etcdctl(&self.kubernetes, &["txn"], &format!("\n{}\n\n", String::from_iter(jobs.iter().map(put)))).await;
    }

    /// Returns a loopback address that nothing else has or will be given.
    pub fn free_addr(&self) -> SocketAddr {
        self.network.free_addr()
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for log in process::lock(&self.controller_logs).iter() {
                eprintln!("--- end of {} ---\n{}", log.display(), process::tail(log));
            }
        }
    }
}
