//! The invariants of each parser of hostile input, whatever it is given. `scripts/fuzz` looks for inputs that break them.

mod access;
mod wire;

use crate::api::is_name;
use crate::guest::launch::{self, Launch};
use crate::guest::{command, live, look, snapshot};
use crate::model::digest::is_sha256;
use crate::model::files::{is_device, safe_name};
use crate::model::isolation;
use crate::model::live::{Action, Call, FaultKind};
use crate::model::marker::Marker;
use crate::model::properties::{Properties, is_on};
use crate::proxmox::config::{Card, Config, is_mac};
use crate::proxmox::replies::{self, Exit};
use crate::proxmox::tail::Tails;
use crate::proxmox::{Cause, Error, text_tail};
use crate::views::outputs;
use crate::views::report::Report;
use crate::views::submission::JobTemplate;
use reqwest::StatusCode;
use serde_json::{Value, json};

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 9] = [
    ("agent", agent),
    ("marker", marker),
    ("config", config),
    ("name", name),
    ("access", access::request),
    ("call", call),
    ("report", report),
    ("screen", wire::screen),
    ("zstd", wire::zstd),
];

fn assert_fit_for_a_log(message: &str) {
    assert!(message.chars().count() < 600 && !message.contains(char::is_control), "{message:?}");
}

fn agent(reply: &[u8]) {
    let mut tails = Tails::default();
    let (first, second) = reply.split_at(reply.len() / 2);
    assert!(tails.push(first) && tails.push(second));
    if let Ok(Some(whole)) = replies::exit(reply) {
        let cut = replies::exit(&tails.into_json()).ok().flatten().expect("cutting a reply leaves it readable");
        assert_eq!((cut.code, cut.signal), (whole.code, whole.signal));
        assert!(text_tail(&cut.stdout).0.len() <= 4096);
    }
    assert!(replies::file_piece(reply, 64).ok().is_none_or(|(content, _)| content.len() <= 64));
    let card = Card { mac: "bc:24:11:00:00:01".into(), plugged_in: true, bridge: None };
    let addresses = replies::addresses(reply, &[card]).unwrap_or_default();
    assert!(addresses.len() <= 16);
    for (ip, mac) in addresses {
        assert!(!ip.parse::<std::net::IpAddr>().expect("an address").is_loopback() && (mac.is_empty() || is_mac(&mac)));
    }
    let refusal = Error::of_body(StatusCode::INTERNAL_SERVER_ERROR, None, reply);
    for error in [replies::pid(reply).err(), replies::is_disk_full(reply).err(), Some(refusal)].into_iter().flatten() {
        assert_fit_for_a_log(&error.to_string());
    }

    // The same bytes are also tried as the guest's own words: in an error, and in the reports of the scripts.
    let words = json!({"message": format!("Agent error: {}", String::from_utf8_lossy(reply))}).to_string();
    let cause = Error::of_body(StatusCode::INTERNAL_SERVER_ERROR, None, words.as_bytes()).cause;
    assert!(matches!(cause, Cause::Guest | Cause::PidUnknown), "a guest passed for Proxmox: {cause:?}");
    if let Err(why) = command::read_report(&Exit { stdout: reply.into(), stderr: reply.into(), ..Exit::default() }) {
        assert_fit_for_a_log(&why);
    }
    match snapshot::read_report(reply, 1000) {
        Ok(snapshot::Snapshot { bytes, sha256, complaints, .. }) => {
            assert!(bytes <= 1000 && sha256.is_none_or(|sha256| is_sha256(&sha256)));
            assert_fit_for_a_log(&complaints.unwrap_or_default());
        }
        Err(why) => assert_fit_for_a_log(&why),
    }
    if let Launch::Refused(why) | Launch::Unconfirmed(why) = launch::read_answer(reply) {
        assert_fit_for_a_log(&why);
    }
    let clock = look::read_clock(reply);
    assert!(clock.time.is_none_or(f64::is_finite));
    assert_fit_for_a_log(&clock.boot.unwrap_or_default());
    let fault = live::read_fault(&String::from_utf8_lossy(reply), &Call::new(Action::Read("path".into())));
    assert!(!matches!(fault.kind, FaultKind::LeaseEnded | FaultKind::ResultLost | FaultKind::Unavailable));
}

fn call(line: &[u8]) {
    let Some(call) = serde_json::from_slice::<Call>(line).ok().filter(|call| call.objection().is_none()) else {
        return;
    };
    assert!(call.summary().chars().count() <= 1024 && !call.summary().contains('\0'));
    assert!(call.env.keys().all(|name| !name.is_empty() && !name.contains(['=', ' ', '\n'])));
    let again: Call = serde_json::from_value(json!(call)).expect("a call reads back");
    assert_eq!(json!(again), json!(call));
}

fn report(json: &[u8]) {
    for frame in outputs::frames(json).unwrap_or_default() {
        assert!(is_name(&frame.name), "{} would be a path", frame.name);
    }
    let Ok(report) = Report::parse(json) else { return };
    let (has_one_volume, is_narrow) = (report.has_one_volume(), |cell: &String| cell.chars().count() <= 64);
    // Only the last cell of a row may be as long as a sample likes.
    assert!(report.files.iter().all(|file| file.cells(has_one_volume)[..3].iter().all(is_narrow)));
    assert!(report.contacts().iter().all(|contact| contact.cells()[..2].iter().all(is_narrow)));
    assert_fit_for_a_log(&[report.files_heading(), report.network_heading(), report.yara_heading()].concat());
}

fn marker(description: &[u8]) {
    let description = String::from_utf8_lossy(description);
    let Some(found) = Marker::find(&description) else { return };
    assert!(description.lines().any(|line| line.trim_start().starts_with("sandpool ")));
    assert_eq!(Marker::find(&found.to_string()), Some(found), "a marker changes when it is written again");
}

fn config(reply: &[u8]) {
    let Ok(config) = serde_json::from_slice::<Config>(reply) else { return };
    assert!(config.memory_bytes() >= 0);
    assert!(config.cards().iter().all(|card| card.mac.is_empty() || is_mac(&card.mac)));
    assert!(config.disc_drive("discs").is_none_or(|key| config.options.contains_key(key)));
    assert!(config.free_drive().is_none_or(|key| !config.options.contains_key(key)));
    assert!(config.storages().iter().all(|storage| !storage.contains(':')));

    let rule = json!({"networks": [{"bridge": "lab", "vlan": 66}], "firewall": true});
    let rule = serde_json::from_value(rule).expect("a valid rule");
    let passes = |key: &str, value: &Value| isolation::breach(&rule, key, &Properties::of(value)).is_none();
    let passing = Vec::from_iter(config.options.iter().filter(|(key, value)| passes(key, value)).map(|(key, _)| key));
    for (key, card) in config.card_options() {
        if passing.iter().any(|passed| *passed == key) {
            let parts = Vec::from_iter(card.0.split(',').map(str::trim));
            assert!(parts.contains(&"bridge=lab") && !parts.iter().any(|part| part.starts_with("trunks=")));
        }
        let unplugged = card.with("link_down", "1");
        assert!(is_on(unplugged.get("link_down")) && unplugged.get("bridge") == card.get("bridge"));
    }
}

fn name(hostile: &[u8]) {
    let hostile = String::from_utf8_lossy(hostile);
    let safe = safe_name(&hostile);
    assert!((1..=60).contains(&safe.encode_utf16().count()), "Joliet cannot hold {safe:?} with a number before it");
    assert!(safe.len() <= 250, "{safe:?} is too long for a file system");
    assert!(
        !safe.contains(|c: char| c.is_control() || c.is_whitespace() || r#"/\:*?"'<>|$`;&()[]{}!#~%^"#.contains(c))
    );
    assert!(!safe.starts_with(['.', '-']) && !safe.ends_with('.') && !is_device(&safe), "{safe:?}");
    if is_name(&hostile) {
        assert!(
            hostile.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
                && !hostile.contains("..")
        );
    }
    let template =
        JobTemplate::of(&json!({"stages": [{"name": "a", "pool": "p", "worker": {}, "inputs": [{"sample": true}]}]}));
    let job = template.expect("a valid method").job("default", &hostile, &"0".repeat(64), None);
    assert!(is_name(&format!("{}k2m8x", job.metadata.generate_name.unwrap_or_default())));
}

#[test]
fn each_target_holds_for_its_seeds() {
    for (name, target) in TARGETS {
        let seeds = |ending| std::fs::read(format!("{}/tests/fuzz/seeds/{name}.{ending}", env!("CARGO_MANIFEST_DIR")));
        match seeds("hex") {
            Ok(seeds) => {
                seeds.trim_ascii().split(|byte| *byte == b'\n').for_each(|seed| target(&hex::decode(seed).unwrap()))
            }
            Err(_) => seeds("txt").unwrap().split_inclusive(|byte| *byte == b'\n').for_each(target),
        }
    }
}
