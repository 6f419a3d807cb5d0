//! Stores, databases and clusters as people have them, and commands that take many things.

use crate::support::*;
use axum::body::Bytes;
use axum::http::{Method, StatusCode, Uri};
use axum::response::IntoResponse;
use stack::sha256;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

/// An S3 with no bulk delete, which remembers for ever that a key was absent, as NFS does for a while.
#[derive(Default)]
struct Bucket {
    may_list: bool,
    objects: HashMap<String, Bytes>,
    absent: HashSet<String>,
}

impl Bucket {
    fn answer(&mut self, method: Method, key: String, body: Bytes) -> axum::response::Response {
        let tag = ("etag", "\"1\"".to_owned());
        match (method, self.objects.get(&key).filter(|_| !self.absent.contains(&key)).cloned()) {
            (Method::PUT, _) => (self.objects.insert(key, body), [tag].into_response()).1,
            (Method::DELETE, _) => (self.objects.remove(&key), StatusCode::NO_CONTENT.into_response()).1,
            (Method::POST, _) => StatusCode::NOT_IMPLEMENTED.into_response(),
            (_, None) if !self.may_list => StatusCode::FORBIDDEN.into_response(),
            (_, None) => (self.absent.insert(key), StatusCode::NOT_FOUND.into_response()).1,
            (Method::HEAD, Some(content)) => ([tag], content).into_response(),
            (_, Some(content)) => {
                let range = ("content-range", format!("bytes 0-{}/{}", content.len() - 1, content.len()));
                (StatusCode::PARTIAL_CONTENT, [tag, range], content).into_response()
            }
        }
    }
}

#[tokio::test]
async fn a_strict_and_forgetful_store_is_used_with_care() {
    let (stack, bucket) = (Stack::start(BINARY).await, Arc::new(Mutex::new(Bucket::default())));
    let (addr, served) = (stack.free_addr(), bucket.clone());
    let s3 = async move |method, uri: Uri, body| served.lock().unwrap().answer(method, uri.path().into(), body);
    let listener = tokio::net::TcpListener::bind(addr).await.unwrap();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(s3)).into_future());
    let settings = |command: &mut std::process::Command| {
        command
            .env("SANDPOOL_FILES_URL", "s3://b")
            .env("AWS_ENDPOINT", format!("http://{addr}"))
            .env("AWS_ALLOW_HTTP", "true");
        command.env("AWS_ACCESS_KEY_ID", "id").env("AWS_SECRET_ACCESS_KEY", "secret");
    };
    let mut w = World { controller: stack.install_with_access(None, settings).await.0, stack };
    w.add_pool(pool("p", 9100, 9101).with(discs())).await;
    w.prints(&["doctor", "-n", "sandpool"], 1, &["FAULT    file store", "s3:ListBucket"]).await;

    bucket.lock().unwrap().may_list = true;
    w.prints(&["upload", &w.file("used", "used"), &w.file("unused", "unused")], 0, &[]).await;
    w.add(echo_job("j", b"used")).await;
    w.succeeded("j").await;
    w.execute("UPDATE sandpool.files SET used_at = '2000-01-01'").await;
    w.controller.restart();
    let key = format!("/b/default/{}", sha256("unused"));
    until("the unused file to go", async || (!bucket.lock().unwrap().objects.contains_key(&key)).then_some(())).await;
}

#[tokio::test]
async fn status_and_why_say_when_their_figures_are_stale() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9100)).await;
    w.lease("first", "p").await;
    w.add(job("second", [timed("run", "p", 0)])).await;
    w.pool_holds("p", "Saturated").await;
    let analyst = w.user("default", "analyst").await;
    let says = async |part: &str| {
        until(part, async || w.sandpool(&["status"]).await.stdout.contains(part).then_some(())).await;
        w.sandpool(&["status"]).await.stdout + &w.prints(&["--kubeconfig", &analyst, "why", "second"], 0, &[]).await
    };
    let is_stale = async |cause: &str| {
        let printed = says(cause).await;
        assert_contains(&printed, &["These figures are stale", &format!("may be out of date: {cause}")]);
        assert!(!printed.contains("widen"), "{printed}");
    };
    assert!(!says("widen").await.contains("stale"));

    let set = async |read_only: &str| {
        let alter = format!("ALTER SYSTEM SET default_transaction_read_only = {read_only}");
        assert_eq!(w.run("psql", &[&w.database_url, "-c", &alter, "-c", "SELECT pg_reload_conf()"], "").await.code, 0);
    };
    set("on").await;
    is_stale("the controller's database is read-only").await;
    w.prints(&["doctor", "-n", "sandpool"], 1, &["FAULT    controller: the controller's database is read-only"]).await;
    until("the leader to stand down", async || w.controller.log().contains("waiting for the database").then_some(()))
        .await;
    assert!(w.controller.log().lines().count() < 50, "{}", w.controller.log());
    set("off").await;
    says("widen").await;

    w.stop_postgres().await;
    is_stale("the controller cannot reach its database").await;
    w.controller.kill();
    is_stale("the controller does not answer").await;
}

#[tokio::test]
async fn commands_that_take_many_things_do_all_that_they_can() {
    let (w, store) = World::with_bare_pool(false).await;
    let (good, absent) = (w.file("good", "good"), w.dir.join("absent").display().to_string());
    w.prints(&["upload", &absent, &good], 1, &["cannot read", &sha256("good"), "1 of 2 files"]).await;
    let method = w.file("job.json", echo_job("j", b"").to_string());
    w.prints(&["submit", &absent, &good, "-f", &method, "--wait"], 1, &["cannot read", "Succeeded", "1 of 2 files"])
        .await;

    let mut job = echo_job("j", b"good");
    job["spec"]["stages"][0]["outputs"]
        .as_array_mut()
        .unwrap()
        .push(output("zeros", "/dev/zero").with(json!({"maxBytes": 3})));
    w.add(job).await;
    w.succeeded("j").await;
    std::fs::remove_file(store.folder.join("default").join(sha256("good"))).unwrap();
    let folder = w.dir.join("out");
    w.prints(&["get", "j", "--output-dir", folder.to_str().unwrap()], 1, &["cannot download run/back", "1 other file"])
        .await;
    assert_eq!(std::fs::read(folder.join("run/zeros")).unwrap(), [0; 3]);
    w.prints(&["get", "j", "--zip", "--output-dir", folder.to_str().unwrap()], 1, &["run/back", "other files are in"])
        .await;
    assert_contains(
        &String::from_utf8_lossy(&std::fs::read(folder.join("j.zip")).unwrap()),
        &["cannot download run/back"],
    );

    store.take_away();
    let refused = w.sandpool(&["upload", &absent, &w.file("first", "1"), &w.file("second", "2")]).await;
    assert!(refused.stderr.contains("first: giving up") && !refused.stderr.contains("second"), "{refused:?}");
}

#[tokio::test]
async fn the_chart_serves_only_ready_pods_and_on_the_ports_that_gke_allows() {
    let stack = Stack::start(BINARY).await;
    let render = async |ports| stack.run("helm", &["template", "sandpool", CHART, "--set", ports], "").await;
    let chart = render("controller.ports.webhook=443,controller.ports.access=10250").await.stdout;
    let low_port = r#"{"name":"net.ipv4.ip_unprivileged_port_start","value":"443"}"#;
    assert_contains(
        &chart,
        &["0.0.0.0:443", "0.0.0.0:10250", "webhook, containerPort: 443}", "access, containerPort: 10250}", low_port],
    );
    assert!(
        !chart.contains("publishNotReadyAddresses")
            && !render("controller.ports.access=10250").await.stdout.contains("sysctls")
    );
    assert_contains(&render("controller.ports.access=9443").await.stderr, &["must differ"]);
}
