//! What a job asks of its pools. A job that one of them cannot serve is refused before it takes any VM.

use super::disks::{self, ACCOUNT};
use super::files::{SAMPLE, SCREENSHOTS, STREAMS, commands, is_device};
use crate::api::files::OutputFile;
use crate::api::job::{AnalysisJobSpec, Exec, Stage};
use crate::api::pool::{Shell, VmPoolSpec};
use serde::{Deserialize, Serialize};

/// The most bytes that Proxmox gives a program as its standard input.
const MAX_BARE_STDIN: usize = 65_536;
/// The commands of `after`, and each of a gateway's, travel in one request, which Proxmox VE 8 limits.
const MAX_COMMAND_BYTES: usize = 4096;

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Need {
    pub pool: String,
    pub feature: Feature,
    /// The pool with which a feature that concerns two pools compares this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other_pool: Option<String>,
    /// How many `Slots`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<i32>,
    /// The message for the job if the pool lacks the feature.
    pub refusal: String,
}

/// What a stage can need of a pool. `Shell` and `DiscStorage` are stored as the names of the recipe's fields for them.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    #[serde(rename = "workplace")]
    Shell,
    DiscStorage,
    /// A Windows pool must name a user, since the agent's account has no desktop.
    Desktop,
    /// One VM can have another's disks, or be its gateway, only in the same cluster.
    SameProxmox,
    /// Both pools must have their private networks on one bridge.
    SameBridge,
    /// The pools must have a node in common, unless their bridge spans the nodes.
    SameNode,
    Slots,
    /// The guest type must differ from a kept VM's, since an analysis has one VM of a guest type at a time.
    OtherGuestType,
    /// No pool has this feature: the fault is in the job.
    Impossible,
}

impl Need {
    /// Returns whether the need is met, or `None` if that depends on a pool that is not known.
    pub fn is_met<'a>(&self, pool_named: impl Fn(&str) -> Option<&'a VmPoolSpec>) -> Option<bool> {
        let pool = || pool_named(&self.pool);
        let other = || pool_named(self.other_pool.as_ref()?);
        Some(match self.feature {
            Feature::Shell => pool()?.shell().is_some(),
            Feature::DiscStorage => pool()?.disc_storage().is_some(),
            Feature::Desktop => pool()?
                .guest
                .as_ref()
                .is_none_or(|guest| guest.shell != Some(Shell::PowerShell) || guest.user.is_some()),
            Feature::SameProxmox => pool()?.proxmox.secret_ref == other()?.proxmox.secret_ref,
            Feature::SameBridge => {
                let [own, other] = [pool()?, other()?].map(|pool| Some(&pool.private_network()?.bridge));
                own.is_some() && own == other
            }
            Feature::SameNode => {
                // The node of a pool that lists none is its template's, which only Proxmox knows.
                let pools =
                    Some([pool()?, other()?]).filter(|pools| pools.iter().all(|pool| !pool.nodes.is_empty()))?;
                pools.iter().all(|pool| pool.private_network().is_some_and(|private| private.spans_nodes))
                    || pools[0].nodes.iter().any(|own| pools[1].nodes.iter().any(|other| own.name == other.name))
            }
            Feature::Slots => Some(pool()?.vmids().size()) >= self.slots,
            Feature::OtherGuestType => {
                self.other_pool.as_ref() != Some(&self.pool) && pool()?.guest_type != other()?.guest_type
            }
            Feature::Impossible => false,
        })
    }
}

fn need(stage: &Stage, feature: Feature, why: &str) -> Need {
    let Stage { name, pool, .. } = stage;
    let cure = match feature {
        Feature::Shell => format!("; set spec.guest.shell in pool \"{pool}\""),
        Feature::DiscStorage => format!("; set spec.guest.discStorage in pool \"{pool}\""),
        Feature::Desktop => format!("; set spec.guest.user in pool \"{pool}\""),
        Feature::SameProxmox => "; give both pools the same spec.proxmox.secretRef".into(),
        Feature::SameBridge => "; give both pools the same spec.isolation.private.bridge".into(),
        Feature::SameNode => "; give the pools a node in common".into(),
        Feature::Slots => format!("; widen spec.vmidRange of pool \"{pool}\""),
        Feature::OtherGuestType | Feature::Impossible => String::new(),
    };
    Need {
        pool: pool.clone(),
        feature,
        other_pool: None,
        slots: None,
        refusal: format!("stage \"{name}\" {why}{cure}"),
    }
}

/// Returns the needs of the stages from position `first` on.
pub fn needs(spec: &AnalysisJobSpec, first: usize) -> Vec<Need> {
    let too_large = spec.stages.first().filter(|_| first == 0).and_then(|stage| {
        Some(Need { refusal: super::object_size::fault_in_size(spec)?, ..need(stage, Feature::Impossible, "") })
    });
    too_large.into_iter().chain((first..spec.stages.len()).flat_map(|position| of_stage(spec, position))).collect()
}

fn of_stage(spec: &AnalysisJobSpec, position: usize) -> Vec<Need> {
    let (earlier, stage) = (&spec.stages[..position], &spec.stages[position]);
    let fault = fault_in_times(stage)
        .or_else(|| fault_in_commands(stage))
        .or_else(|| fault_in_gateway(stage))
        .or_else(|| stage.and_gateway().find_map(|stage| fault_in_inputs(spec, earlier, &stage)))
        .or_else(|| fault_in_disks(earlier, stage))
        .or_else(|| fault_in_outputs(stage));
    let own = [
        fault.map(|why| need(stage, Feature::Impossible, &why)),
        shell_need(stage),
        stage
            .detonate
            .as_ref()
            .map(|_| need(stage, Feature::Desktop, "would start its sample on Windows with no desktop")),
        passes_on_a_stream(spec, stage)
            .then(|| need(stage, Feature::Shell, "passes its stdout or stderr on, which only a script can keep")),
        stage.has_disc().then(|| need(stage, Feature::DiscStorage, "has inputs, which travel on a disc")),
        slots_need(&spec.stages, stage),
    ];
    let beside_kept = earlier.iter().filter(|earlier| earlier.keep).map(|kept| {
        let why = format!("keeps a VM of the guest type that stage \"{}\" asks for; remove keep", stage.name);
        let other_pool = Some(kept.pool.clone());
        Need { pool: stage.pool.clone(), other_pool, ..need(kept, Feature::OtherGuestType, &why) }
    });
    let beside_sources = earlier.iter().filter(|source| disks::reads(stage, &source.name)).map(|source| {
        let why = format!("reads the disks of stage \"{}\", which may be in another Proxmox", source.name);
        Need { other_pool: Some(source.pool.clone()), ..need(stage, Feature::SameProxmox, &why) }
    });
    own.into_iter().flatten().chain(beside_kept).chain(beside_sources).chain(of_gateway(stage)).collect()
}

fn of_gateway(stage: &Stage) -> Vec<Need> {
    let Some(gateway) = stage.gateway_as_stage() else { return Vec::new() };
    let beside_stage = |feature, but: &str| {
        let why = format!("is in pool \"{}\" and its gateway in \"{}\", {but}", stage.pool, gateway.pool);
        Need { other_pool: Some(stage.pool.clone()), ..need(&gateway, feature, &why) }
    };
    let disc = gateway
        .has_disc()
        .then(|| need(&gateway, Feature::DiscStorage, "gives its gateway inputs, which travel on a disc"));
    let always = [
        beside_stage(Feature::SameProxmox, "which may be in another Proxmox"),
        beside_stage(Feature::SameBridge, "which share no private network"),
        beside_stage(Feature::SameNode, "whose VMs cannot reach each other"),
        need(&gateway, Feature::Shell, "has a gateway, which only a script can start"),
    ];
    always.into_iter().chain(disc).collect()
}

fn slots_need(stages: &[Stage], stage: &Stage) -> Option<Need> {
    let slots = Some(disks::claims(stages).get(&*stage.pool)?.slots()).filter(|slots| *slots > 1)?;
    let why = format!(
        "is in a pool of which the job needs {slots} slots at once, since a VM whose disks are read keeps its own"
    );
    Some(Need { slots: Some(slots), ..need(stage, Feature::Slots, &why) })
}

fn passes_on_a_stream(spec: &AnalysisJobSpec, stage: &Stage) -> bool {
    let of_gateways = spec.stages.iter().flat_map(|stage| &stage.gateway).flat_map(|gateway| &gateway.inputs);
    let inputs = spec.stages.iter().flat_map(|stage| &stage.inputs).chain(of_gateways);
    let mut sources = inputs.filter_map(|input| input.from.as_ref()?.split_once('/'));
    sources.any(|(maker, output)| maker == stage.name && STREAMS.contains(&output))
}

pub fn needs_agent(stage: &Stage) -> bool {
    stage.exec.is_some() || stage.detonate.is_some() || !stage.outputs.is_empty()
}

pub fn names_sample(stage: &Stage) -> bool {
    stage.exec.iter().flat_map(|exec| &exec.command).any(|word| word.contains(SAMPLE))
}

pub fn shell_need(stage: &Stage) -> Option<Need> {
    let needs_path = names_sample(stage) && stage.inputs.iter().any(|input| input.sample);
    let why = (stage.detonate.as_ref().map(|_| "detonates its sample, which only a script can do"))
        .or(stage.exec.as_ref().and_then(beyond_bare_agent))
        .or(needs_path.then_some("uses $(SAMPLE), and only a script can copy the sample from its disc"))
        .or(stage.outputs.iter().find_map(beyond_bare_read))?;
    Some(need(stage, Feature::Shell, why))
}

fn beyond_bare_read(output: &OutputFile) -> Option<&'static str> {
    let is_absolute = output.path.starts_with('/') || output.path.get(1..3) == Some(":\\");
    (output.archive || !is_absolute || !output.path.is_ascii() || output.path.contains(['*', '?']))
        .then_some("has an output that is an archive or a pattern, or whose path is relative or not ASCII")
}

fn beyond_bare_agent(exec: &Exec) -> Option<&'static str> {
    // Proxmox sends UTF-8 but counts characters, so its message to the agent loses its end. One byte can be spared.
    let extra_bytes: usize = exec.command.iter().map(|word| word.len() - word.chars().count()).sum();
    if extra_bytes > 1 {
        Some("has a command that is not ASCII, which Proxmox would corrupt")
    } else if exec.stdin.len() > MAX_BARE_STDIN {
        Some("has more than 65536 bytes of stdin, which Proxmox would refuse")
    } else {
        None
    }
}

fn fault_in_times(stage: &Stage) -> Option<String> {
    let timed = stage.timed.as_ref().map(|timed| timed.seconds);
    let (seconds, limit) =
        (timed.or(stage.detonate.as_ref().map(|detonate| detonate.seconds))?, stage.timeout_seconds?);
    // The timeout counts from the hand-over, and a watch only from the sample's start.
    (seconds > limit || (seconds == limit && timed.is_none()))
        .then(|| format!("lasts {seconds} seconds, but would time out after {limit}; remove timeoutSeconds"))
}

fn fault_in_commands(stage: &Stage) -> Option<String> {
    if commands(stage).concat().iter().any(|word| word.contains('\0')) {
        return Some("has a NUL character in its command, which no system can pass on; use stdin".into());
    }
    let after_bytes: usize = stage.detonate.as_ref()?.after.iter().flat_map(|words| &words.0).map(String::len).sum();
    too_long(after_bytes, "detonate.after")
}

fn too_long(bytes: usize, field: &str) -> Option<String> {
    (bytes > MAX_COMMAND_BYTES).then(|| {
        format!("has more than {MAX_COMMAND_BYTES} bytes in {field}; put a script among its inputs, and run that")
    })
}

fn fault_in_gateway(stage: &Stage) -> Option<String> {
    let gateway = stage.gateway.as_ref()?;
    let is_own_pool =
        (gateway.pool == stage.pool).then(|| "has its gateway in its own pool; make a second pool for gateways".into());
    is_own_pool
        .or(too_long(gateway.start.concat().len(), "gateway.start"))
        .or(too_long(gateway.stop.concat().len(), "gateway.stop"))
}

fn fault_in_disks(earlier: &[Stage], stage: &Stage) -> Option<String> {
    if let Some(from) = repeated(stage.disks.iter().map(|disks| &disks.from)) {
        return Some(format!("lists the disks of \"{from}\" twice; remove one"));
    }
    stage.disks.iter().find_map(|disks| match (&disks.from, earlier.iter().find(|source| source.name == disks.from)) {
        (from, None) => Some(format!("has disks from \"{from}\", which is no earlier stage; correct the name")),
        (from, Some(source)) if source.keep => {
            Some(format!("reads the disks of stage \"{from}\", whose VM must be stopped for that; remove its keep"))
        }
        _ => None,
    })
}

fn fault_in_inputs(spec: &AnalysisJobSpec, earlier: &[Stage], stage: &Stage) -> Option<String> {
    let inputs = Vec::from_iter(stage.all_inputs());
    let is_made = |from: &str| {
        let (stage, output) = from.split_once('/').unwrap_or_default();
        let makes = |stage: &Stage| {
            stage.all_outputs().any(|made| made.name == output) || (stage.exec.is_some() && STREAMS.contains(&output))
        };
        earlier.iter().any(|earlier| earlier.name == stage && makes(earlier))
    };
    let names = inputs.iter().map(|input| input.name.as_deref().map_or("the sample".into(), str::to_lowercase));
    if let Some(name) = repeated(names) {
        return Some(format!("has {name} as an input twice; give each input a name of its own"));
    }
    inputs.iter().find_map(|input| match (&input.from, &input.name) {
        (Some(from), _) if !is_made(from) => {
            Some(format!("has an input from \"{from}\", which is no output of an earlier stage"))
        }
        (_, Some(name)) if name.eq_ignore_ascii_case(ACCOUNT) && !stage.disks.is_empty() => {
            Some(format!("has an input \"{name}\", which is the file that tells it of its disks; rename it"))
        }
        (_, Some(name)) if is_device(name) => {
            Some(format!("has an input \"{name}\", which Windows takes for a device; rename it"))
        }
        _ if input.sample && spec.sample.as_ref().is_none_or(|sample| sample.sha256.is_none()) => {
            Some("has the sample as an input; set spec.sample.sha256, or use sandpool submit".into())
        }
        _ => None,
    })
}

fn fault_in_outputs(stage: &Stage) -> Option<String> {
    if stage.all_outputs().any(|output| output.path.contains('\0')) {
        return Some("has a NUL character in an output's path, which no file has".into());
    }
    if stage.all_outputs().any(|output| output.path.contains("**")) {
        return Some(
            "has ** in an output's path, but a pattern cannot span folders; archive the folder instead".into(),
        );
    }
    let names = stage.all_outputs().map(|output| &*output.name).chain(STREAMS).chain([SCREENSHOTS]);
    repeated(names).map(|name| format!("has an output named \"{name}\", which is taken; rename it"))
}

fn repeated<T: Ord + Clone>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut seen = std::collections::BTreeSet::new();
    items.into_iter().find(|item| !seen.insert(item.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_stream_is_an_input_only_if_its_stage_has_a_shell() {
        let maker = json!({"name": "a", "pool": "p", "exec": {"command": ["true"]}});
        let taker = json!({"name": "b", "pool": "q", "worker": {}, "inputs": [{"name": "log", "from": "a/stdout"}]});
        let spec = serde_json::from_value(json!({"stages": [maker, taker]})).unwrap();
        let expected = r#"stage "a" passes its stdout or stderr on, which only a script can keep; set spec.guest.shell in pool "p""#;
        assert_eq!(needs(&spec, 0)[0].refusal, expected);
    }
}
