//! Screenshots and consoles. The VNC client is vncdotool.

use crate::support::*;
use stack::proxmox::Screen;
use tokio::io::{AsyncBufReadExt, BufReader};

/// A running `sandpool console` or `sandpool shell`.
pub struct Console {
    process: tokio::process::Child,
    address: String,
    pub password: String,
}

impl Console {
    pub async fn open(w: &World, arguments: &[&str]) -> Self {
        let mut process =
            w.command(BINARY).args(arguments).arg("--no-viewer").stdout(std::process::Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut value = async || {
            let line =
                until("the console", async || Some(lines.next_line().await.unwrap().expect("it has ended"))).await;
            line.rsplit(' ').next().unwrap().to_owned()
        };
        Self { address: value().await.replace("vnc://127.0.0.1:", "127.0.0.1::"), password: value().await, process }
    }

    pub async fn drive(&self, w: &World, password: &str, steps: &[&str]) -> bool {
        let mut client = w.command("python3");
        client.args(["-m", "vncdotool.command", "--timeout=80", "--delay=40", "--force-caps", "-s", &self.address]);
        client.arg(format!("--password={password}")).args(steps).current_dir(&w.dir);
        // QEMU drops what it has not read when a viewer leaves, and a capture waits for its answer.
        let output = client.args(["capture", "last.png"]).output().await.unwrap();
        println!("{output:?}");
        output.status.success()
    }

    async fn exit_code(&mut self) -> i32 {
        until("the console to end", async || self.process.try_wait().unwrap()?.code()).await
    }
}

pub async fn with_real_guest() -> Option<World> {
    let template = Guest::real_template(9002, "pve1")?;
    let (w, _store) = World::with_store(false).await;
    w.proxmox.add(template);
    w.add_pool(
        pool("p", 9100, 9101).with(posix()).with(discs()).with(json!({"template": {"vmid": 9002}, "holds": {}})),
    )
    .await;
    Some(w)
}

async fn screenshot(w: &World, job: &str) -> Vec<u8> {
    let path = w.dir.join("now.png");
    w.prints(&["screenshot", job, path.to_str().unwrap()], 0, &["Saved"]).await;
    std::fs::read(&path).inspect(|_| std::fs::remove_file(&path).unwrap()).unwrap()
}

fn pixels(png: &[u8]) -> Vec<u8> {
    let mut reader = png::Decoder::new(std::io::Cursor::new(png)).read_info().unwrap();
    let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
    reader.next_frame(&mut pixels).unwrap();
    pixels
}

fn watched(stage: Value) -> Value {
    stage.with(json!({"screenshots": {"everySeconds": 1}}))
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn what_is_typed_into_a_real_guest_shows_in_its_output_and_on_its_screen() {
    let Some(w) = with_real_guest().await else { return };
    let stage =
        worker("work", "p").with(json!({"outputs": [{"name": "typed", "path": "/tmp/typed"}], "screenshots": {}}));
    w.add(job("j", [stage])).await;
    let vm = w.proxmox.guest(vmid(&w.finished_or("j", |status| status["phase"] == "Running").await)).unwrap();
    let lit = async || pixels(&screenshot(&w, "j").await).iter().filter(|value| **value > 0).count();
    let before = lit().await;

    let mut console = Console::open(&w, &["console", "j"]).await;
    console.drive(&w, "guessing", &["type", "reboot -f", "key", "enter"]).await;
    let steps = ["type", "echo hello | tee /tmp/typed /dev/ttyS0", "key", "enter"];
    assert!(console.drive(&w, &console.password, &steps).await);
    until("the line to run", async || w.proxmox.serial_output(vm.instance).contains("hello").then_some(())).await;
    assert_eq!(console.exit_code().await, 0, "the password works once");
    // More than a blinking cursor.
    until("the screen to change", async || (lit().await > before + 1000).then_some(())).await;

    w.finish("j", "work", "succeeded").await;
    assert_eq!(w.succeeded_slowly("j").await["stages"][0]["consoles"][0]["user"], "admin");
    w.prints(&["get", "j", "--output-dir", w.dir.to_str().unwrap()], 0, &["screenshots.002.png"]).await;
    assert_eq!(std::fs::read_to_string(w.dir.join("work/typed")).unwrap(), "hello\n");
    w.ends_clean().await;
}

#[tokio::test]
async fn only_changed_frames_are_kept_and_always_the_last() {
    let (mut w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9101)).await;
    w.add(job("j", [watched(worker("work", "p"))])).await;
    for shade in [0, 1] {
        w.proxmox.configure(|settings| settings.screen.shade = shade);
        w.until_true(&format!("SELECT count(*) = {shade} + 1 FROM sandpool.evidence WHERE output IS NULL")).await;
        w.resyncs().await;
        w.controller.restart();
    }
    w.proxmox.configure(|settings| settings.screen.shade = 2);
    w.release("j").await;
    w.access_available().await;
    w.prints(&["get", "j", "screenshots", "--output-dir", w.dir.to_str().unwrap()], 0, &[]).await;
    let frame =
        |number| std::fs::read(w.dir.join(format!("work/screenshots.00{number}.png"))).ok().map(|png| pixels(&png));
    assert_eq!(
        [1, 2, 3, 4].map(frame),
        [Some(0), Some(1), Some(2), None].map(|shade| shade.map(|shade| vec![shade; 64 * 48 * 3]))
    );
}

#[tokio::test]
async fn a_frame_past_the_limit_on_files_is_missing_and_holds_no_vm() {
    let stack = Stack::start(BINARY).await;
    let store = stack.folder_store();
    let installed =
        stack.install_with_access(Some(&store), |command| _ = command.args(["--max-file-bytes", "20"])).await;
    let w = World { controller: installed.0, stack };
    w.add_pool(pool("p", 9100, 9100)).await;
    w.add(job("j", [watched(timed("run", "p", 0))])).await;
    let status = w.succeeded("j").await;
    assert_contains(status["stages"][0]["missingFiles"][0]["message"].text(), &["larger than the limit of 20 bytes"]);
    w.ends_clean().await;
}

#[tokio::test]
async fn no_display_a_huge_one_or_a_flood_fails_no_stage_and_costs_little() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9107)).await;
    let unseen = async |name: &str, why: &str| {
        w.add(job(name, [watched(worker("work", "p"))])).await;
        w.running(name, "work").await;
        w.prints(&["screenshot", name, "/dev/null"], 1, &[why]).await;
        assert_contains(w.release(name).await["stages"][0]["missingFiles"][0]["message"].text(), &[why]);
    };
    w.proxmox.set_config(9000, "vga", Some("none"));
    unseen("headless", "has no display; give its template one").await;
    w.proxmox.set_config(9000, "vga", None);
    w.proxmox.configure(|settings| settings.denied = vec!["VM.Console".into()]);
    unseen("forbidden", "VM.Console").await;
    let before = peak_mib(w.controller.pid());
    w.proxmox.configure(|settings| {
        (settings.denied, settings.screen.width, settings.screen.height) = (Vec::new(), 65_535, 65_535)
    });
    unseen("huge", "the screen is 65535 by 65535 pixels").await;

    w.proxmox.configure(|settings| settings.screen = Screen { width: 1024, height: 768, shade: 9, floods: true });
    (0..6).for_each(|number| {
        _ = w.file(
            &format!("jobs/{number}.json"),
            job(&format!("j{number}"), [watched(timed("run", "p", 3))]).to_string(),
        )
    });
    w.kubectl(&["apply", "-f", w.dir.join("jobs").to_str().unwrap()]).await;
    w.lease("unread", "p").await;
    let _console = Console::open(&w, &["console", "unread"]).await;
    for number in 0..6 {
        assert_eq!(w.succeeded(&format!("j{number}")).await["stages"][0]["files"][0]["name"], "screenshots");
    }
    let added = peak_mib(w.controller.pid()) - before;
    assert!(added < 64, "{added} MiB");
}

#[tokio::test]
async fn a_console_needs_its_role_and_ends_with_its_lease() {
    let stack = Stack::start_own(BINARY).await;
    let w = World { controller: stack.install_with_access(None, |_| ()).await.0, stack };
    w.add_pool(pool("p", 9100, 9100)).await;
    w.add_namespace("other").await;
    w.lease("j", "p").await;
    for role in ["view", "edit", "worker", "analyst"] {
        w.prints(
            &["console", "j", "--kubeconfig", &w.user("default", role).await],
            1,
            &["403", "analysisjobs/console"],
        )
        .await;
    }
    let path = format!("{}/namespaces/default/analysisjobs/j/screenshot", stack::ACCESS);
    let stranger =
        w.run("kubectl", &["--kubeconfig", &w.user("other", "console").await, "get", "--raw", &path], "").await;
    assert_contains(&stranger.stderr, &["Forbidden"]);

    let mut console = Console::open(&w, &["console", "j", "--kubeconfig", &w.user("default", "console").await]).await;
    assert_contains(&w.controller.metrics().await, &["sandpool_consoles_total 1"]);
    assert_eq!(w.release("j").await["stages"][0]["consoles"][0]["user"], "system:serviceaccount:default:console");
    w.lease("next", "p").await;
    assert_eq!(console.exit_code().await, 1);
    w.prints(&["console", "j"], 1, &["has no VM that runs or is held"]).await;
}

#[tokio::test]
async fn shell_delivers_files_and_cleans_up_when_its_viewer_leaves() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9100).with(discs())).await;
    let mut shell = Console::open(&w, &["shell", "--pool", "p", &w.file("счёт 1.exe", "x")]).await;
    assert_eq!(w.proxmox.guest(9100).unwrap().disc.unwrap().files(), [("_____1.exe".into(), "x".into())]);
    assert!(shell.drive(&w, &shell.password, &["capture", "seen.png"]).await);
    assert_eq!(shell.exit_code().await, 0);
    w.all_succeed(1).await;
    w.ends_clean().await;
}
