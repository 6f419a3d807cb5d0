//! What to store for a pool, and what its slots need. No I/O.

use crate::api::pool::{ABANDON, FINALIZER, ReadyWhen, TemplateBuild, VmPool, VmidRange};
use crate::api::sharing::NodeState;
use crate::fleet::survey::{Fault, Survey};
use crate::model::fair_share::Shares;
use crate::model::identity;
use crate::model::reasons::PoolFault;
use crate::model::work_folder::WorkFolder;
use crate::store::pools::{Counts, Pool, Recipe, distinct_templates};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use std::collections::BTreeMap;
use uuid::Uuid;

/// The pools named in `takeFrom`, each with the part of this pool's range that it has yet to drop.
type Givers = Vec<(String, Option<VmidRange>)>;

type Templates = BTreeMap<String, TemplateBuild>;

/// What Kubernetes has of a pool.
pub enum Spec<'a> {
    Gone,
    Unreadable(&'a str),
    /// The spec has no survey yet. The stored one stays in force, since a new template must be surveyed first.
    Unsurveyed(&'a VmPool),
    Surveyed {
        pool: &'a VmPool,
        survey: Survey,
        namespaces: Option<Vec<String>>,
        givers: Givers,
    },
}

/// Returns the pool as it should be stored, and the survey to report, if there is one.
pub fn wanted(uid: Uuid, spec: Spec, stored: Option<&Pool>) -> (Option<Pool>, Option<Survey>) {
    let (warm, mut wanted, survey) = match spec {
        Spec::Gone => (0, stored.cloned(), None),
        Spec::Unreadable(error) => {
            let fault = Fault::new(PoolFault::InvalidSpec, format!("cannot read this pool ({error}); correct it"));
            (0, stored.map(|pool| Pool { not_ready: Some(fault.reason), ..pool.clone() }), Some(fault.into()))
        }
        Spec::Unsurveyed(pool) => (pool.spec.warm, stored.cloned(), None),
        Spec::Surveyed { pool, survey, namespaces, givers } => (
            pool.spec.warm,
            Some(record(uid, pool, &survey, templates(pool, &survey, stored), namespaces, givers)),
            Some(survey),
        ),
    };
    wanted.iter_mut().for_each(|pool| pool.recipe.warm = warm.try_into().unwrap_or_default());
    (wanted, survey)
}

/// Returns each node's template. One that cannot be read just now is taken to be as it was, so that an outage replaces no VM.
fn templates(pool: &VmPool, survey: &Survey, stored: Option<&Pool>) -> Templates {
    let mut templates = stored.map(|stored| stored.recipe.templates.clone()).unwrap_or_default();
    let is_listed = |node: &String| survey.nodes.is_empty() || survey.nodes.iter().any(|listed| listed.name == *node);
    templates.retain(|node, template| is_listed(node) && pool.spec.template_vmids().contains(&template.vmid));
    let seen = survey.sources.iter().map(|source| {
        (source.node.clone(), TemplateBuild { vmid: source.template, fingerprint: source.fingerprint.clone() })
    });
    // A node that is away shares in the rebuild of its template, or else its return would count as another one.
    let rebuilds = seen
        .clone()
        .filter_map(|(node, now)| Some((templates.get(&node).filter(|was| was.vmid == now.vmid)?.clone(), now)));
    let rebuilds = BTreeMap::from_iter(rebuilds);
    for template in templates.values_mut() {
        *template = rebuilds.get(template).unwrap_or(template).clone();
    }
    templates.extend(seen);
    templates
}

/// Builds the stored form of a surveyed pool.
fn record(
    uid: Uuid,
    pool: &VmPool,
    survey: &Survey,
    templates: Templates,
    namespaces: Option<Vec<String>>,
    givers: Givers,
) -> Pool {
    let spec = &pool.spec;
    let in_maintenance = survey.nodes.iter().filter(|node| node.state == NodeState::Maintenance).map(|node| &node.name);
    let paused = spec.nodes.iter().filter(|node| node.paused).map(|node| &node.name);
    Pool {
        uid,
        name: pool.name_any(),
        guest_type: spec.guest_type.clone(),
        vmid_min: spec.vmid_range.min,
        vmid_max: spec.vmid_range.max,
        stale_seconds: spec.stale_seconds(),
        namespaces,
        paused: spec.paused,
        deleting: false,
        not_ready: survey.fault.as_ref().map(|fault| fault.reason),
        trouble: None,
        revision: identity::revision(spec, &distinct_templates(&templates)),
        recipe: Recipe {
            secret: spec.proxmox.secret_ref.name.clone(),
            name_prefix: spec.proxmox.name_prefix.clone(),
            resource_pool: spec.proxmox.resource_pool.clone(),
            max_operations: spec.proxmox.max_concurrent_operations,
            wait_for_agent: spec.readiness.until != ReadyWhen::Started,
            wait_for_address: spec.readiness.until == ReadyWhen::Address,
            ready_timeout_seconds: spec.readiness.timeout_seconds,
            sources: survey.sources.clone(),
            templates,
            work_folder: spec.guest.as_ref().and_then(WorkFolder::of),
            disc_storage: spec.disc_storage().cloned(),
            user: spec.guest.as_ref().and_then(|guest| guest.user.clone()),
            isolation: spec.isolation.clone(),
            holds: spec.holds,
            autoscale: spec.autoscale,
            shares: spec.sharing.as_ref().map(Shares::of),
            spare_storage_percent: spec.reserve.unwrap_or_default().storage_percent,
            nodes: survey.nodes.iter().map(|node| node.name.clone()).collect(),
            paused_nodes: paused.chain(in_maintenance).cloned().collect(),
            givers,
            warm: 0,
        },
    }
}

#[derive(Debug, PartialEq)]
pub enum Step {
    SetFinalizer(bool),
    Save,
    /// Mark the slots that have left the range.
    Drain,
    /// Add slots for the vmids in the range.
    Claim,
    /// Give up the slots of a deleted pool, although VMs may remain on them.
    Abandon,
    DropDrained,
    RetireSpares {
        keep: usize,
    },
    /// Remove the pool from the store.
    Forget,
}

impl Step {
    /// Returns whether the step relies on no other pool having taken vmids since it was planned.
    pub fn takes_vmids(&self) -> bool {
        matches!(self, Self::Save | Self::Drain | Self::Claim)
    }
}

/// Returns the steps to take, in order. `counts` are those of `stored`, and `warm` is how many spares are wanted now.
pub fn steps(
    object: Option<&ObjectMeta>,
    stored: Option<&Pool>,
    wanted: Option<&Pool>,
    counts: &Counts,
    warm: usize,
) -> Vec<Step> {
    if let Some(meta) = object {
        let has_finalizer = meta.finalizers.iter().flatten().any(|finalizer| finalizer == FINALIZER);
        let needs_finalizer = meta.deletion_timestamp.is_none() || (has_finalizer && stored.is_some());
        if has_finalizer != needs_finalizer {
            return vec![Step::SetFinalizer(needs_finalizer)];
        }
    }
    let Some(pool) = wanted.filter(|pool| !pool.deleting || stored.is_some()) else { return Vec::new() };
    let has_moved = stored.is_none_or(|old| (old.range(), old.deleting) != (pool.range(), pool.deleting));
    let misfit = has_moved || counts.misplaced > 0;
    let may_claim = !pool.deleting && pool.not_ready != Some(PoolFault::RangeOverlap);
    let annotation = object.and_then(|meta| meta.annotations.as_ref()?.get(ABANDON));
    let abandoned = pool.deleting && annotation.is_some_and(|value| value.trim().eq_ignore_ascii_case("true"));
    let keep = if pool.paused || pool.deleting { 0 } else { warm };
    let has_slots = counts.slots + counts.draining > 0;
    [
        (stored != Some(pool), Step::Save),
        (misfit, Step::Drain),
        (may_claim && (misfit || counts.slots != pool.range().size()), Step::Claim),
        (abandoned && has_slots, Step::Abandon),
        (counts.drained > 0, Step::DropDrained),
        (counts.spares > keep || counts.useless_spares > 0, Step::RetireSpares { keep }),
        (pool.deleting && !has_slots && (counts.discs == 0 || abandoned), Step::Forget),
    ]
    .into_iter()
    .filter_map(|(needed, step)| needed.then_some(step))
    .collect()
}

/// Returns whether the reason for which a job waits may have changed.
pub fn concerns_waiting_jobs(old: &Pool, new: &Pool) -> bool {
    let offer = |pool @ Pool { namespaces, recipe, .. }: &Pool| {
        let has = [recipe.work_folder.is_some(), recipe.disc_storage.is_some(), recipe.user.is_some()];
        let room = (pool.range(), recipe.shares.clone());
        (namespaces.clone(), has, room, recipe.secret.clone(), recipe.nodes.clone(), recipe.isolation.clone())
    };
    let state = |pool: &Pool| (pool.paused, pool.deleting, pool.not_ready, pool.trouble);
    state(old) != state(new) || offer(old) != offer(new)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn meta(deleting: bool, finalizer: bool, abandon: bool) -> ObjectMeta {
        let meta = json!({
            "deletionTimestamp": deleting.then_some("2000-01-01T00:00:00Z"),
            "finalizers": finalizer.then_some([FINALIZER]),
            "annotations": {ABANDON: abandon.to_string()},
        });
        serde_json::from_value(meta).unwrap()
    }

    fn pool(vmid_min: i32, vmid_max: i32, deleting: bool) -> Pool {
        Pool { vmid_min, vmid_max, deleting, ..Pool::default() }
    }

    #[test]
    fn a_node_that_is_away_shares_in_the_rebuild_of_its_template() {
        let spec = json!({"guestType": "linux", "vmidRange": {"min": 1, "max": 4}, "template": {"vmid": 9000}, "proxmox": {"secretRef": {"name": "s"}}});
        let object = VmPool::new("p", serde_json::from_value(spec).unwrap());
        let build = |fingerprint: &str| TemplateBuild { vmid: 9000, fingerprint: fingerprint.into() };
        let mut stored = Pool::default();
        stored.recipe.templates = ["a", "b"].map(|node| (node.into(), build("old"))).into();
        let source = json!({"node": "a", "template": 9000, "template_node": "a", "fingerprint": "new", "memory": 1});
        let survey = Survey { sources: vec![serde_json::from_value(source).unwrap()], ..Survey::default() };
        assert_eq!(distinct_templates(&templates(&object, &survey, Some(&stored))), [build("new")]);
    }

    #[test]
    fn a_pool_takes_only_the_steps_that_it_needs() {
        let (live, doomed) = (pool(1, 4, false), pool(1, 4, true));
        let overlapping = Pool { not_ready: Some(PoolFault::RangeOverlap), ..live.clone() };
        let full = Counts { slots: 4, ..Counts::default() };
        let draining = Counts { draining: 1, ..Counts::default() };
        for (meta, stored, wanted, counts, expected) in [
            (meta(false, false, false), None, &live, &full, "[SetFinalizer(true)]"),
            (meta(false, true, false), None, &live, &Counts::default(), "[Save, Drain, Claim]"),
            (meta(false, true, true), Some(&live), &live, &full, "[]"),
            (meta(false, true, false), Some(&overlapping), &overlapping, &Counts::default(), "[]"),
            (
                meta(false, true, false),
                Some(&live),
                &live,
                &Counts { spares: 1, ..full.clone() },
                "[RetireSpares { keep: 0 }]",
            ),
            (meta(true, true, false), Some(&doomed), &doomed, &draining, "[]"),
            (meta(true, true, true), Some(&doomed), &doomed, &draining, "[Abandon]"),
            (meta(true, true, false), Some(&doomed), &doomed, &Counts::default(), "[Forget]"),
            (meta(true, true, false), None, &doomed, &Counts::default(), "[SetFinalizer(false)]"),
        ] {
            assert_eq!(format!("{:?}", steps(Some(&meta), stored, Some(wanted), counts, 0)), expected);
        }
    }

    #[test]
    fn planning_again_after_acting_changes_nothing_and_no_lease_is_dropped() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let [old, mut wanted] = [(); 2].map(|()| pool(random.i32(1..9), random.i32(9..16), false));
            wanted.deleting = random.bool();
            // Each vmid maps to whether its slot is leased and whether it drains.
            let mut slots =
                BTreeMap::from_iter((old.vmid_min..=old.vmid_max).map(|vmid| (vmid, (random.u8(..9) == 0, false))));
            let leases = slots.values().filter(|(leased, _)| *leased).count();
            let (mut stored, mut has_finalizer) = (Some(old), true);
            let settles = (0..6).any(|_| {
                let is_out =
                    |vmid: i32| stored.as_ref().is_some_and(|pool| pool.deleting || !pool.range().contains(vmid));
                let count = |wanted: &dyn Fn(i32, bool, bool) -> bool| {
                    slots.iter().filter(|(vmid, (leased, drains))| wanted(**vmid, *leased, *drains)).count() as i32
                };
                let counts = Counts {
                    slots: count(&|_, _, drains| !drains),
                    draining: count(&|_, _, drains| drains),
                    drained: count(&|_, leased, drains| drains && !leased),
                    misplaced: count(&|vmid, _, drains| drains != is_out(vmid)),
                    ..Counts::default()
                };
                let steps = steps(
                    Some(&meta(wanted.deleting, has_finalizer, false)),
                    stored.as_ref(),
                    Some(&wanted),
                    &counts,
                    0,
                );
                for step in &steps {
                    match step {
                        Step::SetFinalizer(set) => has_finalizer = *set,
                        Step::Save => stored = Some(wanted.clone()),
                        Step::Drain => slots
                            .iter_mut()
                            .for_each(|(vmid, slot)| slot.1 |= wanted.deleting || !wanted.range().contains(*vmid)),
                        Step::Claim => (wanted.vmid_min..=wanted.vmid_max)
                            .for_each(|vmid| slots.entry(vmid).or_default().1 = false),
                        Step::DropDrained => slots.retain(|_, (leased, drains)| *leased || !*drains),
                        Step::Forget => stored = None,
                        other => panic!("seed {seed}: {other:?}"),
                    }
                }
                steps.is_empty()
            });
            assert!(settles && has_finalizer == (!wanted.deleting || leases > 0), "seed {seed}");
            assert_eq!(slots.values().filter(|(leased, _)| *leased).count(), leases, "seed {seed}");
        }
    }
}
