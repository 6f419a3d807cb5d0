//! `sandpool ui`, and Chromium to look at it with, driven through WebDriver.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::manifests::Manifest;
use crate::network::claim_ports;
use crate::process::Process;
use crate::scratch::{secret, unprivileged_id};
use crate::{Stack, until_within};

/// Chromium's flags. With `NO_DNS`, they let it reach nothing but loopback.
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --no-proxy-server --disable-dev-shm-usage --hide-scrollbars --lang=en-GB";
const NO_DNS: &str = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
/// How long to wait for the page. It is long because the page may be waiting for an emulated guest.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// A running `sandpool ui`. Dropping it kills it.
pub struct Ui {
    pub origin: String,
    pub key: String,
    _process: Process,
}

pub struct Browser {
    pub downloads: PathBuf,
    origin: String,
    session: String,
    http: reqwest::Client,
    _driver: Process,
    _claim: TcpListener,
}

impl Stack {
    pub async fn ui(&self, kubeconfig: impl AsRef<Path>) -> Ui {
        let mut command = Command::new(&self.binary);
        command.args(["ui", "--no-open"]).env_clear().env("KUBECONFIG", kubeconfig.as_ref());
        let process =
            Process::spawn(command, self.scratch.program_group(), self.dir.join(format!("ui-{}.log", secret())));
        let address = async || {
            process.log().split_once('\n')?.0.split_once("/#key=").map(|(origin, key)| (origin.into(), key.into()))
        };
        let (origin, key) = process.until("the page's address", address).await;
        Ui { origin, key, _process: process }
    }

    /// Starts a browser, and opens the address that `ui` printed.
    pub async fn browser(&self, ui: &Ui) -> Browser {
        let home = self.dir.join(format!("browser-{}", &secret()[..6]));
        std::fs::create_dir(&home).expect("cannot create the browser's folder");
        // Left to choose, chromedriver takes a port that is free on ::1, and gives up if 127.0.0.1 has that one in use.
        let (claim, [port, ..]) = claim_ports();
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("HOME", &home).env("TMPDIR", &home);
        let driver = Process::spawn(command, self.scratch.program_group(), home.join("driver.log"));
        driver
            .until("chromedriver to listen", async || driver.log().contains("started successfully").then_some(()))
            .await;
        let session = format!("http://127.0.0.1:{port}/session");
        let http = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .timeout(TIME_LIMIT)
            .build()
            .expect("an HTTP client");
        let mut browser = Browser {
            downloads: home.join("downloads"),
            origin: ui.origin.clone(),
            session,
            http,
            _driver: driver,
            _claim: claim,
        };

        let path = std::env::var_os("PATH").unwrap_or_default();
        let binary =
            std::env::split_paths(&path).map(|folder| folder.join("chromium")).find(|program| program.exists());
        // Chromium's sandbox refuses to run as root.
        let flags = FLAGS.split(' ').chain([NO_DNS]).chain(unprivileged_id().map(|_| "--no-sandbox"));
        let options = json!({"binary": binary.expect("chromium is not on PATH"), "args": Vec::from_iter(flags), "prefs": {"download.default_directory": browser.downloads}});
        let wanted = json!({"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let started = browser.must("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session += &format!("/{}", started["sessionId"].text());
        browser.set_look(1280, 800, "light").await;
        browser.go(&format!("/#key={}", ui.key)).await;
        browser.until("localStorage.getItem('key')").await;
        browser
    }
}

impl Browser {
    async fn ask(&self, path: &str, body: Value) -> Result<Value, String> {
        let answer = self
            .http
            .post(format!("{}{path}", self.session))
            .json(&body)
            .send()
            .await
            .expect("chromedriver does not answer");
        let (is_success, mut answer) = (answer.status().is_success(), answer.json::<Value>().await.expect("not JSON"));
        if is_success { Ok(answer["value"].take()) } else { Err(answer["value"]["message"].text().into()) }
    }

    async fn must(&self, path: &str, body: Value) -> Value {
        self.ask(path, body).await.unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    async fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.must("/goog/cdp/execute", json!({"cmd": command, "params": parameters})).await
    }

    pub async fn go(&self, path: &str) {
        self.must("/url", json!({"url": format!("{}{path}", self.origin)})).await;
    }

    /// Runs the body of a function, and waits for a promise that it returns.
    pub async fn run(&self, script: &str) -> Value {
        self.must("/execute/sync", json!({"script": script, "args": []})).await
    }

    /// Waits until an expression is truthy.
    pub async fn until(&self, expression: &str) -> Value {
        let script = json!({"script": format!("return ({expression}) || null"), "args": []});
        until_within(TIME_LIMIT, expression, async || {
            self.ask("/execute/sync", script.clone()).await.ok().filter(|value| !value.is_null())
        })
        .await
    }

    /// Waits until the page shows all of these, and returns all that it shows.
    pub async fn shows(&self, parts: &[&str]) -> String {
        let (script, mut last) = (json!({"script": "return document.body.innerText", "args": []}), String::new());
        until_within(TIME_LIMIT, &format!("the page to show {parts:?}"), async || {
            let text = self.ask("/execute/sync", script.clone()).await.ok()?.text().to_owned();
            if std::mem::replace(&mut last, text.clone()) != text {
                println!("page: {:.400}", Vec::from_iter(text.split_whitespace()).join(" "));
            }
            parts.iter().all(|part| text.contains(part)).then_some(text)
        })
        .await
    }

    /// Sends a WebDriver command to an element. Tries again if the element is not there yet, or is drawn anew meanwhile.
    async fn on_element(&self, xpath: &str, verb: &str, body: Value) {
        until_within(TIME_LIMIT, xpath, async || {
            let found = self.ask("/element", json!({"using": "xpath", "value": xpath})).await.ok()?;
            self.ask(&format!("/element/{}/{verb}", found.as_object()?.values().next()?.text()), body.clone())
                .await
                .ok()
        })
        .await;
    }

    /// Clicks the last link, option or button that has this text or label, once that can be done.
    pub async fn click(&self, text: &str) {
        let xpath = format!(
            "(//*[self::a or self::button or self::option][not(@disabled)][.='{text}' or @aria-label='{text}'])[last()]"
        );
        self.on_element(&xpath, "click", json!({})).await;
    }

    /// Presses the mouse's button on an element, and lets go after `milliseconds`.
    pub async fn click_slowly(&self, selector: &str, milliseconds: u32) {
        let place = self.until(&format!("document.querySelector('{selector}').getBoundingClientRect().toJSON()")).await;
        let [x, y] = ["x", "y"].map(|axis| place[axis].as_f64().unwrap_or_default() as u32 + 4);
        let steps = json!([
            {"type": "pointerMove", "x": x, "y": y},
            {"type": "pointerDown", "button": 0},
            {"type": "pause", "duration": milliseconds},
            {"type": "pointerUp", "button": 0},
        ]);
        self.must("/actions", json!({"actions": [{"type": "pointer", "id": "mouse", "actions": steps}]})).await;
    }

    pub async fn type_into(&self, xpath: &str, keys: &str) {
        self.on_element(xpath, "value", json!({"text": keys})).await;
    }

    /// Drags files from outside the browser onto an element.
    pub async fn drop_files(&self, selector: &str, files: &[&str]) {
        let place = self.until(&format!("document.querySelector('{selector}').getBoundingClientRect().toJSON()")).await;
        let [x, y] = ["x", "y"].map(|axis| place[axis].as_f64().unwrap_or_default() + 20.0);
        for step in ["dragEnter", "dragOver", "drop"] {
            let data = json!({"items": [], "files": files, "dragOperationsMask": 1});
            self.devtools("Input.dispatchDragEvent", json!({"type": step, "x": x, "y": y, "data": data})).await;
        }
    }

    /// Returns what scripts have thrown and the page's policy has blocked since the last call.
    pub async fn errors(&self) -> Vec<String> {
        let log = self.must("/se/log", json!({"type": "browser"})).await;
        let entries = log.as_array().into_iter().flatten().filter(|entry| entry["source"] != "network");
        entries.map(|entry| entry["message"].text().into()).collect()
    }

    /// Applies from the next page on.
    pub async fn set_time_zone(&self, zone: &str) {
        self.devtools("Emulation.setTimezoneOverride", json!({"timezoneId": zone})).await;
    }

    pub async fn set_look(&self, width: u32, height: u32, theme: &str) {
        let window = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", window).await;
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": theme}]}),
        )
        .await;
    }

    /// Saves screenshots of the page in a narrow window and in both themes, and checks that it fits each window.
    pub async fn save_screenshots(&self, stem: &str) {
        for (look, width, theme) in [("narrow", 390, "light"), ("dark", 1280, "dark"), ("light", 1280, "light")] {
            self.set_look(width, 800, theme).await;
            let size =
                self.run("return [document.documentElement.scrollWidth, document.documentElement.scrollHeight]").await;
            let clip = json!({"x": 0, "y": 0, "width": width, "height": size[1], "scale": 1});
            let picture =
                self.devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true, "clip": clip})).await;
            let png = BASE64_STANDARD.decode(picture["data"].text()).expect("not Base64");
            std::fs::write(format!("{stem}-{look}.png"), png).expect("cannot save a picture");
            assert_eq!(size[0], width, "{stem} is wider than its window");
        }
    }
}
