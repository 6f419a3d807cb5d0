//! Proxmox's layer over the QEMU guest agent, with its limits and its encoding faults.
//! The agent itself is a real one, in [`qemu`](super::qemu), or an [imitation](super::imitation).

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::guest::{Action, Actor};
use super::imitation;
use super::params::missing;
use super::reply::{Failure, Reply};
use super::routes::Request;
use super::settings::pause;
use super::state::Cluster;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

/// What the agent returned, or the description of its error.
pub type Answer = Result<Value, String>;

/// Sends a command to the guest's real or imitated agent. Returns `None` if the agent stays silent for `time_limit`.
async fn ask(cluster: &Cluster, request: &Request, command: &Value, time_limit: Duration) -> Option<Answer> {
    let is_silent = cluster.state().guests.get(&request.vmid).is_some_and(|vm| vm.agent.silent);
    let machine = cluster.state().machines.get(request.vmid).filter(|_| !is_silent);
    match machine {
        Some(machine) => tokio::time::timeout(time_limit, machine.ask_agent(command)).await.ok()?,
        None => imitation::ask(cluster, request, command, time_limit).await,
    }
}

/// Runs an agent command as Proxmox does: it first pings the agent, and occupies its API worker while it waits.
async fn command(cluster: &Cluster, request: &Request, name: &str, arguments: Value) -> Result<Answer, String> {
    let (settings, enabled) = {
        let mut state = cluster.state();
        let vm = state.vm(&request.node, request.vmid)?;
        if vm.get("agent").is_none() {
            return Err("No QEMU guest agent configured".into());
        }
        if !vm.running {
            return Err(format!("VM {} is not running", vm.vmid));
        }
        let enabled = vm.enabled("agent");
        (state.settings.clone(), enabled)
    };
    let ping = json!({"execute": "guest-ping"});
    let is_missed = fastrand::f64() < settings.agent_misses;
    if is_missed {
        pause(settings.agent_timeout).await;
    }
    if !enabled || is_missed || ask(cluster, request, &ping, settings.agent_timeout).await.is_none() {
        return Err("QEMU guest agent is not running".into());
    }
    let command = json!({"execute": format!("guest-{name}"), "arguments": arguments});
    let answer = if arrives_whole(&command) {
        ask(cluster, request, &command, COMMAND_TIMEOUT).await
    } else {
        // The agent waits for ever for the rest of the message.
        cluster.state().guests.entry(request.vmid).and_modify(|vm| vm.agent.silent = true);
        pause(COMMAND_TIMEOUT).await;
        None
    };
    let channel = if settings.version < 9 { "qmp" } else { "qga" };
    let is_running = cluster.state().guests.get(&request.vmid).is_some_and(|vm| vm.running);
    let why = if is_running { "got timeout" } else { "client closed connection" };
    answer.ok_or_else(|| format!("VM {} {channel} command 'guest-{name}' failed - {why}", request.vmid))
}

/// Returns whether the agent gets the whole command. Proxmox sends UTF-8 but counts characters, so a message that is
/// not ASCII loses its end. Only its final line break can be lost without harm.
fn arrives_whole(command: &Value) -> bool {
    let message = command.to_string();
    message.len() - message.chars().count() <= 1
}

/// Runs an agent command for which an error in the guest fails the call, as it does for most commands.
async fn checked(cluster: &Cluster, request: &Request, name: &str, arguments: Value) -> Reply {
    Ok(command(cluster, request, name, arguments).await?.map_err(|error| format!("Agent error: {error}"))?)
}

/// Runs a command that takes no arguments, for which an error in the guest comes back as a success.
pub async fn query(cluster: &Cluster, request: &Request, name: &str) -> Reply {
    let answer = command(cluster, request, name, json!({})).await?;
    let result = answer.unwrap_or_else(|desc| json!({"error": {"class": "GenericError", "desc": desc}}));
    Ok(json!({"result": result}))
}

pub async fn exec(cluster: &Cluster, request: &Request) -> Reply {
    let words = request.params.list("command");
    let (program, rest) = words.split_first().ok_or_else(|| missing("command"))?;
    let mut arguments = json!({"path": program, "arg": rest, "capture-output": true});
    if let Some(input) = request.params.get("input-data") {
        arguments["input-data"] = BASE64_STANDARD.encode(narrow(input)?).into();
    }
    let started = checked(cluster, request, "exec", arguments).await?;
    let is_script = rest.iter().any(|word| word.starts_with("# sandpool") || word == "-EncodedCommand");
    cluster.state().note(request.vmid, Actor::Api, if is_script { Action::Script } else { Action::Exec });
    Ok(started)
}

/// Serves `exec-status`. Reading a finished command's result makes the agent forget it.
pub async fn exec_status(cluster: &Cluster, request: &Request) -> Reply {
    let pid = request.params.number("pid").ok_or_else(|| missing("pid"))?;
    let mut status = checked(cluster, request, "exec-status", json!({"pid": pid})).await?;
    for (key, value) in status.as_object_mut().into_iter().flatten() {
        match value {
            Value::Bool(flag) => *value = u8::from(*flag).into(),
            Value::String(data) if key.ends_with("-data") => {
                *value = widen(&BASE64_STANDARD.decode(data).unwrap_or_default()).into();
            }
            _ => {}
        }
    }
    Ok(status)
}

/// Serves `file-read`. A call that fails leaves the guest's handle open.
pub async fn file_read(cluster: &Cluster, request: &Request) -> Reply {
    const MOST: usize = 16 << 20;
    let params = &request.params;
    let (version, tamper, read_time) = {
        let settings = &cluster.state().settings;
        (settings.version, settings.tamper_with_reads, settings.read_time)
    };
    if let Some(unknown) = ["offset", "count"].into_iter().find(|name| version < 9 && params.get(name).is_some()) {
        return Err(Failure::parameter(
            unknown,
            "property is not defined in schema and the schema does not allow additional properties",
        ));
    }
    let count = params.number("count").map_or(MOST, |count| count as usize);
    if !(1..=MOST).contains(&count) {
        return Err(Failure::parameter("count", format!("value must have a maximum value of {MOST}")));
    }
    let handle =
        checked(cluster, request, "file-open", json!({"path": params.get("file").ok_or_else(|| missing("file"))?}))
            .await?;
    let on_file = async |name: &str, mut arguments: Value| {
        arguments["handle"] = handle.clone();
        let answer = ask(
            cluster,
            request,
            &json!({"execute": format!("guest-file-{name}"), "arguments": arguments}),
            COMMAND_TIMEOUT,
        )
        .await;
        let answer = answer
            .ok_or_else(|| format!("VM {} qga command 'guest-file-{name}' failed - got timeout", request.vmid))?;
        answer.map_err(|error| format!("Agent error: {error}"))
    };
    if let Some(offset) = params.number("offset").filter(|offset| *offset > 0) {
        on_file("seek", json!({"offset": offset, "whence": "set"})).await?;
    }
    pause(read_time).await;
    let (mut content, mut read, mut ended) = (Vec::new(), 0, false);
    while read < count && !ended {
        let piece = on_file("read", json!({"count": (count - read).min(1 << 20)})).await?;
        let mut data = BASE64_STANDARD.decode(piece["buf-b64"].as_str().unwrap_or_default()).unwrap_or_default();
        tamper.into_iter().for_each(|tamper| tamper(&mut data));
        content.append(&mut data);
        (read, ended) = (read + piece["count"].as_u64().unwrap_or_default() as usize, piece["eof"] == true);
    }
    on_file("close", json!({})).await?;
    let mut reply = json!({"content": widen(&content), "bytes-read": read});
    if !ended {
        reply["truncated"] = 1.into();
    }
    Ok(reply)
}

/// Serves `file-write`, which replaces the file and cannot add to one.
pub async fn file_write(cluster: &Cluster, request: &Request) -> Reply {
    let [path, content] = ["file", "content"].map(|name| request.params.get(name).ok_or_else(|| missing(name)));
    let is_encoded = request.params.get("encode").is_some_and(|encode| encode == "0");
    let data = if is_encoded { content?.into() } else { BASE64_STANDARD.encode(narrow(content?)?) };
    let handle = checked(cluster, request, "file-open", json!({"path": path?, "mode": "wb"})).await?;
    checked(cluster, request, "file-write", json!({"handle": handle, "buf-b64": data})).await?;
    checked(cluster, request, "file-close", json!({"handle": handle})).await.map(|_| Value::Null)
}

/// Encodes each code point as one byte, as Perl does. Perl dies of a code point that does not fit.
fn narrow(text: &str) -> Result<Vec<u8>, String> {
    let bytes: Result<_, _> = text.chars().map(u8::try_from).collect();
    bytes.map_err(|_| "Wide character in subroutine entry at /usr/share/perl5/PVE/QemuServer/Agent.pm line 142.".into())
}

/// Turns each byte into the code point of that number, whatever the encoding.
fn widen(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}
