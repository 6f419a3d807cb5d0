//! What is allowed, but does not do what its author is likely to want. What cannot work at all is in `needs`.

use crate::api::containment::HoldWhen;
use crate::api::job::{AnalysisJobSpec, Stage};
use crate::api::pool::{ReadyWhen, VmPoolSpec};

pub fn of_pool(name: &str, spec: &VmPoolSpec) -> Vec<String> {
    let slots = spec.vmids().size();
    let shares = spec
        .sharing
        .iter()
        .flat_map(|sharing| sharing.namespaces.iter().map(|named| named.share).chain(sharing.default));
    let counts = [
        ("spec.warm", Some(spec.warm), slots),
        ("spec.autoscale.max", spec.autoscale.map(|autoscale| autoscale.max), slots),
        ("a max in spec.sharing", shares.filter_map(|share| share.max).max(), slots),
        ("spec.holds.max", spec.holds.map(|holds| holds.max), slots - 1),
    ];
    let beyond_slots = counts.into_iter().filter_map(|(field, count, most)| {
        let count = count.filter(|count| *count > most)?;
        Some(format!("{field} is {count}, but {slots} slots allow only {most}; lower it, or widen spec.vmidRange"))
    });
    let others = [
        (
            spec.autoscale.is_some_and(|autoscale| spec.warm > 0 && spec.warm >= autoscale.max),
            "spec.warm is a floor, and leaves spec.autoscale nothing to do; lower it",
        ),
        (
            !spec.nodes.is_empty() && spec.nodes.iter().all(|node| node.paused),
            "every node is paused, so its jobs will wait",
        ),
        (
            spec.readiness.until == ReadyWhen::Address && spec.isolation.is_none(),
            "spec.readiness waits for an address, but with no spec.isolation a VM may have no network card; name its bridge there",
        ),
        (
            spec.readiness.until == ReadyWhen::Address && spec.private_network().is_some(),
            "spec.readiness waits for an address, but on a private network nothing offers one before a stage's gateway; use GuestAgent",
        ),
        (
            spec.vmid_range.take_from.iter().any(|giver| giver == name),
            "spec.vmidRange.takeFrom names the pool itself; name the one that gives",
        ),
    ];
    let vlans = spec.private_network().map(|private| private.vlans.size()).filter(|vlans| *vlans < slots);
    let few_vlans = vlans.map(|vlans| {
        format!("each VM takes a tag, so only {vlans} of its {slots} slots can be in use at once; widen spec.isolation.private.vlans")
    });
    beyond_slots
        .chain(few_vlans)
        .chain(others.into_iter().filter(|(applies, _)| *applies).map(|(_, lint)| lint.into()))
        .collect()
}

/// Returns the warnings about a job. `pool_named` gives the pools that are known.
pub fn of_job<'a>(spec: &AnalysisJobSpec, pool_named: impl Fn(&str) -> Option<&'a VmPoolSpec>) -> Vec<String> {
    let lints = |stage: &Stage| {
        let lints = of_stage(stage, pool_named(&stage.pool));
        Vec::from_iter(lints.map(|lint| format!("stage \"{}\" {lint}", stage.name)))
    };
    spec.stages.iter().flat_map(lints).collect()
}

fn of_stage(stage: &Stage, pool: Option<&VmPoolSpec>) -> impl Iterator<Item = &'static str> {
    let (hold, window) = (stage.hold.zip(pool), stage.stale_lease_seconds);
    let lints = [
        (
            super::needs::names_sample(stage) && !stage.inputs.iter().any(|input| input.sample),
            "uses $(SAMPLE), which stays as it is; add inputs: [{sample: true}]",
        ),
        (
            stage.outputs.iter().any(|output| output.path.starts_with(['~', '$', '%']) || has_choice(&output.path)),
            "has an output whose path is taken as it stands, since ~, variables and braces are not expanded; write it out",
        ),
        (
            stage.detonate.as_ref().is_some_and(|detonate| {
                !detonate.command.is_empty() && !detonate.command.iter().any(|word| word.contains(super::files::SAMPLE))
            }),
            "has a detonate.command without $(SAMPLE), so Started does not show that the sample has run",
        ),
        (
            window.is_some() && stage.worker.is_none(),
            "has staleLeaseSeconds, which only a worker needs; did you mean timeoutSeconds?",
        ),
        (
            window.zip(pool).is_some_and(|(window, pool)| window > pool.stale_seconds()),
            "has a longer staleLeaseSeconds than its pool, whose own applies",
        ),
        (
            stage.keep && stage.hold.is_some_and(|hold| hold.when == HoldWhen::Always),
            "has keep, so it is held only if it fails",
        ),
        (
            hold.is_some_and(|(_, pool)| pool.holds.is_none()),
            "has a hold, which its pool does not allow; set the pool's spec.holds",
        ),
        (
            hold.is_some_and(|(hold, pool)| pool.holds.is_some_and(|holds| hold.seconds > holds.max_seconds)),
            "has a longer hold than its pool's holds.maxSeconds",
        ),
    ];
    lints.into_iter().filter(|(applies, _)| *applies).map(|(_, lint)| lint)
}

/// Returns whether a shell would expand the path's braces into several paths. A GUID in braces has no comma.
fn has_choice(path: &str) -> bool {
    path.split('{').skip(1).filter_map(|rest| rest.split_once('}')).any(|(inside, _)| inside.contains(','))
}

/// Returns the known name of which `name` looks like a misspelling.
pub fn likely_meant<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let near = known.into_iter().map(|known| (strsim::damerau_levenshtein(name, known), known));
    near.filter(|(edits, _)| *edits <= name.len() / 4).min().map(|(_, known)| known)
}
