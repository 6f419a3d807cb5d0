//! A Kubernetes node in a QEMU guest, and the rest of a control plane for it.
//!
//! The guest can reach the API server and the simulator, and nothing else. The API server reaches Services and the
//! kubelet through a proxy in the guest, as it would through Konnectivity.

use crate::manifests::Manifest;
use k8s_openapi::api::core;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::net::{TcpStream, UnixListener};

use crate::kubernetes::{Kubernetes, spawn};
use crate::network::Network;
use crate::process::{Process, lock};
use crate::proxmox::{TOKEN_ID, TOKEN_SECRET, has_kvm, image};
use crate::scratch::Scratch;
use crate::{ApiServer, Identity, NAMESPACE, NODES, Stack, Writes, until_within};

/// The API server's address as the guest sees it. The next two addresses are also the guest's view.
pub(crate) const API_SERVER: &str = "10.0.2.100";
pub(crate) const KUBERNETES_SERVICE: &str = "10.96.0.1";
const PROXMOX: &str = "10.0.2.101";

const HARDWARE: &str = "-nodefaults -no-user-config -display none -m 4096 -smp 2 -serial stdio -device virtio-rng
    -device virtio-net-pci,netdev=net0,romfile=";
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable
    guest_address=10.0.2.15/24 sandpool_node";

/// A running node. Dropping it ends the guest, the scheduler and the controller manager.
pub struct Node {
    _processes: [Process; 3],
}

pub(crate) async fn start_api_server(scratch: &Arc<Scratch>, network: &Arc<Network>) -> Kubernetes {
    let proxy = json!({"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": scratch.dir.join("egress")}}});
    let egress = json!({
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": proxy}],
    });
    scratch.write("egress.json", &egress.to_string());
    let flags = [
        &*format!("--advertise-address={API_SERVER}"),
        "--service-cluster-ip-range=10.96.0.0/16",
        "--egress-selector-config-file=egress.json",
        "--kubelet-preferred-address-types=InternalIP",
        "--kubelet-client-certificate=proxy.crt",
        "--kubelet-client-key=proxy.key",
    ];
    Kubernetes::start_with(scratch, network, Writes::Synced, &flags).await
}

impl Stack {
    /// Starts a stack and a node that boots `disk`, which `scripts/build-node` makes.
    /// The node starts with `images`, each an archive named after its repository.
    pub async fn start_with_node(binary: &Path, disk: &Path, images: &[PathBuf]) -> (Self, Node) {
        let stack = Self::assemble(binary, &NODES, ApiServer::ForANode).await;
        let shared = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"];
        let manager = [
            "--root-ca-file=ca.crt",
            "--service-account-private-key-file=service-account.key",
            "--node-monitor-grace-period=10m",
        ];
        let node = Node {
            _processes: [
                stack.boot_node(disk, images),
                spawn(&stack.scratch, "kube-scheduler", &shared),
                spawn(&stack.scratch, "kube-controller-manager", &[shared, manager].concat()),
            ],
        };
        let nodes = kube::Api::<core::v1::Node>::all(stack.kube.clone());
        let is_ready = async || json!(nodes.get("node").await.ok()?.status).holds("Ready").map(drop);
        until_within(Duration::from_secs(900), "the node to be ready", is_ready).await;
        (stack, node)
    }

    /// Gives the simulator a certificate for the address that pods know it by, and creates the Secret for that address.
    pub async fn install_secret_for_pods(&self) {
        let identity = Identity::issue_for(&[PROXMOX]).expect("cannot issue a certificate");
        self.proxmox.present(&identity.certificate, &identity.key).await.expect("cannot change the certificate");
        let data = json!({"url": format!("https://{PROXMOX}:8006"), "tokenId": TOKEN_ID, "tokenSecret": TOKEN_SECRET, "ca.crt": identity.ca});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "proxmox", "namespace": NAMESPACE}, "stringData": data});
        self.create(secret).await.expect("cannot create the Secret");
    }

    fn boot_node(&self, disk: &Path, images: &[PathBuf]) -> Process {
        let guests = image().expect("a node needs real guests");
        let (api_server, proxy) = (self.kubernetes.addr, self.free_addr());
        let proxmox = self.proxmox.url().trim_start_matches("https://").parse().expect("an address");
        let forward = |from: String, to: SocketAddr| {
            format!("guestfwd=tcp:{from}-cmd:{}/debian/bin/busybox nc {} {}", guests.display(), to.ip(), to.port())
        };
        let network = [
            format!("user,id=net0,restrict=on,hostfwd=tcp:{proxy}-10.0.2.15:8888"),
            forward(format!("{API_SERVER}:{}", api_server.port()), api_server),
            forward(format!("{PROXMOX}:8006"), proxmox),
        ];
        tokio::spawn(relay(UnixListener::bind(self.dir.join("egress")).expect("cannot listen"), proxy));

        let mut qemu = Command::new(guests.join("bin/qemu-system-x86_64"));
        qemu.args(["-accel", if has_kvm() { "kvm" } else { "tcg,tb-size=1024" }]).args(HARDWARE.split_whitespace());
        qemu.args(["-netdev", &network.join(","), "-append", &KERNEL_OPTIONS.replace('\n', " ")]);
        for disk in [disk, &self.pack_for_node(&guests, images)] {
            qemu.arg("-drive").arg(format!("file={},format=raw,if=virtio,snapshot=on", disk.display()));
        }
        for (option, file) in [
            ("-kernel", "kernel"),
            ("-initrd", "initrd"),
            ("-L", "debian/usr/share/qemu"),
            ("-L", "debian/usr/share/seabios"),
        ] {
            qemu.arg(option).arg(guests.join(file));
        }
        qemu.env("TMPDIR", &self.dir);
        lock(&self.controller_logs).push(self.dir.join("node.log"));
        Process::spawn(qemu, self.scratch.program_group(), self.dir.join("node.log"))
    }

    /// Makes the disk that `tests/node/start` reads.
    fn pack_for_node(&self, guests: &Path, images: &[PathBuf]) -> PathBuf {
        let (given, disk) = (self.dir.join("given"), self.dir.join("given.raw"));
        let pack = || {
            std::fs::create_dir(&given)?;
            for file in images.iter().chain(&["ca.crt", "proxy-ca.crt"].map(|name| self.dir.join(name))) {
                std::fs::copy(file, given.join(file.file_name().unwrap_or_default()))?;
            }
            let mut config: Value = serde_json::from_slice(&std::fs::read(&self.kubeconfig)?)?;
            let server = format!("https://{API_SERVER}:{}", self.kubernetes.addr.port());
            config["clusters"][0]["cluster"] = json!({"server": server, "certificate-authority": "/given/ca.crt"});
            std::fs::write(given.join("kubeconfig"), config.to_string())?;
            Command::new(guests.join("bin/mke2fs"))
                .args(["-q", "-t", "ext4", "-d"])
                .args([&given, &disk])
                .arg("1G")
                .output()
        };
        let packed = pack().expect("cannot make the node's second disk");
        assert!(packed.status.success(), "{packed:?}");
        disk
    }
}

/// Relays connections from a Unix socket to the proxy in the guest.
/// The API server takes a proxy without TLS only on a Unix socket, and QEMU forwards only ports.
async fn relay(socket: UnixListener, proxy: SocketAddr) {
    while let Ok((mut caller, _)) = socket.accept().await {
        tokio::spawn(
            async move { tokio::io::copy_bidirectional(&mut caller, &mut TcpStream::connect(proxy).await?).await },
        );
    }
}
