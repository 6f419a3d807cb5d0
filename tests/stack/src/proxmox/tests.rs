use std::sync::Arc;
use std::time::Duration;

use reqwest::{Certificate, Client, Method};
use serde_json::{Value, json};

use super::*;

const CLONE: &str = "/nodes/a/qemu/9000/clone";

struct Api {
    pve: Proxmox,
    client: Client,
}

impl Api {
    async fn new() -> Self {
        let pve = Proxmox::start(&[("a", 8192), ("b", 8192)]).await.unwrap();
        pve.add(Guest::template(9000, "a"));
        let ca = Certificate::from_pem(pve.ca_pem().as_bytes()).unwrap();
        let client = Client::builder().no_proxy().tls_certs_only([ca]).build().unwrap();
        Self { pve, client }
    }

    async fn send(&self, method: Method, url: String, form: &str) -> reqwest::Result<(u16, Value)> {
        let token = format!("PVEAPIToken={TOKEN_ID}={TOKEN_SECRET}");
        let request = self.client.request(method, url).header("authorization", token);
        let response = request.body(form.to_owned()).send().await?;
        let status = response.status().as_u16();
        Ok((status, serde_json::from_slice(&response.bytes().await?).unwrap_or_default()))
    }

    fn url(&self, path: &str) -> String {
        format!("{}/api2/json{path}", self.pve.url())
    }

    async fn call(&self, method: Method, path: &str, form: &str) -> (u16, Value) {
        self.send(method, self.url(path), form).await.unwrap()
    }

    async fn get(&self, path: &str) -> (u16, Value) {
        self.call(Method::GET, path, "").await
    }

    /// Runs a task on node `a` and returns its exit status.
    async fn task(&self, method: Method, path: &str, form: &str) -> String {
        let (status, reply) = self.call(method, path, form).await;
        assert_eq!(status, 200, "{reply}");
        let path = format!("/nodes/a/tasks/{}/status", reply["data"].as_str().unwrap());
        loop {
            if let Some(exit) = self.get(&path).await.1["data"]["exitstatus"].as_str() {
                return exit.into();
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

#[tokio::test]
async fn a_clone_inherits_protection_and_its_life_is_recorded() {
    let api = Api::new().await;
    let vm = "/nodes/a/qemu/100";
    api.pve.set_config(9000, "protection", Some("1"));
    assert_eq!(api.task(Method::POST, CLONE, "newid=100&description=a%3Db=cut").await, "OK");
    let (_, refusal) = api.call(Method::DELETE, vm, "").await;
    assert_eq!(refusal["message"], "can't remove VM 100 - protection mode enabled\n");

    let path = format!("{vm}/config");
    let (_, config) = api.get(&path).await;
    let form = format!("delete=protection&digest={}", config["data"]["digest"].as_str().unwrap());
    assert_eq!(api.call(Method::PUT, &path, &form).await.0, 200);
    assert_eq!(api.call(Method::PUT, &path, &form).await.0, 500);
    assert_eq!(api.task(Method::POST, &format!("{vm}/status/start"), "").await, "OK");
    assert_eq!(api.task(Method::POST, &format!("{vm}/status/stop"), "").await, "OK");
    api.pve.inject(Call::Destroy, Fault::LeakDisk, 1);
    assert_eq!(api.task(Method::DELETE, vm, "").await, "WARNINGS: 1");

    use Action::*;
    let life: Vec<_> = api.pve.record().into_iter().filter(|e| e.vmid == 100).collect();
    let actions: Vec<_> = life.iter().map(|entry| entry.action).collect();
    assert_eq!(actions, [Created, Configured, Configured, Started, Stopped, Destroyed]);
    assert_eq!(life[5].description, "a=b");
    assert_eq!(api.pve.peak_memory("a"), 1024);
}

#[tokio::test]
async fn a_clone_onto_a_container_fails_only_in_its_task() {
    let api = Api::new().await;
    api.pve.add(Guest::container(100, "a"));
    assert!(api.task(Method::POST, CLONE, "newid=100").await.ends_with("File exists"));
    assert!(api.pve.clones().is_empty());
}

#[tokio::test]
async fn a_failed_clone_cleans_up_but_a_killed_one_leaves_a_stub_that_a_pool_token_cannot_see() {
    let api = Api::new().await;
    api.pve.configure(|s| s.token_pool = Some("lab".into()));
    api.pve.inject(Call::Clone, Fault::StorageLockTimeout, 1);
    api.pve.inject(Call::Clone, Fault::StuckLock, 1);
    assert_eq!(api.call(Method::POST, CLONE, "newid=100").await.0, 403);
    let form = "newid=100&pool=lab";
    assert!(api.task(Method::POST, CLONE, form).await.ends_with("got lock request timeout"));
    assert_eq!(api.get("/cluster/nextid?vmid=100").await.0, 200);
    assert_eq!(api.task(Method::POST, CLONE, form).await, "unexpected status");
    assert_eq!(api.get("/nodes/a/qemu/100/config").await.0, 403);
    assert_eq!(api.get("/cluster/nextid?vmid=100").await.0, 400);
}

#[tokio::test]
async fn a_reused_vmid_shows_its_predecessor_until_the_next_sample() {
    let api = Api::new().await;
    api.pve.add(Guest::vm(100, "a").with("name", "old"));
    api.pve.configure(|s| s.inventory_lag = Duration::ZERO);
    api.get("/cluster/resources").await;
    api.pve.configure(|s| s.inventory_lag = Duration::from_secs(3600));
    api.pve.remove(100);
    api.pve.add(Guest::vm(100, "b").with("name", "new"));
    api.pve.add(Guest::vm(101, "b"));
    let rows = &api.get("/cluster/resources?type=vm").await.1["data"];
    assert_eq!((&rows[0]["name"], &rows[0]["node"]), (&json!("old"), &json!("b")));
    assert_eq!(rows[1]["status"], "unknown");
}

#[tokio::test]
async fn sloppy_requests_are_refused() {
    let api = Api::new().await;
    for (form, field) in [("newid=100&full=true", "full"), ("newid=100&description=a;b", "b")] {
        let (status, reply) = api.call(Method::POST, CLONE, form).await;
        assert!(status == 400 && reply["errors"][field].is_string(), "{reply}");
    }
    assert_eq!(api.call(Method::DELETE, "/nodes/a/qemu/9000", "purge=1").await.0, 501);
    let response = api.client.get(api.url("/version")).send().await.unwrap();
    let reason = response.extensions().get::<hyper::ext::ReasonPhrase>().unwrap();
    assert_eq!(reason.as_bytes(), b"Authentication failed!");
    assert_eq!(response.headers()["connection"], "close");
}

#[tokio::test]
async fn a_command_result_is_latin_1_and_can_be_read_once() {
    let api = Api::new().await;
    api.pve.add(Guest::vm(100, "a"));
    let exec = "/nodes/a/qemu/100/agent/exec";
    let (_, reply) = api.call(Method::POST, exec, "command=hex&command=c3a9").await;
    let path = format!("{exec}-status?pid={}", reply["data"]["pid"]);
    let expected = json!({"exited": 1, "exitcode": 0, "out-data": "\u{c3}\u{a9}", "out-truncated": 0});
    assert_eq!(api.get(&path).await.1["data"], expected);
    assert_eq!(api.get(&path).await.0, 500);
}

#[tokio::test]
async fn a_fourth_call_to_a_silent_agent_waits_for_a_worker() {
    let api = Api::new().await;
    let timeout = Duration::from_millis(200);
    api.pve.configure(|s| s.agent_timeout = timeout);
    api.pve.add(Guest::vm(100, "a"));
    api.pve.silence_agent(100);
    let began = std::time::Instant::now();
    let pings = (0..4).map(|_| api.call(Method::POST, "/nodes/a/qemu/100/agent/ping", ""));
    assert!(futures::future::join_all(pings).await.iter().all(|reply| reply.0 == 500));
    assert!(began.elapsed() >= timeout * 2);
}

#[tokio::test]
async fn a_down_node_refuses_connections_and_returns_with_its_guests_stopped() {
    let api = Api::new().await;
    api.pve.add(Guest::vm(100, "b"));
    let path = "/nodes/b/qemu/100/status/current";
    let direct = format!("{}/api2/json{path}", api.pve.url_of("b"));
    api.pve.set_node_up("b", false);
    assert!(api.send(Method::GET, direct.clone(), "").await.unwrap_err().is_connect());
    assert_eq!(api.get(path).await.0, 595);
    api.pve.set_node_up("b", true);
    assert_eq!(api.send(Method::GET, direct, "").await.unwrap().1["data"]["status"], "stopped");
}

#[tokio::test]
async fn a_dropped_request_has_run_only_if_dropped_afterwards() {
    let api = Api::new().await;
    for (drop_at, ran) in [(Moment::Before, false), (Moment::After, true)] {
        api.pve.set_observer(Some(Arc::new(
            move |_, _, moment| {
                if moment == drop_at { Verdict::Drop } else { Verdict::Proceed }
            },
        )));
        let url = api.url("/nodes/a/qemu/9000/config");
        assert!(api.send(Method::PUT, url, "onboot=1").await.is_err());
        assert_eq!(api.pve.guest(9000).unwrap().config.contains_key("onboot"), ran);
    }
}

#[tokio::test]
async fn an_agents_error_that_is_not_latin_1_breaks_the_pipe() {
    let api = Api::new().await;
    api.pve.add(Guest::vm(100, "a"));
    let (missing, unreadable) = tokio::join!(
        api.call(Method::POST, "/nodes/a/qemu/100/agent/exec", "command=/no/such"),
        api.get("/nodes/a/qemu/100/agent/file-read?file=/%C4%80"),
    );
    assert_eq!([missing, unreadable], [(596, Value::Null), (596, Value::Null)]);
    assert_eq!(api.get("/nodes/a/qemu/100/agent/file-read?file=/nope").await.0, 500);
}

#[tokio::test]
async fn a_command_that_is_not_ascii_silences_the_agent_for_good() {
    let api = Api::new().await;
    api.pve.add(Guest::vm(100, "a"));
    let (_, reply) = api.call(Method::POST, "/nodes/a/qemu/100/agent/exec", "command=echo&command=%C3%A9%C3%A9").await;
    assert_eq!(reply["message"], "VM 100 qga command 'guest-exec' failed - got timeout\n");
    let (_, reply) = api.call(Method::POST, "/nodes/a/qemu/100/agent/ping", "").await;
    assert_eq!(reply["message"], "QEMU guest agent is not running\n");
}

#[tokio::test]
async fn a_refused_upload_leaves_its_body_and_a_forbidden_one_is_no_403() {
    let api = Api::new().await;
    let upload = async |storage: &str| {
        let form = "--b\r\nContent-Disposition: form-data; name=\"filename\"; filename=\"a.iso\"\r\n\r\nx\r\n--b--\r\n";
        let request = api.client.post(api.url(&format!("/nodes/a/storage/{storage}/upload"))).body(form);
        let request = request.header("authorization", format!("PVEAPIToken={TOKEN_ID}={TOKEN_SECRET}"));
        let response = request.header("content-type", "multipart/form-data; boundary=b").send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };
    assert_eq!(api.get("/nodes/a/storage/noiso/content?content=iso").await, (200, json!({"data": []})));
    assert!(upload("noiso").await.1.contains("does not support 'iso' content"));
    api.pve.configure(|s| s.denied = vec!["Datastore.AllocateTemplate".into()]);
    assert_eq!((upload("discs").await, api.pve.abandoned_uploads()), ((400, "bad request".into()), 1));
}

#[tokio::test]
async fn only_the_log_says_why_a_start_failed() {
    let api = Api::new().await;
    api.pve.add(Guest { running: false, ..Guest::vm(100, "a").with("net0", "virtio,bridge=vmbr9,tag=66") });
    let (_, started) = api.call(Method::POST, "/nodes/a/qemu/100/status/start", "").await;
    assert_eq!(
        api.task(Method::POST, "/nodes/a/qemu/100/status/start", "").await,
        "start failed: QEMU exited with code 1"
    );
    let (_, log) = api.get(&format!("/nodes/a/tasks/{}/log", started["data"].as_str().unwrap())).await;
    assert_eq!(log["data"][0]["t"], "no physical interface on bridge 'vmbr9'");
}

#[tokio::test]
async fn on_9_a_start_just_after_a_stop_has_its_lock_taken() {
    for (version, is_stalled) in [(8, false), (9, true)] {
        let api = Api::new().await;
        api.pve.configure(|s| (s.version, s.cleanup_time) = (version, Duration::from_secs(60)));
        api.pve.add(Guest::vm(100, "a"));
        api.pve.power_off(100);
        assert_eq!(api.task(Method::POST, "/nodes/a/qemu/100/status/start", "").await, "OK");
        assert_eq!(api.pve.cluster.lock_vm("a", 100, Duration::from_millis(50)).await.is_err(), is_stalled);
    }
}

#[tokio::test]
async fn a_clone_needs_a_privilege_for_each_disk_card_and_mapping() {
    let api = Api::new().await;
    for (key, value) in
        [("virtio1", "other:base-9000-disk-1"), ("cpu", "custom-stealth"), ("net1", "virtio,bridge=vmbr8,tag=7")]
    {
        api.pve.set_config(9000, key, Some(value));
    }
    let grant = |path: &str, privilege: &str| {
        let grant = Grant { path: path.into(), privileges: vec![privilege.into()], propagates: true };
        api.pve.configure(|s| s.grants.push(grant));
    };
    grant("/vms/9000", "VM.Clone");
    grant("/pool/sandpool", "VM.Allocate");
    assert_eq!(api.call(Method::POST, CLONE, "newid=100").await.1["message"], "Permission check failed\n");
    for (path, privilege) in [
        ("/mapping/cpu/stealth", "Mapping.Use"),
        ("/sdn/zones/localnetwork/vmbr9", "SDN.Use"),
        ("/sdn/zones/localnetwork/vmbr8/7", "SDN.Use"),
        ("/storage/ceph", "Datastore.AllocateSpace"),
        ("/storage/other", "Datastore.AllocateSpace"),
    ] {
        let (_, refusal) = api.call(Method::POST, CLONE, "newid=100&pool=sandpool").await;
        assert_eq!(refusal["message"], format!("Permission check failed ({path}, {privilege})\n"));
        grant(path, privilege);
    }
    assert_eq!(api.task(Method::POST, CLONE, "newid=100&pool=sandpool").await, "OK");
}

#[tokio::test]
async fn only_a_vlan_aware_bridge_takes_trunks() {
    let api = Api::new().await;
    api.pve.add(Guest::vm(100, "a"));
    for (bridge, status) in [("vmbr9", 400), ("vmbr8", 200)] {
        let card = format!("net0=virtio%3DBC:24:11:00:00:01,bridge%3D{bridge},trunks%3D2");
        assert_eq!(api.call(Method::PUT, "/nodes/a/qemu/100/config", &card).await.0, status);
    }
}
