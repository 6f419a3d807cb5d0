//! The access API's registration, and the file stores behind it.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::network::claim_ports;
use crate::process::Process;
use crate::scratch::secret;
use crate::{Controller, NAMESPACE, Stack, until};

pub const ACCESS: &str = "/apis/access.sandpool.dev/v1alpha1";
const API_SERVICE: &str = "v1alpha1.access.sandpool.dev";

/// A folder, or a bucket on a real S3 server.
pub struct FileStore {
    /// The environment variables that a controller needs to use this file store.
    pub variables: Vec<(&'static str, String)>,
    pub folder: PathBuf,
    server: Option<Process>,
    claim: Option<TcpListener>,
}

impl FileStore {
    /// Makes the file store unusable, without losing its files.
    pub fn take_away(&self) {
        match &self.server {
            Some(server) => server.kill(),
            None => {
                std::fs::write(self.folder.with_extension("away"), "").expect("cannot block the store");
                self.swap();
            }
        }
    }

    pub fn bring_back(&self) {
        match &self.server {
            Some(server) => server.restart(),
            None => self.swap(),
        }
    }

    /// Exchanges the folder and a plain file in one step, so that it never looks merely empty.
    fn swap(&self) {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        let away = self.folder.with_extension("away");
        renameat_with(CWD, &self.folder, CWD, away, RenameFlags::EXCHANGE).expect("cannot move the store");
    }
}

impl Drop for FileStore {
    fn drop(&mut self) {
        self.server.take();
        let Some(first) = self.claim.as_ref().and_then(|claim| claim.local_addr().ok()) else { return };
        for (part, offset) in ["master", "volume", "filer", "s3"].into_iter().zip(10_001..) {
            let _ = std::fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{}.sock", first.port() + offset));
        }
    }
}

impl Stack {
    pub fn folder_store(&self) -> FileStore {
        let folder = self.dir.join("files");
        std::fs::create_dir(&folder).expect("cannot create the store");
        FileStore {
            variables: vec![("SANDPOOL_FILES_URL", format!("file://{}", folder.display()))],
            folder,
            server: None,
            claim: None,
        }
    }

    /// Starts SeaweedFS, a real S3 server, and returns a file store in one of its buckets.
    pub async fn s3_store(&self) -> FileStore {
        // SeaweedFS names sockets in /tmp after its ports, so those must differ even from another stack's.
        let (claim, ports) = claim_ports();
        let [master, volume, filer, s3] = ports.map(|port| SocketAddr::new(self.free_addr().ip(), port));
        let folder = self.folder_store().folder.clone();
        let keys = [("AWS_ACCESS_KEY_ID", "sandpool".to_owned()), ("AWS_SECRET_ACCESS_KEY", secret())];
        let mut command = Command::new("weed");
        command.current_dir(&folder).envs(keys.clone());
        command.args("server -dir=. -s3 -s3.port.iceberg=0 -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=30".split(' '));
        command.args([
            "-volume.minFreeSpace=0",
            "-master.raftHashicorp",
            "-filer.localSocket=filer.sock",
            "-s3.localSocket=s3.sock",
        ]);
        command.args(["ip", "ip.bind"].map(|flag| format!("-{flag}={}", s3.ip())));
        let ports = [("master", master), ("volume", volume), ("filer", filer), ("s3", s3)];
        command.args(ports.map(|(part, addr)| format!("-{part}.port={}", addr.port())));
        crate::process::lock(&self.controller_logs).push(self.dir.join("weed.log"));
        let server = Process::spawn(command, self.scratch.program_group(), self.dir.join("weed.log"));
        let http =
            reqwest::Client::builder().no_proxy().tls_certs_only([]).build().expect("cannot make an HTTP client");
        let has_bucket = async || {
            let first_file = http.put(format!("http://{filer}/buckets/evidence/first")).body("x").send().await.ok()?;
            first_file.error_for_status().ok().and(http.get(format!("http://{s3}/healthz")).send().await.ok())
        };
        server.until("a bucket", has_bucket).await;
        let place = [
            ("SANDPOOL_FILES_URL", "s3://evidence/lab".into()),
            ("AWS_ENDPOINT", format!("http://{s3}")),
            ("AWS_ALLOW_HTTP", "true".into()),
        ];
        FileStore { variables: [&keys[..], &place].concat(), folder, server: Some(server), claim: Some(claim) }
    }

    /// Like [`install_with`](Self::install_with), with the access API. Also returns where that is served.
    pub async fn install_with_access(
        &self,
        store: Option<&FileStore>,
        adjust: impl FnOnce(&mut Command),
    ) -> (Controller, SocketAddr) {
        let installed = self.install_with_access_unchecked(store, adjust).await;
        self.access_available().await;
        installed
    }

    /// Like [`install_with_access`](Self::install_with_access), but does not wait for the access API, which the program
    /// may not serve.
    pub async fn install_with_access_unchecked(
        &self,
        store: Option<&FileStore>,
        adjust: impl FnOnce(&mut Command),
    ) -> (Controller, SocketAddr) {
        let addr = self.free_addr();
        self.register_api("access.sandpool.dev", "sandpool-access", addr, None).await;
        let controller = self.install_with(|command| {
            command.env("SANDPOOL_API_SERVICE", API_SERVICE).env("SANDPOOL_API_ADDR", addr.to_string());
            adjust(command.envs(store.iter().flat_map(|store| store.variables.clone())));
        });
        (controller.await, addr)
    }

    /// Has the API server pass the requests for `v1alpha1` of a group to `addr`, which it calls `SERVICE.sandpool.svc`.
    pub async fn register_api(&self, group: &str, service: &str, addr: SocketAddr, ca: Option<&str>) {
        let service = json!({"name": service, "namespace": NAMESPACE});
        let (mut reference, place) = (service.clone(), json!({"type": "ExternalName", "externalName": addr.ip()}));
        reference["port"] = addr.port().into();
        let spec = json!({
            "group": group, "version": "v1alpha1", "groupPriorityMinimum": 100, "versionPriority": 100,
            "service": reference, "caBundle": ca.map(|ca| BASE64_STANDARD.encode(ca)),
        });
        let metadata = json!({"name": format!("v1alpha1.{group}")});
        for object in [
            json!({"apiVersion": "v1", "kind": "Service", "metadata": service, "spec": place}),
            json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": metadata, "spec": spec}),
        ] {
            self.create(object).await.expect("cannot register an API");
        }
    }

    pub async fn access_available(&self) {
        until("the access API", async || self.access("GET", "", Vec::new()).await.ok()).await;
    }

    /// Sends a request to the access API, with every right. A refusal gives its code and message.
    pub async fn access(&self, method: &str, path: &str, body: Vec<u8>) -> Result<Vec<u8>, String> {
        ask(&self.kube, method, path, body).await
    }

    /// Like [`access`](Self::access), but with no retries, for when a 503 is expected.
    /// The usual client would try again for minutes.
    pub async fn access_once(&self, method: &str, path: &str, body: Vec<u8>) -> Result<Vec<u8>, String> {
        let mut config = crate::kubernetes::client_config(&self.kubeconfig).await.expect("a valid kubeconfig");
        config.default_retry = false;
        ask(&config.try_into().expect("a valid kubeconfig"), method, path, body).await
    }

    /// Uploads a file through the access API, and returns its SHA-256.
    pub async fn upload(&self, namespace: &str, content: &[u8]) -> Result<String, String> {
        let sha256 = crate::sha256(content);
        self.access("PUT", &format!("/namespaces/{namespace}/files/{sha256}/proxy"), content.into())
            .await
            .map(|_| sha256)
    }

    pub async fn download(&self, namespace: &str, sha256: &str) -> Result<Vec<u8>, String> {
        self.access("GET", &format!("/namespaces/{namespace}/files/{sha256}/proxy"), Vec::new()).await
    }
}

async fn ask(kube: &kube::Client, method: &str, path: &str, body: Vec<u8>) -> Result<Vec<u8>, String> {
    let request = hyper::Request::builder().method(method).uri(format!("{ACCESS}{path}")).body(body.into());
    let response = kube.send(request.expect("a valid request")).await.map_err(|error| error.to_string())?;
    let (status, body) =
        (response.status(), response.into_body().collect_bytes().await.map_err(|error| error.to_string())?);
    if status.is_success() {
        Ok(body.into())
    } else {
        Err(format!("{} {}", status.as_u16(), String::from_utf8_lossy(&body)))
    }
}
