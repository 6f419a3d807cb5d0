//! API servers that pass from one test to the next, since starting one costs more than most tests do.
//! Pools are cluster-scoped, so no two tests can have one at the same time.

use std::process::Stdio;
use std::sync::{Arc, Mutex};

use tokio::io::AsyncWriteExt;

use crate::Writes;
use crate::kubernetes::Kubernetes;
use crate::network::Network;
use crate::process::lock;
use crate::scratch::Scratch;

static IDLE: Mutex<Vec<Arc<Kubernetes>>> = Mutex::new(Vec::new());

/// The etcd key prefixes of what tests make. Removing objects there passes over finalizers and admission.
const WIPED: [&str; 9] = [
    "apiregistration.k8s.io/apiservices/v1alpha1.access.",
    "services/specs/sandpool/",
    "validatingwebhookconfigurations/",
    "sandpool.dev/",
    "events/",
    "secrets/",
    "serviceaccounts/",
    "roles/default/",
    "rolebindings/default/",
];

/// An API server that one test has borrowed. Dropping the loan gives it back.
pub(crate) struct Loan(pub Arc<Kubernetes>);

impl Loan {
    pub async fn take() -> Self {
        loop {
            let Some(used) = lock(&IDLE).pop() else { break };
            if has_unchanged_crds(&used).await {
                wipe(&used).await;
                return Self(used);
            }
        }
        Self(Arc::new(Kubernetes::start(&Arc::new(Scratch::new()), &Arc::new(Network::claim()), Writes::Cached).await))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.0.is_as_new() && !std::thread::panicking() {
            lock(&IDLE).push(self.0.clone());
        }
    }
}

async fn has_unchanged_crds(kubernetes: &Kubernetes) -> bool {
    let crds = etcdctl(kubernetes, &["get", "--prefix", "/registry/apiextensions.k8s.io/"], "").await;
    crds.split(r#""generation":"#).skip(1).all(|rest| rest.starts_with("1,"))
}

async fn wipe(kubernetes: &Kubernetes) {
    let mut deletions = Vec::from(WIPED.map(|prefix| format!("del --prefix /registry/{prefix}")));
    let namespaces = etcdctl(kubernetes, &["get", "--prefix", "--keys-only", "/registry/namespaces/"], "").await;
    for key in namespaces.split_whitespace().filter(|key| !key.ends_with("/default") && !key.contains("/kube-")) {
        deletions.push(format!("del {key}"));
        deletions.push(format!("del --prefix {}/", key.replace("namespaces", "rolebindings")));
    }
    // Empty lines end a transaction's three lists: its conditions, what it does if they hold, and what it does if not.
    for batch in deletions.chunks(100) {
        etcdctl(kubernetes, &["txn"], &format!("\n{}\n\n\n", batch.join("\n"))).await;
    }
}

pub(crate) async fn etcdctl(kubernetes: &Kubernetes, arguments: &[&str], input: &str) -> String {
    let mut command = tokio::process::Command::new("etcdctl");
    command.current_dir(&kubernetes.home.dir).args([
        "--endpoints=unix://etcd:0",
        "--dial-timeout=60s",
        "--command-timeout=60s",
    ]);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().expect("cannot run etcdctl");
    child.stdin.take().expect("stdin is piped").write_all(input.as_bytes()).await.expect("cannot write to etcdctl");
    let output = child.wait_with_output().await.expect("cannot wait for etcdctl");
    assert!(output.status.success(), "etcdctl {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
