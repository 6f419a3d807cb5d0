//! A job's page in Chromium: the report, downloads, screenshots and the console.

use crate::support::*;
use crate::ui::{MARKUP, open, profile, save_screenshots};
use stack::Browser;
use stack::manifests::{hostile_report, job_with_report};

/// Waits for a download whose name ends so, and returns its path.
async fn downloaded(browser: &Browser, end: &str) -> String {
    until("the download", async || {
        let mut files = browser.downloads.read_dir().ok()?.flatten();
        let file = files.find(|file| file.file_name().to_string_lossy().ends_with(end))?;
        (file.metadata().ok()?.len() > 0).then(|| file.path().display().to_string())
    })
    .await
}

#[tokio::test]
async fn a_dropped_file_runs_in_a_real_guest_takes_any_keyboard_and_gives_its_outputs() {
    let Some(w) = crate::screens::with_real_guest().await else { return };
    let more = json!({"inputs": [{"sample": true}], "outputs": [output("typed", "/tmp/typed")], "screenshots": {"everySeconds": 2}});
    w.add(profile("triage", json!([exec("detonate", "p", "sh $(SAMPLE)").with(more)]))).await;
    let script = format!("echo \"{MARKUP}\"; until [ -s /tmp/typed ]; do sleep 1; done");
    let sample = w.file(&format!("{MARKUP}\u{202e}fdp.sh"), script);
    let (_ui, browser) = open(&w).await;
    browser.click("Jobs").await;
    browser.shows(&["No jobs yet", "keeps its report"]).await;
    browser.drop_files(".drop", &[&sample]).await;
    browser.click("Submit").await;
    let job = browser.until("document.querySelector('.uploads a').textContent").await;
    browser.shows(&[&format!("{MARKUP}\\u202efdp.sh"), "1–1 of 1"]).await;
    assert_eq!(browser.run("return document.querySelectorAll('main img, main b').length").await, 0);

    browser.click(job.text()).await;
    browser.until("document.querySelector('.screen img').naturalWidth").await;
    browser.click("Open console").await;
    browser.shows(&["Keys and the mouse go to the VM"]).await;
    browser.run("navigator.clipboard.readText = async () => \"echo 'Hi\"").await;
    browser.click("Paste").await;
    browser
        .until("!document.querySelector('button[aria-busy=true]') && document.activeElement.localName == 'canvas'")
        .await;
    let keys = json!([
        {"key": "*", "code": "NumpadMultiply"},
        {"key": "+", "code": "NumpadAdd"},
        {"key": "Shift", "code": "ShiftLeft", "shiftKey": true},
        {"key": "/", "code": "Digit7", "shiftKey": true},
        {"key": ";", "code": "Comma", "shiftKey": true},
        {"key": "1", "code": "Digit1", "shiftKey": true},
        {"key": "#", "code": "Backslash"},
        {"key": "@", "code": "KeyQ", "ctrlKey": true, "altKey": true, "modifierAltGraph": true},
        {"key": "ß", "code": "Minus"},
    ]);
    for key in keys.as_array().unwrap() {
        browser.run(&format!("document.activeElement.dispatchEvent(new KeyboardEvent('keydown', {key}))")).await;
    }
    browser.shows(&["“ß” was not sent"]).await;
    // A slow guest's keyboard has room for only a few keys.
    for key in "' | tee /tmp/typed".chars() {
        browser.type_into("//canvas", &key.to_string()).await;
    }
    save_screenshots(&browser, "console").await;
    browser.type_into("//canvas", "\u{e007}").await;

    browser.shows(&["Succeeded", "VM 9100 is gone", "admin opened the console", "booting", "Screenshot 1 of"]).await;
    assert_eq!(browser.run("return document.querySelector('pre').textContent").await, format!("{MARKUP}\n"));
    assert_eq!(browser.run("return document.querySelectorAll('main b, main img[src=x]').length").await, 0);
    browser.click("Show detonate/typed").await;
    assert_eq!(browser.until("document.querySelector('dialog pre').textContent").await, "Hi*+/;1#@\n");
    browser.click("Close").await;
    save_screenshots(&browser, "job").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_vast_and_hostile_report_is_only_text_and_outlasts_its_job() {
    let (w, _store) = World::with_bare_pool(false).await;
    let sha256 = w.upload("default", hostile_report(100_000).as_bytes()).await.unwrap();
    let uid = w.add(job_with_report("j", "p", &sha256)).await["metadata"]["uid"].text().to_owned();
    w.succeeded("j").await;
    let (_ui, browser) = open(&w).await;
    browser.go("/jobs/default/j").await;
    let headings = ["Files: 100000 created", "Network: 1 contact", "YARA: 1 found", "Not examined"];
    browser.shows(&[&headings[..], &[&sha256, "1–50 of 100,000", "<img src=x", "\\u202e", "\\u000a"]].concat()).await;
    assert_eq!(
        browser.run("return [document.title, document.querySelector('main img')]").await,
        json!(["j · sandpool", null])
    );
    save_screenshots(&browser, "hostile").await;
    browser.click("Next files").await;
    browser.shows(&["51–100 of 100,000"]).await;
    browser.type_into("//input[@name='find']", "/99999/").await;
    browser.until("document.querySelectorAll('.report tbody tr').length == 1").await;

    browser.click("Download examine/report in a zip").await;
    let zip = downloaded(&browser, &format!("j-{uid:.8}-examine-report.zip")).await;
    let unzip = "import sys, zipfile, hashlib; z = zipfile.ZipFile(sys.argv[1]); print(z.getinfo('examine/report').flag_bits & 1, \
        hashlib.sha256(z.read('examine/report', b'infected')).hexdigest())";
    assert_eq!(w.run("python3", &["-c", unzip, &zip], "").await.stdout.trim(), format!("1 {sha256}"));

    w.kubectl(&["delete", "aj", "j"]).await;
    w.run_job("j", "p").await;
    browser.go(&format!("/samples/{sha256}")).await;
    browser.shows(&["default/j", "Succeeded"]).await;
    save_screenshots(&browser, "sample").await;
    browser.go("/history?search=%C3%A9").await;
    browser.until("document.querySelectorAll('tbody tr').length == 2").await;
    browser.click("default/j").await;
    browser.shows(&["this is its lasting result", "Files: 100000 created"]).await;
    browser.go("/jobs/default/none").await;
    browser.shows(&["Not found", "has no job \"none\", and history has no run of it"]).await;
}

#[tokio::test]
async fn each_vm_has_a_screen_that_says_what_became_of_it() {
    let (w, store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9103).with(json!({"holds": {"maxSeconds": 7200}}))).await;
    w.add_pool(pool("q", 9200, 9200).with(json!({"guestType": "other"}))).await;
    let first = timed("first", "q", 0).with(json!({"keep": true}));
    let work = worker("work", "p").with(json!({"screenshots": {"everySeconds": 1}}));
    w.add(job("j", [first, work]).with(json!({"queueTimeoutSeconds": 600}))).await;
    w.running("j", "work").await;
    for shade in 0..3 {
        w.proxmox.configure(|settings| settings.screen.shade = shade);
        w.until_true(&format!("SELECT count(*) = {shade} + 1 FROM sandpool.evidence WHERE output IS NULL")).await;
    }
    let (_ui, browser) = open(&w).await;
    browser.go("/jobs/default/j").await;
    browser.shows(&["Screen of first", "Screen of work"]).await;
    let opened = "[...document.querySelectorAll('button.primary')].at(-1).click(); return document.body.innerText";
    assert_contains(browser.run(opened).await.text(), &["Connecting…"]);
    browser.click("Ctrl+Alt+Del").await;
    browser.until("document.activeElement.localName == 'canvas'").await;
    browser.click("Full size").await;
    browser.until("document.fullscreenElement.querySelector('canvas') != null").await;
    browser.run("return document.exitFullscreen()").await;

    browser.click("Hold VM").await;
    browser.type_into("//dialog//input", "0").await;
    browser.click("Hold VM").await;
    browser.shows(&["holds a VM for at most"]).await;
    browser.click("Back").await;
    for _ in ["ask", "confirm"] {
        browser.click("Hold VM").await;
    }
    browser.shows(&["is to be held for"]).await;
    w.prints(&["why", "j"], 0, &["is to be held for"]).await;
    browser.click("Cancel job").await;
    browser.shows(&["would be destroyed, although it is to be held"]).await;
    browser.click("Back").await;
    for _ in ["ask", "confirm"] {
        browser.click("Stop stage").await;
    }
    let page = browser.shows(&["stopped by hand (admin)", "The VM is held", "is gone", "Screenshot 1 of 3"]).await;
    assert!(!page.contains("Keys and the mouse"), "{page}");

    let status = w.finished("j").await;
    let index: Value = serde_json::from_slice(&w.content(&status["stages"][1], "screenshots").await).unwrap();
    std::fs::remove_file(store.folder.join("default").join(index["frames"][1]["sha256"].text())).unwrap();
    browser.go("/jobs/default/j").await;
    browser
        .until(
            "document.querySelectorAll('.strip img').length == 2 && document.querySelector('.strip .missing') != null",
        )
        .await;
    browser.type_into("//input[@type='radio']", "\u{e012}").await;
    browser.shows(&["Screenshot 3 of 3"]).await;
    browser.click("Enlarge").await;
    browser.until("document.querySelector('dialog img').naturalWidth").await;
    browser.click("Close").await;
    browser.shows(&["The VM is held"]).await;
    w.prints(&["release", "j", "--yes"], 0, &[]).await;
    browser.shows(&["The hold ended at"]).await;
    assert_eq!(browser.errors().await, [""; 0]);
}
