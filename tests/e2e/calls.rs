//! `sandpool exec` and `cp`: work in a leased VM, through the access API.

use crate::support::*;
use stack::proxmox::{Asked, Moment, TOKEN_ID, TOKEN_SECRET, Verdict};
use std::sync::Arc;

/// With the job `j`, whose guest runs this machine's programs.
async fn world(shell: &str) -> (World, stack::FileStore) {
    let (w, store) = World::with_store(false).await;
    w.add_shell_pool(shell, json!({"holds": {"maxSeconds": 600, "max": 1}})).await;
    w.lease("j", "p").await;
    (w, store)
}

fn exec<'a>(options: &[&'a str], script: &'a str) -> Vec<&'a str> {
    [&["exec", "j"], options, &["--", "sh", "-c", script]].concat()
}

async fn commands_and_files_arrive_intact(shell: &str) {
    let (w, _store) = world(shell).await;
    let text = "Grüße 'a' \"b\" $HOME\n";
    let (variable, folder) = (format!("TEXT={text}"), w.dir.display().to_string());
    let script = exec(&["-i", "--env", &variable, "--cwd", &folder], r#"cat; printf %s "$TEXT"; pwd >&2; exit 7"#);
    let output = w.run(BINARY, &script, "typed\n").await;
    assert_eq!((output.code, output.stdout, output.stderr), (7, format!("typed\n{text}"), format!("{folder}\n")));

    // Form encoding makes these bytes three times as long, and Proxmox VE 8 takes only short requests.
    w.proxmox.configure(|settings| settings.reason_phrase_only = true);
    let content = [vec![0xff; 100_000], random_bytes(1_200_000)].concat();
    w.prints(&["cp", &w.file("a ü.bin", &content), "j:new/folder/"], 0, &[]).await;
    assert_eq!(std::fs::read(w.work_dir().join("new/folder/a ü.bin")).unwrap(), content);
    let back = ["cp", "j:new/folder/a ü.bin", &format!("{folder}/back")];
    w.prints(&back, 0, &[]).await;
    assert_eq!(std::fs::read(back[2]).unwrap(), content);
    w.prints(&back, 1, &["is there already"]).await;
    w.prints(&["cp", &w.file("empty", ""), "j:new"], 0, &[]).await;
    assert_eq!(std::fs::read(w.work_dir().join("new/empty")).unwrap(), b"");

    w.prints(&["cp", "j:none", &folder], 1, &["none: "]).await;
    w.prints(&["cp", "j:new", &folder], 1, &["new: Is a directory"]).await;
    w.prints(&["exec", "j", "--", "no-such-program"], 127, &["no-such-program: ", "No such"]).await;
    w.prints(&["exec", "j", "--", "/etc/passwd"], 126, &["Permission denied"]).await;
    w.prints(
        &exec(&["--timeout", "2s"], "echo begun; sleep 600 & echo $! >child; wait"),
        124,
        &["begun", "did not end in 2 s"],
    )
    .await;
    let child = format!("/proc/{}/cmdline", std::fs::read_to_string(w.work_dir().join("child")).unwrap().trim());
    until("the child to end", async || std::fs::read(&child).unwrap_or_default().is_empty().then_some(())).await;
}

#[tokio::test]
async fn commands_and_files_arrive_intact_with_a_posix_shell() {
    commands_and_files_arrive_intact("Posix").await;
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn commands_and_files_arrive_intact_with_powershell() {
    commands_and_files_arrive_intact("PowerShell").await;
}

#[tokio::test]
async fn a_command_whose_reply_is_lost_runs_once() {
    let (mut w, _store) = world("Posix").await;
    let count = "echo ran >>count; cat count";
    for (call, fault) in
        [(Call::Exec, Fault::LoseReply), (Call::ExecStatus, Fault::LoseReply), (Call::Exec, Fault::DropConnection)]
    {
        let _ = std::fs::remove_file(w.work_dir().join("count"));
        // The first call leaves the command, and the second starts it.
        let (proxmox, before) = (w.proxmox.clone(), w.proxmox.calls(Call::Exec));
        w.proxmox.set_observer(Some(Arc::new(move |this, _, moment| {
            if (this, moment) == (Call::Exec, Moment::Before) && proxmox.calls(Call::Exec) == before + 2 {
                proxmox.inject(call, fault.clone(), 1);
            }
            Verdict::Proceed
        })));
        assert_eq!(w.prints(&exec(&[], count), 0, &[]).await, "ran\n");
    }
    w.proxmox.set_observer(None);
    assert_eq!(w.proxmox.faults_fired(), 3);

    let waits = exec(&[], "echo ran >>again; until [ -e go ]; do sleep 0.1; done; cat again");
    let started = w.command(BINARY).args(waits).stdout(std::process::Stdio::piped()).spawn().unwrap();
    until("the command to start", async || w.work_dir().join("again").exists().then_some(())).await;
    w.controller.restart();
    std::fs::write(w.work_dir().join("go"), "").unwrap();
    assert_eq!(started.wait_with_output().await.unwrap().stdout, b"ran\n");
}

#[tokio::test]
async fn a_call_needs_its_own_role_ends_with_its_stage_and_is_in_history() {
    let (w, _store) = world("Posix").await;
    for role in ["analyst", "worker", "console", "edit"] {
        w.prints(&["--kubeconfig", &w.user("default", role).await, "exec", "j", "--", "true"], 125, &["sandpool-exec"])
            .await;
    }
    let user = w.user("default", "exec").await;
    w.prints(&["--kubeconfig", &user, "exec", "j", "--env", "KEY=hunter2", "--", "echo", "a b"], 0, &["a b"]).await;
    w.prints(&["exec", "j", "--env", "a-b=c", "--", "true"], 125, &["a variable's name"]).await;
    w.prints(&["exec", "j", "--user", "nobody-at-all", "--", "true"], 125, &["has no user nobody-at-all"]).await;

    w.prints(&["hold", "j", "--for", "5m"], 0, &[]).await;
    let end = async {
        until("the command to start", async || w.work_dir().join("begun").exists().then_some(())).await;
        w.release("j").await;
    };
    tokio::join!(async { w.prints(&exec(&[], ": >begun; sleep 60"), 125, &["has ended"]).await }, end);
    w.prints(&exec(&[], "true"), 125, &["held or stopped"]).await;
    let history =
        w.prints(&["history", "--calls"], 0, &["system:serviceaccount:default:exec", "exec: echo 'a b'"]).await;
    assert!(![history, w.back_up_database().await, w.controller.log()].concat().contains("hunter2"));
}

/// Sends a request to run something once more, as a Proxmox that had kept it waiting would. Returns what that printed.
async fn deliver_again(w: &World, asked: &Asked) -> String {
    let authority = reqwest::Certificate::from_pem(w.proxmox.ca_pem().as_bytes()).unwrap();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build().unwrap();
    let send = async |request: reqwest::RequestBuilder| {
        let answer =
            request.header("authorization", format!("PVEAPIToken={TOKEN_ID}={TOKEN_SECRET}")).send().await.unwrap();
        serde_json::from_slice::<Value>(&answer.bytes().await.unwrap()).unwrap()["data"].take()
    };
    let url = format!("{}{}", w.proxmox.url(), asked.head.uri.path());
    let pid = send(client.post(&url).body(asked.body.clone())).await["pid"].take();
    until("its end", async || {
        send(client.get(format!("{url}-status?pid={pid}"))).await["out-data"].as_str().map(Into::into)
    })
    .await
}

#[tokio::test]
async fn a_command_that_arrives_late_does_not_run_in_the_vmids_next_vm() {
    let Some(template) = Guest::tools_template(9003, "pve1") else { return };
    let (w, _store) = World::with_store(false).await;
    w.proxmox.add(template);
    let spec = json!({"template": {"vmid": 9003}, "readiness": {"until": "GuestAgent"}, "guest": {"shell": "Posix", "user": "lab"}});
    w.add_pool(pool("p", 9100, 9100).with(spec)).await;
    let lease = async |name| {
        w.add(job(name, [worker("work", "p")])).await;
        w.finished_or(name, |status| status["phase"] == "Running").await;
    };
    lease("j").await;
    let marks = exec(&[], "id -un; : >/tmp/ran");
    let (_, sent) = w.proxmox.transcribe(w.prints(&marks, 0, &["lab"])).await;
    w.prints(&["cp", &w.file("f", "x"), "j:/etc/"], 1, &["/etc/f: Permission denied"]).await;
    let hides = "setsid sleep 601 & env -i sleep 602 & sleep 603";
    w.prints(&exec(&["--timeout", "5"], hides), 124, &[]).await;
    w.prints(&exec(&["--user", "root"], "id -un; ps | grep -c 'sleep 60[123]'"), 1, &["root\n0\n"]).await;
    w.release("j").await;

    lease("next").await;
    let start = sent.iter().rfind(|asked| asked.call == Call::Exec).unwrap();
    assert_contains(&deliver_again(&w, start).await, &["sandpool lost"]);
    w.prints(&["exec", "next", "--", "ls", "/tmp/ran"], 1, &["No such file"]).await;
}
