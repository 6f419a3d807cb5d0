//! The access API: what it takes, whom it refuses, and what it must never block.

use crate::support::*;
use stack::{ACCESS, sha256};

async fn refuses_bad_uploads(s3: bool) {
    let stack = Stack::start(BINARY).await;
    let store = if s3 { stack.s3_store().await } else { stack.folder_store() };
    let (controller, _) =
        stack.install_with_access(Some(&store), |command| _ = command.env("SANDPOOL_MAX_FILE_BYTES", "20000000")).await;
    let w = World { controller, stack };
    let content = random_bytes(12 << 20);
    let path = format!("/namespaces/default/files/{}/proxy", sha256(&content));
    assert_contains(
        &w.access("PUT", &path, content[1..].into()).await.unwrap_err(),
        &["400", &sha256(&content[1..]), "nothing was stored"],
    );

    let mut put = w.command("kubectl");
    let mut put = put
        .args(["replace", "--raw", &format!("{ACCESS}{path}"), "-f", "-"])
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    tokio::io::AsyncWriteExt::write_all(put.stdin.as_mut().unwrap(), &content[..11 << 20]).await.unwrap();
    put.kill().await.unwrap();
    assert_contains(&w.access("GET", &path, Vec::new()).await.unwrap_err(), &["404", "no such file"]);
    if !s3 {
        until("the part to go", async || {
            store.folder.join("_parts").read_dir().unwrap().next().is_none().then_some(())
        })
        .await;
        assert!(!store.folder.join("default").exists());
    }

    w.prints(&["upload", &w.file("large", vec![0; 20_000_001])], 1, &["larger than the limit of 20000000 bytes"]).await;
    for content in [&content[..], &[]] {
        assert!(w.download("default", &w.upload("default", content).await.unwrap()).await.unwrap() == content);
    }
    for (range, code, part) in [
        ("bytes=5-9", 206, &content[5..10]),
        ("bytes=-3", 206, &content[content.len() - 3..]),
        ("bytes=99999999-", 416, b"{"),
    ] {
        let request =
            hyper::Request::get(format!("{ACCESS}{path}")).header("range", range).body(Vec::new().into()).unwrap();
        let response = w.kube.send(request).await.unwrap();
        assert_eq!(response.status(), code);
        assert!(response.into_body().collect_bytes().await.unwrap().starts_with(part));
    }
}

#[tokio::test]
async fn a_folder_stores_only_whole_files_of_the_right_hash() {
    refuses_bad_uploads(false).await;
}

#[tokio::test]
async fn s3_stores_only_whole_files_of_the_right_hash() {
    refuses_bad_uploads(true).await;
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_gibibyte_passes_in_little_memory() {
    let (w, _store) = World::with_store(true).await;
    let (small, large) = (w.file("small", "x"), w.file("large", ""));
    std::fs::File::options().write(true).open(&large).unwrap().set_len(1 << 30).unwrap();
    let client_peak = async |arguments: &[&str]| {
        let measure = "import resource, subprocess, sys\nsubprocess.run(sys.argv[1:], check=True)\nprint(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)";
        let output = w
            .command("python3")
            .args(["-c", measure, BINARY])
            .args(arguments)
            .current_dir(&w.dir)
            .output()
            .await
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        let printed = String::from_utf8(output.stdout).unwrap();
        (printed.lines().last().unwrap().parse::<u64>().unwrap(), printed)
    };
    let (idle_client, _) = client_peak(&["upload", &small]).await;
    let idle_controller = peak_mib(w.controller.pid());
    let (uploading, printed) = client_peak(&["upload", &large]).await;

    w.add(job("j", [timed("run", "nowhere", 0)]).with(json!({"queueTimeoutSeconds": 1}))).await;
    w.finished("j").await;
    let file = json!({"name": "large", "sha256": printed[..64], "bytes": 1 << 30, "truncated": false});
    let status = kube::api::Patch::Merge(json!({"status": {"stages": [{"name": "run", "files": [file]}]}}));
    w.jobs("default").patch_status("j", &Default::default(), &status).await.unwrap();
    let (downloading, _) = client_peak(&["get", "j", "large"]).await;

    let added = [
        uploading.saturating_sub(idle_client),
        downloading.saturating_sub(idle_client),
        peak_mib(w.controller.pid()) - idle_controller,
    ];
    println!("MiB added to the uploader, the downloader and the controller: {added:?}");
    assert!(
        added.iter().all(|added| *added < 64) && w.dir.join("run/large").metadata().unwrap().len() == 1 << 30,
        "{added:?}"
    );
}

#[tokio::test]
async fn only_a_namespaces_own_analysts_get_its_files_and_only_through_the_api_server() {
    let stack = Stack::start_own(BINARY).await;
    let store = stack.folder_store();
    let (controller, addr) = stack.install_with_access(Some(&store), |_| ()).await;
    let w = World { controller, stack };
    w.add_namespace("lab").await;
    w.add_namespace("other").await;
    let secret = w.upload("lab", b"secret").await.unwrap();
    let path = |namespace: &str| format!("{ACCESS}/namespaces/{namespace}/files/{secret}/proxy");
    let (own, stranger) = (w.user("lab", "analyst").await, w.user("other", "analyst").await);
    for (kubeconfig, path, answer) in [
        (&own, path("lab"), "secret"),
        (&stranger, path("lab"), "Forbidden"),
        (&stranger, path("other"), "no such file"),
        (
            &stranger,
            format!("{}/%2E%2E/%2E%2E/%2E%2E/%2E%2E/lab/files/{secret}/proxy", path("other")),
            "Error from server",
        ),
        (
            &stranger,
            format!("{ACCESS}/namespaces/other/files/..%2F..%2Flab%2Ffiles%2F{secret}/proxy"),
            "Error from server",
        ),
        (&w.user("lab", "view").await, path("lab"), "Forbidden"),
        (&w.user("lab", "edit").await, path("lab"), "Forbidden"),
        (&w.user("lab", "worker").await, path("lab"), "Forbidden"),
    ] {
        let output = w.run("kubectl", &["--kubeconfig", kubeconfig, "get", "--raw", &path], "").await;
        assert_contains(&(output.stdout + &output.stderr), &[answer]);
    }

    let call_directly = async |name: Option<&str>| {
        let mut client = reqwest::Client::builder()
            .no_proxy()
            .tls_danger_accept_invalid_certs(true)
            .timeout(Duration::from_secs(30));
        if let Some(name) = name {
            let pem = ["crt", "key"]
                .map(|kind| std::fs::read(w.kubeconfig.with_file_name(format!("{name}.{kind}"))).unwrap());
            client = client.identity(reqwest::Identity::from_pem(&pem.concat()).unwrap());
        }
        let response = client.build().unwrap().get(format!("https://{addr}{}", path("lab"))).send().await;
        response.ok().map(|response| response.status().as_u16())
    };
    for (certificate, status) in
        [(None, None), (Some("apiserver"), None), (Some("impostor"), None), (Some("proxy"), Some(200))]
    {
        assert_eq!(call_directly(certificate).await, status, "{certificate:?}");
    }

    w.start_controller_manager().await;
    w.stop_postgres().await;
    let mut w = w;
    w.controller.restart();
    w.access_available().await;
    assert_contains(&w.access_once("GET", "/leaserecords", Vec::new()).await.unwrap_err(), &["503", "database"]);
    w.kubectl(&["delete", "namespace", "other"]).await;
}

#[tokio::test]
async fn history_size_status_and_release_need_no_database_url() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9103)).await;
    w.add_namespace("lab").await;
    w.run_job("lab/theirs", "p").await;
    w.execute(
        "INSERT INTO sandpool.lease_history (lease_id, vmid, pool, guest_type, namespace, reason, granted_at, ended_at)
         SELECT gen_random_uuid(), 9100 + n % 4, 'p', 'p', 'default', 'Succeeded', at, at + '1 s'
         FROM generate_series(0, 1203) n, LATERAL (SELECT now() - (1 + n / 4) * interval '1 minute' AS at) t",
    )
    .await;
    let count = async |arguments: &[&str]| {
        serde_json::from_str::<Vec<Value>>(&w.prints(&[&["history", "-o", "json"], arguments].concat(), 0, &[]).await)
            .unwrap()
            .len()
    };
    assert_eq!(
        [
            count(&["--limit", "5000"]).await,
            count(&["-n", "lab"]).await,
            count(&["--since", "150s", "-n", "default"]).await
        ],
        [1205, 1, 8]
    );
    let viewer = w.user("lab", "view").await;
    w.prints(&["history", "--kubeconfig", &viewer], 1, &["with -n"]).await;
    w.prints(&["history", "--kubeconfig", &viewer, "-n", "lab"], 0, &["lab/theirs/run"]).await;
    let widened = w.access("GET", "/namespaces/lab/leaserecords?namespace=default", Vec::new()).await.unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&widened).unwrap()["items"].as_array().unwrap().len(), 1);
    assert_contains(&w.kubectl(&["get", "leaserecords", "-n", "lab"]).await, &["9100-"]);
    w.prints(&["size", "p", "--sizes", "77"], 0, &["replaying 1205 leases", "\n77 "]).await;
    w.prints(&["size", "q"], 1, &["the pools are p"]).await;

    let sandgnat =
        stack::sandgnat::Worker { db: w.db.clone(), vmids: 9102..=9102, guest_type: "p", window_seconds: 600 };
    let analysis = sandgnat.submit().await.unwrap();
    assert_eq!(sandgnat.acquire(analysis).await.unwrap(), Some(9102));
    w.prints(&["status", "p"], 0, &["9102", &analysis.to_string(), "sql"]).await;
    w.prints(
        &["release", "--vmid", "9102", "--dry-run"],
        0,
        &["This would end 1 lease taken through SQL, whose VMs stay."],
    )
    .await;
    w.prints(&["release", "--vmid", "9102", "--yes"], 0, &["vmid 9102: released"]).await;
    assert!(!sandgnat.heartbeat(9102, analysis).await.unwrap());
}
