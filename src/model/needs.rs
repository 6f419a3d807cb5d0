//! What a job asks of its pools. A job that one of them cannot serve is refused before it takes any VM.

use super::files::{SAMPLE, SCREENSHOTS, STREAMS, is_device};
use crate::api::files::OutputFile;
use crate::api::job::{AnalysisJobSpec, Exec, Stage};
use crate::api::pool::VmPoolSpec;
use serde::{Deserialize, Serialize};

/// The most bytes that Proxmox gives a program as its standard input.
const MAX_BARE_STDIN: usize = 65_536;

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Need {
    pub pool: String,
    pub feature: Feature,
    /// For `OtherGuestType`, the pool of the kept VM, whose guest type must differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_pool: Option<String>,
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
    /// The guest type must differ from a kept VM's, since an analysis has one VM of a guest type at a time.
    OtherGuestType,
    /// No pool has this feature: the fault is in the job.
    Impossible,
}

impl Need {
    /// Returns whether the need is met, or `None` if that depends on a pool that is not known.
    pub fn is_met<'a>(&self, pool_named: impl Fn(&str) -> Option<&'a VmPoolSpec>) -> Option<bool> {
        match &self.kept_pool {
            _ if self.feature == Feature::Impossible => Some(false),
            Some(kept) => {
                Some(*kept != self.pool && pool_named(kept)?.guest_type != pool_named(&self.pool)?.guest_type)
            }
            None => Some(self.feature.is_in(pool_named(&self.pool)?)),
        }
    }
}

impl Feature {
    pub fn is_in(self, pool: &VmPoolSpec) -> bool {
        let Some(guest) = &pool.guest else { return false };
        match self {
            Self::Shell => guest.shell.is_some(),
            Self::DiscStorage => guest.disc_storage.is_some(),
            Self::OtherGuestType | Self::Impossible => false,
        }
    }
}

fn need(stage: &Stage, feature: Feature, why: &str) -> Need {
    let Stage { name, pool, .. } = stage;
    let cure = match feature {
        Feature::Shell => format!("; set spec.guest.shell in pool \"{pool}\""),
        Feature::DiscStorage => format!("; set spec.guest.discStorage in pool \"{pool}\""),
        Feature::OtherGuestType | Feature::Impossible => String::new(),
    };
    Need { pool: pool.clone(), feature, kept_pool: None, refusal: format!("stage \"{name}\" {why}{cure}") }
}

/// Returns the needs of the stages from position `first` on.
pub fn needs(spec: &AnalysisJobSpec, first: usize) -> Vec<Need> {
    let of_stage = |(position, stage): (usize, &Stage)| {
        let fault = fault_in_times(stage)
            .or_else(|| fault_in_command(stage))
            .or_else(|| fault_in_inputs(spec, position))
            .or_else(|| fault_in_outputs(stage));
        let disc =
            (!stage.inputs.is_empty()).then(|| need(stage, Feature::DiscStorage, "has inputs, which travel on a disc"));
        let beside_kept = spec.stages[..position].iter().filter(|earlier| earlier.keep).map(move |kept| {
            let why = format!("keeps a VM of the guest type that stage \"{}\" asks for; remove keep", stage.name);
            Need {
                pool: stage.pool.clone(),
                kept_pool: Some(kept.pool.clone()),
                ..need(kept, Feature::OtherGuestType, &why)
            }
        });
        let streams = passes_on_a_stream(spec, stage)
            .then(|| need(stage, Feature::Shell, "passes its stdout or stderr on, which only a script can keep"));
        let own = [fault.map(|why| need(stage, Feature::Impossible, &why)), shell_need(stage), streams, disc];
        Vec::from_iter(own.into_iter().flatten().chain(beside_kept))
    };
    let too_large = spec.stages.first().filter(|_| first == 0).and_then(|stage| {
        Some(Need { refusal: super::object_size::fault_in_size(spec)?, ..need(stage, Feature::Impossible, "") })
    });
    too_large.into_iter().chain(spec.stages.iter().enumerate().skip(first).flat_map(of_stage)).collect()
}

fn passes_on_a_stream(spec: &AnalysisJobSpec, stage: &Stage) -> bool {
    let inputs = spec.stages.iter().flat_map(|stage| &stage.inputs);
    let mut sources = inputs.filter_map(|input| input.from.as_ref()?.split_once('/'));
    sources.any(|(maker, output)| maker == stage.name && STREAMS.contains(&output))
}

pub fn names_sample(stage: &Stage) -> bool {
    stage.exec.iter().flat_map(|exec| &exec.command).any(|word| word.contains(SAMPLE))
}

pub fn shell_need(stage: &Stage) -> Option<Need> {
    let needs_path = names_sample(stage) && stage.inputs.iter().any(|input| input.sample);
    let why = (stage.exec.as_ref().and_then(beyond_bare_agent))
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
    let (seconds, limit) = (stage.timed.as_ref()?.seconds, stage.timeout_seconds?);
    (seconds > limit)
        .then(|| format!("lasts {seconds} seconds, but would time out after {limit}; remove timeoutSeconds"))
}

fn fault_in_command(stage: &Stage) -> Option<String> {
    let has_nul = stage.exec.as_ref()?.command.iter().any(|word| word.contains('\0'));
    has_nul.then(|| "has a NUL character in its command, which no system can pass on; use stdin".into())
}

fn fault_in_inputs(spec: &AnalysisJobSpec, position: usize) -> Option<String> {
    let (earlier, inputs) = (&spec.stages[..position], &spec.stages[position].inputs);
    let is_made = |from: &str| {
        let (stage, output) = from.split_once('/').unwrap_or_default();
        let makes = |stage: &Stage| {
            stage.outputs.iter().any(|made| made.name == output) || (stage.exec.is_some() && STREAMS.contains(&output))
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
    if stage.outputs.iter().any(|output| output.path.contains('\0')) {
        return Some("has a NUL character in an output's path, which no file has".into());
    }
    if stage.outputs.iter().any(|output| output.path.contains("**")) {
        return Some(
            "has ** in an output's path, but a pattern cannot span folders; archive the folder instead".into(),
        );
    }
    let names = stage.outputs.iter().map(|output| &*output.name).chain(STREAMS).chain([SCREENSHOTS]);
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
