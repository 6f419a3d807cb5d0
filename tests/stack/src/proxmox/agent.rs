//! The QEMU guest agent, and the few programs that a simulated guest can run.
//!
//! | Command | Does |
//! |---|---|
//! | `echo ARGS…` | Prints its arguments and a newline |
//! | `cat` | Copies stdin to stdout |
//! | `exit N`, `signal N` | Ends that way |
//! | `sleep SECONDS` | Waits, then prints `done` |
//! | `hex HEX` | Prints those bytes |
//! | `flood BYTES HEX` | Repeats those bytes to that length, on stdout and stderr |

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::guest::{Action, Actor, Guest, mac};
use super::params::missing;
use super::reply::Reply;
use super::routes::Request;
use super::settings::pause;
use super::state::{Cluster, State};

const OUTPUT_CAP: usize = 16 << 20;

#[derive(Clone, Debug, Default)]
pub struct Agent {
    pub silent: bool,
    commands: HashMap<u32, Command>,
    launched: u32,
}

impl Agent {
    pub fn forget_commands(&mut self) {
        self.commands.clear();
    }
}

/// Returns how long it is until the agent answers.
fn time_to_answer(state: &mut State, request: &Request) -> Result<Duration, String> {
    let boot_time = state.settings.boot_time;
    let vm = state.vm(&request.node, request.vmid)?;
    if !vm.enabled("agent") {
        return Err("No QEMU guest agent configured".into());
    }
    let boot = vm.boot.ok_or_else(|| format!("VM {} is not running", vm.vmid))?;
    Ok(if vm.agent.silent { Duration::MAX } else { boot_time.saturating_sub(boot.at.elapsed()) })
}

/// Every call first pings the agent, and keeps its API worker while it waits.
async fn reach(cluster: &Cluster, request: &Request) -> Result<(), String> {
    let timeout = cluster.state().settings.agent_timeout;
    let wait = time_to_answer(&mut cluster.state(), request)?;
    pause(wait.min(timeout)).await;
    match time_to_answer(&mut cluster.state(), request) {
        Ok(Duration::ZERO) => Ok(()),
        _ => Err("QEMU guest agent is not running".into()),
    }
}

pub async fn ping(cluster: &Cluster, request: &Request) -> Reply {
    reach(cluster, request).await?;
    Ok(json!({"result": {}}))
}

pub async fn interfaces(cluster: &Cluster, request: &Request) -> Reply {
    reach(cluster, request).await?;
    let mut state = cluster.state();
    let leased_after = state.settings.boot_time.saturating_add(state.settings.address_time);
    let vm: &Guest = state.vm(&request.node, request.vmid)?;
    let address = |ip: &str, prefix: u8| {
        let family = if ip.contains(':') { "ipv6" } else { "ipv4" };
        json!({"ip-address": ip, "ip-address-type": family, "prefix": prefix})
    };
    let [.., a, b, c] = vm.instance.to_be_bytes();
    let ipv4 = if vm.boot.is_some_and(|boot| boot.at.elapsed() >= leased_after) {
        address(&format!("10.{a}.{b}.{c}"), 8)
    } else {
        address(&format!("169.254.{b}.{c}"), 16)
    };
    Ok(json!({"result": [
        {
            "name": "lo",
            "hardware-address": "00:00:00:00:00:00",
            "ip-addresses": [address("127.0.0.1", 8), address("::1", 128)],
        },
        {
            "name": "eth0",
            "hardware-address": mac(vm.instance).to_lowercase(),
            "ip-addresses": [address(&format!("fe80::be24:11ff:fe{a:02x}:{b:02x}{c:02x}"), 64), ipv4],
        },
    ]}))
}

pub async fn exec(cluster: &Cluster, request: &Request) -> Reply {
    let Request { node, vmid, params, .. } = request;
    let (program, args) = params.list("command").split_first().ok_or_else(|| missing("command"))?;
    reach(cluster, request).await?;
    let stdin = params.get("input-data").unwrap_or_default();
    let command = Command::launch(program, args, stdin).ok_or_else(|| {
        format!(
            "Agent error: Guest agent command failed, error was 'Failed to execute child process \
             “{program}” (No such file or directory)'"
        )
    })?;
    let mut state = cluster.state();
    let agent = &mut state.vm(node, *vmid)?.agent;
    agent.launched += 1;
    let pid = 1000 + agent.launched;
    agent.commands.insert(pid, command);
    state.note(*vmid, Actor::Api, Action::Exec);
    Ok(json!({"pid": pid}))
}

/// Reading a finished command's result makes the agent forget it.
pub async fn exec_status(cluster: &Cluster, request: &Request) -> Reply {
    let pid = request.params.number("pid").ok_or_else(|| missing("pid"))?;
    reach(cluster, request).await?;
    let mut state = cluster.state();
    let unknown = match state.settings.version {
        ..9 => "Agent error: Invalid parameter 'pid'",
        _ => "Agent error: PID ld does not exist",
    };
    let commands = &mut state.vm(&request.node, request.vmid)?.agent.commands;
    if commands.get(&pid).is_some_and(|command| command.began.elapsed() < command.takes) {
        return Ok(json!({"exited": 0}));
    }
    let command = commands.remove(&pid).ok_or_else(|| unknown.to_string())?;
    drop(state);
    Ok(command.result())
}

#[derive(Clone, Debug)]
struct Command {
    began: Instant,
    takes: Duration,
    /// `exitcode` or `signal`, and its value.
    end: (&'static str, i64),
    output: Vec<u8>,
    /// Repeats the output to this length, on both streams.
    flood: Option<usize>,
}

impl Command {
    /// `None` for an unknown program, or arguments that it cannot read.
    fn launch(program: &str, args: &[String], stdin: &str) -> Option<Self> {
        let mut command = Self {
            began: Instant::now(),
            takes: Duration::ZERO,
            end: ("exitcode", 0),
            output: Vec::new(),
            flood: None,
        };
        match (program, args) {
            ("echo", _) => command.output = (args.join(" ") + "\n").into(),
            // The program that examples/jobs.yaml names.
            ("triage", _) => command.output = "suspicious\n".into(),
            ("cat", _) => command.output = stdin.into(),
            ("exit", [code]) => command.end = ("exitcode", code.parse().ok()?),
            ("signal", [signal]) => command.end = ("signal", signal.parse().ok()?),
            ("sleep", [seconds]) => {
                command.takes = Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?;
                command.output = "done\n".into();
            }
            ("hex", [hex]) => command.output = decode_hex(hex)?,
            ("flood", [length, hex]) => {
                command.output = decode_hex(hex).filter(|pattern| !pattern.is_empty())?;
                command.flood = Some(length.parse().ok()?);
            }
            _ => return None,
        }
        Some(command)
    }

    fn result(self) -> Value {
        let mut result = json!({"exited": 1, self.end.0: self.end.1});
        let length = self.flood.unwrap_or(self.output.len());
        if length == 0 {
            return result;
        }
        // Proxmox turns each byte into the code point of that number, whatever the encoding.
        let latin1 = |bytes: &[u8]| bytes.iter().copied().map(char::from).collect::<String>();
        let (kept, period) = (length.min(OUTPUT_CAP), self.output.len());
        let text = latin1(&self.output).repeat(kept / period) + &latin1(&self.output[..kept % period]);
        for stream in if self.flood.is_some() { &["out", "err"][..] } else { &["out"] } {
            result[format!("{stream}-data")] = text.as_str().into();
            if kept < length {
                result[format!("{stream}-truncated")] = 1.into();
            }
        }
        result
    }
}

fn decode_hex(hex: &str) -> Option<Vec<u8>> {
    (0..hex.len()).step_by(2).map(|i| u8::from_str_radix(hex.get(i..i + 2)?, 16).ok()).collect()
}
