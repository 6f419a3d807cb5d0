//! Short ways to write pools and jobs, and to read their status.

use serde_json::{Value, json};

/// A pool whose guest type is its name, cloning template 9000. It allows the bridge that simulated templates are on.
pub fn pool(name: &str, min: u32, max: u32) -> Value {
    let spec = json!({
        "guestType": name,
        "vmidRange": {"min": min, "max": max},
        "template": {"vmid": 9000},
        "isolation": {"networks": [{"bridge": "vmbr9"}]},
    });
    json!({"apiVersion": "sandpool.dev/v1alpha1", "kind": "VmPool", "metadata": {"name": name}, "spec": spec})
}

/// A job with these stages. `name` may be `namespace/name`.
pub fn job(name: &str, stages: impl IntoIterator<Item = Value>) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    json!({
        "apiVersion": "sandpool.dev/v1alpha1",
        "kind": "AnalysisJob",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"stages": Value::from_iter(stages)},
    })
}

pub fn timed(name: &str, pool: &str, seconds: u32) -> Value {
    json!({"name": name, "pool": pool, "timed": {"seconds": seconds}})
}

pub fn worker(name: &str, pool: &str) -> Value {
    json!({"name": name, "pool": pool, "worker": {}})
}

/// A stage that runs `command`, which is split at spaces.
pub fn exec(name: &str, pool: &str, command: &str) -> Value {
    json!({"name": name, "pool": pool, "exec": {"command": Value::from_iter(command.split(' '))}})
}

pub fn range(min: u32, max: u32) -> Value {
    json!({"vmidRange": {"min": min, "max": max}})
}

/// The fields of a pool whose VMs get these tags, on the simulator's VLAN-aware bridge.
pub fn private(min: u32, max: u32) -> Value {
    json!({"isolation": {"networks": [], "private": {"bridge": "vmbr8", "vlans": {"min": min, "max": max}}}})
}

pub trait Manifest {
    /// Merges fields into an object's spec, or into a stage.
    fn with(self, fields: Value) -> Value;
    /// Returns the condition of this type in a status, if it is true.
    fn holds(&self, condition: &str) -> Option<&Value>;
    /// Returns the value as a string, or an empty string if it is not one.
    fn text(&self) -> &str;
}

impl Manifest for Value {
    fn with(mut self, fields: Value) -> Value {
        fn merge(target: &mut Value, fields: Value) {
            match fields {
                Value::Object(fields) if target.is_object() => {
                    fields.into_iter().for_each(|(key, value)| merge(&mut target[key], value))
                }
                value => *target = value,
            }
        }
        merge(if self.get("spec").is_some() { &mut self["spec"] } else { &mut self }, fields);
        self
    }

    fn holds(&self, condition: &str) -> Option<&Value> {
        self["conditions"].as_array()?.iter().find(|c| c["type"] == condition && c["status"] == "True")
    }

    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }
}

/// A report of `count` files, in which every name is meant to harm a page or a terminal.
pub fn hostile_report(count: usize) -> String {
    let name = |number: usize| format!("/{number}/<img src=x onerror=document.title=1>\u{202e}fdp\n.exe");
    let file = |number| {
        json!({"stage": "run", "volume": "sda1", "path": name(number), "change": "created", "kind": "file", "bytes": number,
            "sha256": crate::sha256(name(number)), "saved": true, "own": false})
    };
    let lookup = json!({"name": name(0), "type": "A", "count": 1});
    let report = json!({
        "version": 1,
        "counts": {"created": count, "changed": 0, "deleted": 0},
        "files": Value::from_iter((0..count).map(file)),
        "network": {"dns": [lookup], "http": [], "tls": [], "connections": []},
        "yara": [{"rule": name(0), "path": name(0).repeat(20)}],
        "notExamined": [{"what": name(0), "why": name(0)}],
    });
    report.to_string()
}

/// A job whose examining stage gives the sample back as its report. The pool must take discs.
pub fn job_with_report(name: &str, pool: &str, sha256: &str) -> Value {
    let report = json!({"name": "report", "path": "/disc/s", "maxBytes": 64 << 20});
    let examine = json!({"disks": [{"from": "run"}], "inputs": [{"sample": true, "name": "s"}], "outputs": [report]});
    job(name, [timed("run", pool, 0), timed("examine", pool, 0).with(examine)])
        .with(json!({"sample": {"name": "e\u{301}\u{202e}fdp.exe", "sha256": sha256}}))
}
