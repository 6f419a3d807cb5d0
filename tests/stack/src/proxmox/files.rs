//! The files of a guest that never boots: those on its disc under `/disc`, and `/dev/zero`.
//! With [`Runs::HostPrograms`], it has this machine's files instead.

use std::io::{Read, Seek, SeekFrom};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::agent::Answer;
use super::guest::{Guest, Runs};

fn read(vm: &Guest, path: &str, offset: u64, count: u64) -> std::io::Result<Vec<u8>> {
    let mut content = Vec::new();
    if vm.runs == Runs::HostPrograms {
        let mut file = std::fs::File::open(path)?;
        file.seek(SeekFrom::Start(offset))?;
        file.take(count).read_to_end(&mut content)?;
    } else if path == "/dev/zero" {
        content.resize(count as usize, 0);
    } else {
        let mut files = vm.disc.iter().flat_map(|disc| disc.files());
        let (_, file) = files.find(|(name, _)| path == format!("/disc/{name}")).ok_or(std::io::ErrorKind::NotFound)?;
        content.extend(file.iter().skip(offset as usize).take(count as usize));
    }
    Ok(content)
}

pub fn answer(vm: &mut Guest, command: &str, arguments: &Value) -> Answer {
    let number = |key: &str| arguments[key].as_u64().unwrap_or_default();
    if command == "open" {
        let path = arguments["path"].as_str().unwrap_or_default();
        if arguments["mode"] == "wb" && vm.runs == Runs::HostPrograms {
            std::fs::write(path, "").map_err(|error| format!("failed to open file '{path}' (mode: 'wb'): {error}"))?;
        }
        read(vm, path, 0, 0)
            .map_err(|_| format!("failed to open file '{path}' (mode: 'r'): No such file or directory"))?;
        let handle = u64::from(fastrand::u32(..));
        vm.agent.open_files.insert(handle, (path.into(), 0));
        return Ok(handle.into());
    }
    let (path, offset) = vm.agent.open_files.remove(&number("handle")).ok_or("handle has not been found")?;
    let (offset, reply) = match command {
        "seek" => (number("offset"), json!({})),
        "write" if vm.runs == Runs::HostPrograms => {
            let content = BASE64_STANDARD
                .decode(arguments["buf-b64"].as_str().unwrap_or_default())
                .map_err(|_| "Base64 data is invalid")?;
            std::fs::write(&path, &content).map_err(|error| format!("failed to write to file: {error}"))?;
            (offset, json!({"count": content.len(), "eof": false}))
        }
        "read" => {
            let content =
                read(vm, &path, offset, number("count")).map_err(|error| format!("failed to read file: {error}"))?;
            let count = content.len() as u64;
            (
                offset + count,
                json!({"count": count, "eof": count < number("count"), "buf-b64": BASE64_STANDARD.encode(content)}),
            )
        }
        _ => return Ok(json!({})),
    };
    vm.agent.open_files.insert(number("handle"), (path, offset));
    Ok(reply)
}
