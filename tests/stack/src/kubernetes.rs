//! etcd, the API server and the controller manager. No pod runs unless a [node](crate::node) joins.

use crate::node;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::config::Kubeconfig;
use kube::{Api, Client, Config};
use serde_json::json;

use crate::network::Network;
use crate::process::Process;
use crate::scratch::{Scratch, secret};
use crate::tls::Identity;
use crate::{Stack, Writes};

/// etcd asks for no password, so it gets Unix sockets in the stack's private folder. It
/// insists on a port, which becomes part of the file's name.
const ETCD: &[&str] = &[
    "--data-dir=etcd",
    "--listen-client-urls=unix://etcd:0",
    "--advertise-client-urls=unix://etcd:0",
    "--listen-peer-urls=unix://etcd:1",
    "--enable-grpc-gateway=false",
    // Even a lone member waits for an election.
    "--heartbeat-interval=10",
    "--election-timeout=100",
];

const API_SERVER: &[&str] = &[
    "--etcd-servers=unix://etcd:0",
    "--tls-cert-file=apiserver.crt",
    "--tls-private-key-file=apiserver.key",
    "--client-ca-file=users-ca.crt",
    "--token-auth-file=tokens.csv",
    "--authorization-mode=RBAC",
    "--service-account-issuer=https://kubernetes.default.svc",
    "--service-account-key-file=service-account.pub",
    "--service-account-signing-key-file=service-account.key",
    // These flags set up the aggregation layer, through which the access API is reached.
    "--proxy-client-cert-file=proxy.crt",
    "--proxy-client-key-file=proxy.key",
    "--requestheader-client-ca-file=proxy-ca.crt",
    "--requestheader-allowed-names=front-proxy",
    "--requestheader-username-headers=X-Remote-User",
    "--requestheader-group-headers=X-Remote-Group",
    "--requestheader-extra-headers-prefix=X-Remote-Extra-",
    "--permit-address-sharing",
];

const WITHOUT_A_NODE: &[&str] = &[
    // Endpoints may not have a loopback address.
    "--endpoint-reconciler-type=none",
    // The remaining flags only shorten start-up.
    "--profiling=false",
    "--enable-priority-and-fairness=false",
    "--runtime-config=autoscaling/v1=false,autoscaling/v2=false,batch/v1=false,\
     certificates.k8s.io/v1=false,node.k8s.io/v1=false,\
     storage.k8s.io/v1=false",
    "--disable-admission-plugins=CertificateApproval,CertificateSigning,\
     CertificateSubjectRestriction,DefaultIngressClass,DefaultStorageClass,LimitRanger,\
     MutatingAdmissionWebhook,PersistentVolumeClaimResize,Priority,ResourceQuota,RuntimeClass,\
     StorageObjectInUseProtection",
];

const CONTROLLER_MANAGER: &[&str] = &[
    "--kubeconfig=kubeconfig",
    "--controllers=garbagecollector,namespace,serviceaccount,clusterrole-aggregation",
    "--leader-elect=false",
    "--secure-port=0",
];

pub(crate) struct Kubernetes {
    pub kubeconfig: PathBuf,
    pub addr: SocketAddr,
    /// Whether an earlier test has installed the CRDs of the program under test.
    pub has_crds: AtomicBool,
    controller_manager: OnceLock<Process>,
    api_server: Process,
    _etcd: Process,
    pub home: Arc<Scratch>,
    _network: Arc<Network>,
}

impl Kubernetes {
    pub async fn start(scratch: &Arc<Scratch>, network: &Arc<Network>, writes: Writes) -> Self {
        let (address, services) = (
            format!("--advertise-address={}", network.ip),
            format!("--service-cluster-ip-range={}", network.service_range()),
        );
        Self::start_with(scratch, network, writes, &[WITHOUT_A_NODE, &[&address, &services]].concat()).await
    }

    pub async fn start_with(scratch: &Arc<Scratch>, network: &Arc<Network>, writes: Writes, flags: &[&str]) -> Self {
        let sync = format!("--unsafe-no-fsync={}", writes == Writes::Cached);
        let etcd = spawn(scratch, "etcd", &[ETCD, &[&sync]].concat());
        let (addr, token) = (network.free_addr(), secret());
        write_credentials(scratch, network, &token).expect("cannot make keys");
        let kubeconfig = write_kubeconfig(scratch, "kubeconfig", addr, &token, "default");

        // If the API server's first dial fails, it backs off for a second.
        let socket = scratch.dir.join("etcd:0");
        etcd.until("etcd to listen", async || socket.exists().then_some(())).await;
        let place = [&*format!("--bind-address={}", addr.ip()), &format!("--secure-port={}", addr.port())];
        let kubernetes = Self {
            api_server: spawn(scratch, "kube-apiserver", &[API_SERVER, &place, flags].concat()),
            kubeconfig,
            addr,
            has_crds: AtomicBool::new(false),
            controller_manager: OnceLock::new(),
            _etcd: etcd,
            home: scratch.clone(),
            _network: network.clone(),
        };
        kubernetes.ready().await;
        kubernetes
    }

    /// Makes a new client. A client belongs to the runtime that made it, and each test has its own runtime.
    pub async fn client(&self) -> Client {
        client(&self.kubeconfig).await.expect("cannot make a client")
    }

    /// Returns whether another test would find this API server as good as new, once its objects are gone.
    pub fn is_as_new(&self) -> bool {
        self.controller_manager.get().is_none() && self.api_server.status().is_none()
    }

    async fn ready(&self) {
        let client = self.client().await;
        for path in ["/readyz", "/api/v1/namespaces/default"] {
            let probe = async || {
                let request = hyper::Request::get(path).body(Vec::new()).ok()?;
                client.request_text(request).await.ok()
            };
            let what = format!("the API server to answer {path}");
            self.api_server.until(&what, probe).await;
        }
    }
}

pub(crate) fn spawn(scratch: &Scratch, program: &str, args: &[&str]) -> Process {
    let mut command = Command::new(program);
    // ETCD_* variables would change etcd's settings, and a proxy's would divert webhooks.
    command.env_clear();
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    // Collecting garbage less often saves much of the start-up's processor time.
    command.env("GOGC", "400").env("GOMEMLIMIT", "10GiB");
    command.args(args).current_dir(&scratch.dir);
    let log = scratch.dir.join(format!("{program}.log"));
    Process::spawn(command, scratch.program_group(), log)
}

fn write_credentials(scratch: &Scratch, network: &Network, token: &str) -> anyhow::Result<()> {
    let identity = Identity::issue_for(&[&network.ip.to_string(), node::API_SERVER, node::KUBERNETES_SERVICE])?;
    scratch.write("ca.crt", &identity.ca);
    scratch.write("apiserver.crt", &identity.certificate);
    scratch.write("apiserver.key", &identity.key);
    let [proxy, impostor] = Identity::clients(["front-proxy", "impostor"])?;
    scratch.write("proxy-ca.crt", &proxy.ca);
    for (name, identity) in [("proxy", proxy), ("impostor", impostor)] {
        scratch.write(format!("{name}.crt"), &identity.certificate);
        scratch.write(format!("{name}.key"), &identity.key);
    }
    let users = Identity::authority()?;
    scratch.write("users-ca.crt", &users.certificate);
    scratch.write("users-ca.key", &users.key);
    let signer = rcgen::KeyPair::generate()?;
    scratch.write("service-account.key", &signer.serialize_pem());
    scratch.write("service-account.pub", &signer.public_key_pem());
    let admin = format!("{token},admin,admin,system:masters\n");
    scratch.write("tokens.csv", &admin);
    Ok(())
}

fn write_kubeconfig(scratch: &Scratch, file: &str, addr: SocketAddr, token: &str, namespace: &str) -> PathBuf {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "stack",
        "clusters": [{"name": "stack", "cluster": {
            "server": format!("https://{addr}"),
            "certificate-authority": scratch.dir.join("ca.crt"),
        }}],
        "users": [{"name": "stack", "user": {"token": token}}],
        "contexts": [{"name": "stack", "context": {
            "cluster": "stack", "user": "stack", "namespace": namespace,
        }}],
    });
    scratch.write(file, &format!("{config:#}\n"))
}

async fn client(kubeconfig: &Path) -> anyhow::Result<Client> {
    Ok(client_config(kubeconfig).await?.try_into()?)
}

pub(crate) async fn client_config(kubeconfig: &Path) -> anyhow::Result<Config> {
    let kubeconfig = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
    config.proxy_url = None;
    // Longer than a watch lasts, so that only a dead connection reaches it.
    config.read_timeout = Some(Duration::from_secs(300));
    Ok(config)
}

impl Stack {
    /// Returns the settings of [`Stack::kube`], for making a client that differs from it.
    pub async fn client_config(&self) -> anyhow::Result<Config> {
        client_config(&self.kubeconfig).await
    }

    /// Returns the path of one of the API server's own files, such as `users-ca.key`, which signs users' certificates.
    pub fn api_server_file(&self, name: &str) -> String {
        self.kubernetes.home.dir.join(name).display().to_string()
    }

    /// Kills the API server. etcd keeps running.
    pub async fn stop_api_server(&self) {
        self.kubernetes.api_server.kill();
    }

    /// Starts the API server again, on the same address and data.
    pub async fn start_api_server(&self) {
        self.kubernetes.api_server.restart();
        self.kubernetes.ready().await;
    }

    /// Makes garbage collection, namespace deletion and role aggregation work.
    pub async fn start_controller_manager(&self) {
        let start = || spawn(&self.kubernetes.home, "kube-controller-manager", CONTROLLER_MANAGER);
        let process = self.kubernetes.controller_manager.get_or_init(start);
        let accounts = Api::<ServiceAccount>::namespaced(self.kube.clone(), "default");
        let working = async || accounts.get("default").await.ok();
        process.until("the default ServiceAccount", working).await;
    }

    /// Writes a kubeconfig that acts as an existing ServiceAccount, in its namespace.
    pub async fn service_account_kubeconfig(&self, namespace: &str, name: &str) -> PathBuf {
        let request = ["create", "token", name, "-n", namespace, "--duration=24h"];
        let token = self.kubectl(&request).await;
        let file = format!("kubeconfig-{namespace}.{name}");
        let addr = self.kubernetes.addr;
        write_kubeconfig(&self.kubernetes.home, &file, addr, token.trim(), namespace)
    }
}
