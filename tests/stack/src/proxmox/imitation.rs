//! The agent of a guest that never boots, and the few programs that it pretends to run.
//!
//! | Command | Does |
//! |---|---|
//! | `echo ARGS…` | Prints its arguments and a newline |
//! | `cat` | Copies stdin to stdout |
//! | `hostname` | Prints `guest` |
//! | `exit N`, `signal N` | Ends that way |
//! | `sleep SECONDS` | Waits, then prints `done` |
//! | `hex HEX` | Prints those bytes |
//! | `flood BYTES HEX` | Repeats those bytes to that length, on stdout and stderr |
//!
//! With [`Runs::HostPrograms`], it starts this machine's programs instead.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::agent::Answer;
use super::guest::{Guest, Runs, mac};
use super::machines::Host;
use super::routes::Request;
use super::settings::{Settings, pause};
use super::state::Cluster;

const OUTPUT_CAP: usize = 16 << 20;

#[derive(Clone, Debug, Default)]
pub struct Agent {
    pub silent: bool,
    pub(super) is_frozen: bool,
    pub(super) is_disk_full: bool,
    /// The path and position of each open file, by handle.
    pub(super) open_files: HashMap<u64, (String, u64)>,
    commands: HashMap<u64, Command>,
    launched: u64,
}

impl Agent {
    pub fn forget_commands(&mut self) {
        self.commands.clear();
    }
}

#[derive(Clone, Debug)]
struct Command {
    not_before: Instant,
    exit: Arc<OnceLock<Exit>>,
}

#[derive(Debug)]
struct Exit {
    /// `exitcode` or `signal`, and its value.
    how: (&'static str, i64),
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

/// Answers a command as an agent would. Returns `None` if the agent stays silent for `time_limit`.
pub async fn ask(cluster: &Cluster, request: &Request, command: &Value, time_limit: Duration) -> Option<Answer> {
    let time_to_answer = || {
        let mut state = cluster.state();
        let boot_time = state.settings.boot_time;
        let vm = state.vm(&request.node, request.vmid).ok().filter(|vm| !vm.agent.silent && !vm.paused);
        vm.and_then(|vm| vm.boot).map_or(Duration::MAX, |boot| boot_time.saturating_sub(boot.at.elapsed()))
    };
    let wait = time_to_answer();
    pause(wait.min(time_limit)).await;
    if wait > time_limit {
        return None;
    }
    let mut state = cluster.state();
    let (settings, host) = (state.settings.clone(), state.machines.host.clone());
    let vm = state.vm(&request.node, request.vmid).ok().filter(|vm| vm.running)?;
    let arguments = &command["arguments"];
    Some(match command["execute"].as_str()? {
        "guest-ping" => Ok(json!({})),
        other if vm.agent.is_frozen => Err(format!("Command {other} has been disabled: the agent is in frozen state")),
        "guest-fsfreeze-freeze" => {
            vm.agent.is_frozen = true;
            Ok(json!(1))
        }
        "guest-get-fsinfo" => {
            let used = if vm.agent.is_disk_full { 32u64 << 30 } else { 1 << 30 };
            Ok(
                json!([{"name": "sda1", "mountpoint": "/", "type": "ext4", "used-bytes": used, "total-bytes": 32u64 << 30}]),
            )
        }
        "guest-network-get-interfaces" => Ok(interfaces(vm, &settings)),
        "guest-exec" => exec(vm, host.as_ref(), arguments),
        "guest-exec-status" => {
            let exit = take_exit(&mut vm.agent, &settings, arguments["pid"].as_u64()?);
            drop(state);
            exit.map(|exit| exit.as_ref().and_then(|exit| exit.get()).map_or(json!({"exited": false}), Exit::to_json))
        }
        other if other.starts_with("guest-file-") => {
            let mut arguments = arguments.clone();
            arguments["path"] =
                with_own_memory(host.as_ref(), vm, arguments["path"].as_str().unwrap_or_default()).into();
            super::files::answer(vm, &other["guest-file-".len()..], &arguments)
        }
        other => Err(format!("The command {other} has not been found")),
    })
}

fn interfaces(vm: &Guest, settings: &Settings) -> Value {
    let interface = |name: &str, mac: &str, addresses: &[(&str, u8)]| {
        let addresses = addresses.iter().map(|(ip, prefix)| {
            let family = if ip.contains(':') { "ipv6" } else { "ipv4" };
            json!({"ip-address": ip, "ip-address-type": family, "prefix": prefix})
        });
        json!({"name": name, "hardware-address": mac.to_lowercase(), "ip-addresses": Value::from_iter(addresses)})
    };
    let [.., a, b, c] = vm.instance.to_be_bytes();
    let leased_after = settings.boot_time.saturating_add(settings.address_time);
    let has_lease = vm.boot.is_some_and(|boot| boot.at.elapsed() >= leased_after);
    let ipv4 = if has_lease { (&*format!("10.{a}.{b}.{c}"), 8) } else { (&*format!("169.254.{b}.{c}"), 16) };
    let link_local = format!("fe80::be24:11ff:fe{a:02x}:{b:02x}{c:02x}");

    let mut interfaces = vec![interface("lo", "00:00:00:00:00:00", &[("127.0.0.1", 8), ("::1", 128)])];
    if settings.guests_run_docker {
        interfaces.push(interface("docker0", "02:42:5e:01:02:03", &[("172.17.0.1", 16)]));
    }
    let global = format!("2001:db8::{b:02x}{c:02x}");
    let addresses = [(&*link_local, 64), ipv4].into_iter().chain(settings.guests_have_ipv6.then_some((&*global, 64)));
    interfaces.push(interface("eth0", &mac(vm.instance), &Vec::from_iter(addresses)));
    interfaces.into()
}

fn exec(vm: &mut Guest, host: Option<&Host>, arguments: &Value) -> Answer {
    let program = arguments["path"].as_str().unwrap_or_default();
    let words: Vec<&str> = arguments["arg"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let stdin = BASE64_STANDARD.decode(arguments["input-data"].as_str().unwrap_or_default()).unwrap_or_default();
    let command = match host.filter(|_| vm.runs == Runs::HostPrograms) {
        Some(host) => {
            let words = Vec::from_iter(words.iter().map(|word| with_own_memory(Some(host), vm, word)));
            run_on(host, &mount(host, vm), program, &words, input_with_own_memory(host, vm, stdin))
        }
        None => pretend(program, &words, stdin),
    };
    let command = command.ok_or_else(|| {
        format!(
            "Guest agent command failed, error was 'Failed to execute child process “{program}” \
             (No such file or directory)'"
        )
    })?;
    vm.agent.launched += 1;
    let pid = 1000 + vm.agent.launched;
    vm.agent.commands.insert(pid, command);
    Ok(json!({"pid": pid}))
}

/// Returns how a command ended, or `None` while it runs. The result can be taken only once.
fn take_exit(agent: &mut Agent, settings: &Settings, pid: u64) -> Result<Option<Arc<OnceLock<Exit>>>, String> {
    let unknown = if settings.version < 9 { "Invalid parameter 'pid'" } else { "PID ld does not exist" };
    let command = agent.commands.get(&pid).ok_or(unknown)?;
    if command.exit.get().is_none() || Instant::now() < command.not_before {
        return Ok(None);
    }
    Ok(agent.commands.remove(&pid).map(|command| command.exit))
}

impl Exit {
    fn to_json(&self) -> Value {
        let mut status = json!({"exited": true, self.how.0: self.how.1});
        for (stream, data) in [("out", &self.stdout), ("err", &self.stderr)] {
            if !data.is_empty() {
                status[format!("{stream}-data")] = BASE64_STANDARD.encode(&data[..data.len().min(OUTPUT_CAP)]).into();
                status[format!("{stream}-truncated")] = (data.len() > OUTPUT_CAP).into();
            }
        }
        status
    }
}

/// Puts a folder of the guest's own in place of `/dev/shm`, so that nothing is left in this machine's.
fn with_own_memory(host: Option<&Host>, vm: &Guest, text: &str) -> String {
    let folder = host.map(|host| host.dir.join(format!("memory-{}/", vm.instance)));
    folder.map_or(text.into(), |folder| text.replace("/dev/shm/", &folder.to_string_lossy()))
}

/// Does the same in the lines of Base64 in which sandpool's scripts get their paths and commands.
fn input_with_own_memory(host: &Host, vm: &Guest, input: Vec<u8>) -> Vec<u8> {
    let rewritten = |line: &[u8]| {
        let text =
            String::from_utf8(BASE64_STANDARD.decode(line).ok()?).ok().filter(|text| text.contains("/dev/shm/"))?;
        Some(BASE64_STANDARD.encode(with_own_memory(Some(host), vm, &text)).into_bytes())
    };
    Vec::from_iter(input.split(|byte| *byte == b'\n').map(|line| rewritten(line).unwrap_or(line.into()))).join(&b'\n')
}

/// Unpacks the guest's disc into a folder and returns that, since no script may mount anything on this machine.
fn mount(host: &Host, vm: &Guest) -> std::path::PathBuf {
    let folder = host.dir.join(format!("disc-{}", vm.instance));
    if let Some(disc) = vm.disc.as_ref().filter(|_| std::fs::create_dir(&folder).is_ok()) {
        disc.files()
            .iter()
            .for_each(|(name, content)| std::fs::write(folder.join(name), content).expect("cannot unpack a disc"));
    }
    folder
}

fn run_on(host: &Host, disc: &std::path::Path, program: &str, words: &[String], stdin: Vec<u8>) -> Option<Command> {
    let mut command = tokio::process::Command::from(host.command(program.replace("powershell.exe", "pwsh")));
    // A script may start another PowerShell, by its name on Windows.
    command.env("PATH", format!("{}:{}/../windows", std::env::var("PATH").ok()?, env!("CARGO_MANIFEST_DIR")));
    command.args(words).env("SANDPOOL_DISC", disc).env("HOME", &host.dir).env("POWERSHELL_TELEMETRY_OPTOUT", "1");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().ok()?;
    let (mut pipe, exit) = (child.stdin.take()?, Arc::new(OnceLock::new()));
    let running = Command { not_before: Instant::now(), exit: exit.clone() };
    tokio::spawn(async move {
        let feed = async move { pipe.write_all(&stdin).await };
        let output = tokio::join!(feed, child.wait_with_output()).1.ok()?;
        let how = match output.status.code() {
            Some(code) => ("exitcode", code.into()),
            None => ("signal", output.status.signal()?.into()),
        };
        exit.set(Exit { how, stdout: output.stdout, stderr: output.stderr }).ok()
    });
    Some(running)
}

/// Pretends to run a program. Returns `None` for an unknown program, or for arguments that it cannot read.
fn pretend(program: &str, words: &[&str], stdin: Vec<u8>) -> Option<Command> {
    let mut exit = Exit { how: ("exitcode", 0), stdout: Vec::new(), stderr: Vec::new() };
    let mut not_before = Instant::now();
    match (program, words) {
        ("echo", _) => exit.stdout = (words.join(" ") + "\n").into(),
        // `triage` is the program that examples/jobs.yaml names.
        ("triage", _) => exit.stdout = "suspicious\n".into(),
        ("hostname", []) => exit.stdout = "guest\n".into(),
        ("cat", _) => exit.stdout = stdin,
        ("exit", [code]) => exit.how = ("exitcode", code.parse().ok()?),
        ("signal", [signal]) => exit.how = ("signal", signal.parse().ok()?),
        ("sleep", [seconds]) => {
            not_before += Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?;
            exit.stdout = "done\n".into();
        }
        ("hex", [hex]) => exit.stdout = decode_hex(hex)?,
        ("flood", [length, hex]) => {
            let (length, pattern): (usize, _) = (length.parse().ok()?, decode_hex(hex)?);
            exit.stdout = pattern.repeat(length.checked_div(pattern.len())? + 1);
            exit.stdout.truncate(length);
            exit.stderr = exit.stdout.clone();
        }
        _ => return None,
    }
    Some(Command { not_before, exit: Arc::new(exit.into()) })
}

fn decode_hex(hex: &str) -> Option<Vec<u8>> {
    (0..hex.len()).step_by(2).map(|i| u8::from_str_radix(hex.get(i..i + 2)?, 16).ok()).collect()
}
