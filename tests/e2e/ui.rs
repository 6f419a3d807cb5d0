//! `sandpool ui`, in Chromium. Pictures of the pages are left in `target/tmp`.

use crate::support::*;
use stack::{Browser, Ui};

pub const MARKUP: &str = "<img src=x onerror=document.title='run'><b>bold";

pub async fn open(w: &World) -> (Ui, Browser) {
    let ui = w.ui(&w.kubeconfig).await;
    let browser = w.browser(&ui).await;
    (ui, browser)
}

pub async fn save_screenshots(browser: &Browser, page: &str) {
    browser.save_screenshots(&format!("{}/{page}", env!("CARGO_TARGET_TMPDIR"))).await;
    assert_eq!(browser.errors().await, [""; 0]);
}

pub fn profile(name: &str, stages: Value) -> Value {
    let spec = json!({"description": "Runs the file, and keeps its report", "stages": stages});
    json!({"apiVersion": "sandpool.dev/v1alpha1", "kind": "AnalysisProfile", "metadata": {"name": name}, "spec": spec})
}

#[tokio::test]
async fn the_fleet_is_live_jobs_are_found_and_each_action_asks_first() {
    let (w, _store) = World::with_store(false).await;
    let (_ui, browser) = open(&w).await;
    browser.shows(&["No pools yet"]).await;
    w.proxmox.add(Guest::vm(9111, "pve2"));
    let nodes = json!([{"name": "pve1"}, {"name": "pve2"}]);
    w.add_pool(
        pool("windows", 9100, 9123)
            .with(json!({"warm": 3, "holds": {}, "nodes": nodes, "sharing": {"default": {"max": 5}}})),
    )
    .await;
    w.add_pool(pool("linux", 9200, 9499).with(json!({"warm": 8}))).await;
    w.add_namespace("red-team").await;
    w.add(profile("triage", json!([timed("run", "linux", 0).with(json!({"inputs": [{"sample": true}]}))]))).await;
    for name in ["a", "b", "c", "d", "e", "red-team/f", "red-team/g"] {
        w.lease(name, "windows").await;
    }
    let sample = json!({"sample": {"name": "Invoice.exe", "sha256": stack::sha256("x")}});
    w.add(job("late", [worker("work", "windows")]).with(sample)).await;
    browser.shows(&["7 leased", "3 warm", "8 warm", "1 blocked", "9111", "red-team\t2\t0\t5\t1"]).await;

    browser.go("/jobs").await;
    browser.shows(&["1–8 of 8", "guest.discStorage"]).await;
    save_screenshots(&browser, "jobs").await;
    browser.type_into("//input[@name='text']", "invoice").await;
    browser.shows(&["1–1 of 1", "QuotaReached"]).await;
    assert_eq!(browser.run("return location.search").await, "?text=invoice");
    for (query, found) in [
        (&*format!("text={:.8}", stack::sha256("x")), "of 1"),
        ("phase=Running", "of 7"),
        ("namespace=red-team", "of 2"),
        ("text=none", "No job here matches"),
    ] {
        browser.go(&format!("/jobs?{query}")).await;
        browser.shows(&[found]).await;
    }

    browser.go("/jobs/default/late").await;
    browser.shows(&["QuotaReached", "Place 1 of 1", "5 of at most 5"]).await;
    browser.click("Cancel job").await;
    browser.shows(&["The job fails"]).await;
    save_screenshots(&browser, "question").await;
    browser.click("Back").await;
    assert_eq!(w.job("late").await["metadata"]["annotations"], Value::Null);

    browser.go("/jobs/default/a").await;
    for _ in ["ask", "confirm"] {
        browser.click("Hold VM").await;
    }
    until("the hold", async || w.job("a").await["metadata"]["annotations"].get("hold.sandpool.dev/work").cloned())
        .await;
    w.release("a").await;
    browser.go("/").await;
    browser.shows(&["1 held", "6 leased"]).await;
    save_screenshots(&browser, "fleet").await;
    for (job, action, outcome) in [
        ("late", "Cancel job", "LeaseReleased"),
        ("a", "Release VM", "is gone"),
        ("b", "Cancel job", "released by hand (admin)"),
    ] {
        browser.go(&format!("/jobs/default/{job}")).await;
        for _ in ["ask", "confirm"] {
            browser.click(action).await;
        }
        browser.shows(&[outcome]).await;
    }
    w.pool_status("windows", |status| status["held"] == 0 && status["leased"] == 5).await;

    browser.go("/history").await;
    browser.shows(&["red-team/g", "LeaseReleased"]).await;
    save_screenshots(&browser, "history").await;
    let held = vmid(&w.job("a").await["status"]["stages"][0]).to_string();
    browser.click(&held).await;
    browser.until("document.querySelectorAll('tbody tr').length == 1").await;
    browser.shows(&["default/a", "held"]).await;
}

#[tokio::test]
async fn the_fleet_has_kubectls_figures_and_says_when_they_are_stale() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("warm", 9100, 9104).with(json!({"warm": 3}))).await;
    w.add(pool("broken", 9200, 9207).with(json!({"template": {"vmid": 9999}}))).await;
    w.add_pool(pool("shrunk", 9300, 9303)).await;
    for name in ["a", "b", "c", "d"] {
        w.lease(name, "shrunk").await;
    }
    w.change_pool("shrunk", range(9300, 9301)).await;
    let (_ui, browser) = open(&w).await;
    browser.shows(&["0 of 8\nFree\n0", "0 of 5\nFree\n5", "3 warm", "2 empty", "Leased\n4 of 4"]).await;

    w.controller.kill();
    w.add(job("unseen", [worker("work", "warm")])).await;
    let page = browser.shows(&["These figures are stale", "Jobs that the controller has not seen: 1"]).await;
    assert!(!page.contains("Available"), "{page}");
    save_screenshots(&browser, "stale").await;
    browser.go("/jobs/default/unseen").await;
    browser.shows(&["These figures are stale", "sandpool doctor"]).await;
    browser.go("/history").await;
    let page = browser.shows(&["Connection lost"]).await;
    assert!(!page.contains("503") && !page.contains("{"), "{page}");
}

#[tokio::test]
async fn sizing_shows_the_past_and_the_patch_and_a_lost_connection_recovers() {
    let stack = Stack::start_own(BINARY).await;
    let w = World { controller: stack.install_with_access(None, |_| ()).await.0, stack };
    w.add_pool(pool("p", 9100, 9103)).await;
    let (ui, browser) = open(&w).await;
    browser.click("Sizing").await;
    browser.shows(&["No advice", "Too little history"]).await;
    for number in 0..24 {
        w.add(job(&format!("j{number}"), [timed("run", "p", 1)])).await;
    }
    w.all_succeed(24).await;
    w.ends_clean().await;
    browser.go("/sizing?pool=p&wait=0").await;
    browser.shows(&["4 ← now", "recommended", "at most 4", "kind: VmPool", "vmidRange: {min: 9100"]).await;
    save_screenshots(&browser, "sizing").await;
    w.change_pool("p", json!({"sharing": {"default": {"max": 1}}})).await;
    browser.go("/sizing?pool=p&wait=1").await;
    let page = browser.shows(&["No size meets the target", "kubectl patch vmpool p"]).await;
    assert!(!page.contains("recommended"), "{page}");
    w.prints(
        &["size", "p", "--target-wait", "1"],
        0,
        &[page.lines().find(|line| line.starts_with("No size")).unwrap()],
    )
    .await;

    browser.click("Jobs").await;
    browser.shows(&["of 24"]).await;
    w.stop_api_server().await;
    browser.shows(&["Connection lost", "Cannot reach Kubernetes", "of 24"]).await;
    w.start_api_server().await;
    until("another job", async || w.create(job("after", [timed("run", "p", 0)])).await.ok()).await;
    browser.until("document.getElementById('lost').hidden && document.body.innerText.includes('of 25')").await;
    drop(ui);
    browser.shows(&["sandpool ui does not answer"]).await;
}

#[tokio::test]
async fn what_a_role_forbids_is_shown_as_such() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9101)).await;
    w.add_namespace("lab").await;
    w.lease("lab/mine", "p").await;
    w.lease("theirs", "p").await;
    let ui = w.ui(w.user("lab", "view").await).await;
    let browser = w.browser(&ui).await;
    browser.shows(&["Your role does not allow this", "that takes sandpool-view for the whole cluster"]).await;
    browser.click("Jobs").await;
    browser.shows(&["1–1 of 1", "does not allow submitting files in lab"]).await;
    browser.click("mine").await;
    browser.shows(&["what is greyed out", "does not allow the console"]).await;
    assert_eq!(
        browser.run("return [...document.querySelectorAll('button')].map(b => b.disabled)").await,
        json!([true, true, true, true])
    );
    browser.click("History").await;
    assert!(!browser.shows(&["lab/mine", "limited to namespace lab"]).await.contains("theirs"));

    let console = w.ui(w.user("lab", "console").await).await;
    let watcher = w.browser(&console).await;
    watcher.go("/jobs").await;
    watcher.shows(&["1–1 of 1", "limited to namespace lab"]).await;
    w.add(job("lab/later", [worker("work", "p")])).await;
    watcher.shows(&["1–2 of 2"]).await;
    browser.run("localStorage.setItem('key', 'guess')").await;
    browser.shows(&["Locked", "open the address that sandpool ui printed"]).await;
}

#[tokio::test]
async fn only_the_page_with_its_secret_is_served_and_files_only_as_downloads() {
    let (w, _store) = World::with_bare_pool(false).await;
    let ui = w.ui(&w.kubeconfig).await;
    let http = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(60)).build().unwrap();
    let get = |path: &str| http.get(format!("{}{path}", ui.origin));
    let file = format!("/api/namespaces/default/files/{}", w.upload("default", MARKUP.as_bytes()).await.unwrap());
    let (key, rebound) = (("sandpool-key", &*ui.key), ui.origin.replace("http://127.0.0.1", "evil.example"));
    let socket = format!("/api/namespaces/default/jobs/j/stages/s/console?{}", ui.key);
    for (path, headers, code, message) in [
        ("/api/fleet", &[][..], 401, "lacks the secret"),
        (&file, &[("sandpool-key", &ui.key[1..])], 401, "lacks the secret"),
        (&format!("/api/fleet?{}", ui.key), &[], 401, "lacks the secret"),
        ("/api/namespaces/default/jobs/j/stages/s/console", &[("upgrade", "websocket")], 401, "lacks the secret"),
        ("/api/fleet", &[key, ("origin", "http://127.0.0.1:1")], 403, "only the page itself"),
        (&socket, &[("upgrade", "websocket"), ("origin", "null")], 403, "only the page itself"),
        ("/api/fleet", &[key, ("host", &rebound)], 403, "only the page itself"),
        ("/", &[("host", &rebound)], 403, "only the page itself"),
        ("/api/namespaces/default/jobs/..%2F..%2Fsecrets", &[key], 400, "not a name"),
    ] {
        let answer = headers
            .iter()
            .fold(get(path), |request, (name, value)| request.header(*name, *value))
            .send()
            .await
            .unwrap();
        assert_eq!(answer.status(), code, "{path} {headers:?}");
        assert_contains(&answer.text().await.unwrap(), &[message]);
    }
    let page = get("/jobs").send().await.unwrap();
    assert_contains(
        page.headers()["content-security-policy"].to_str().unwrap(),
        &["default-src 'none'", "trusted-types 'none'"],
    );
    assert!(!page.text().await.unwrap().contains(&ui.key));

    w.add(echo_job("j.exe", MARKUP.as_bytes())).await;
    w.succeeded("j.exe").await;
    let ticket = http.post(format!("{}/api/namespaces/default/jobs/j.exe/ticket", ui.origin)).header(key.0, key.1);
    let ticket = ticket.json(&json!({"output": "run/back", "bare": true})).send().await.unwrap();
    let download = format!("/downloads/{}", ticket.json::<Value>().await.unwrap()["ticket"].text());
    let answer = get(&download).send().await.unwrap();
    assert_eq!(answer.headers()["content-type"], "application/octet-stream");
    let plain_name = regex::Regex::new(r#"^attachment; filename="[\w-]+"$"#).unwrap();
    assert!(plain_name.is_match(answer.headers()["content-disposition"].to_str().unwrap()), "{answer:?}");
    assert_eq!(answer.text().await.unwrap(), MARKUP);
    assert_contains(&get(&download).send().await.unwrap().text().await.unwrap(), &["works once"]);
}
