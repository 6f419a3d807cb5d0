//! The pools, their problems, and who has leased their VMs.

use crate::api::conditions::holding;
use crate::api::containment::Console;
use crate::api::job::{AnalysisJob, Phase, Stage};
use crate::api::pool::{VmPool, VmPoolStatus, VmidRange};
use crate::model::fair_share::Shares;
use crate::model::lints;
use crate::model::reasons::{PoolFault, PoolState, Reason, Wait};
use crate::store::history::Record;
use crate::store::slot_states::{SlotRun, SlotState};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

#[derive(Serialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub name: String,
    pub vmid_range: VmidRange,
    #[serde(skip)]
    pub shares: Option<Shares>,
    #[serde(skip)]
    lints: Vec<String>,
    #[serde(flatten)]
    pub status: VmPoolStatus,
    #[serde(skip)]
    is_deleted: bool,
}

/// A lease, as its job's status shows it.
#[derive(Serialize, Clone, PartialEq)]
pub struct LiveLease {
    pub pool: String,
    /// The VM's id, which is unknown until hand-over.
    pub vmid: Option<i32>,
    pub node: Option<String>,
    pub namespace: String,
    pub job: String,
    pub stage: String,
    pub state: &'static str,
    pub since: Option<Timestamp>,
    pub sample: Option<String>,
    #[serde(rename = "heldUntil", skip_serializing_if = "Option::is_none")]
    pub held_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub consoles: Vec<Console>,
}

impl LiveLease {
    pub fn holder(&self) -> String {
        format!("{}/{}", self.namespace, self.job).trim_start_matches('/').into()
    }

    /// Converts the record of a live lease that was taken through SQL, as SandGNAT's workers do. A job's gives `None`.
    pub fn through_sql(record: Record) -> Option<Self> {
        record.job.is_none().then(|| Self {
            pool: record.pool.unwrap_or_default(),
            vmid: Some(record.vmid),
            node: record.node,
            namespace: String::new(),
            job: record.analysis_id.map(|id| id.to_string()).unwrap_or_default(),
            stage: String::new(),
            state: "sql",
            since: Some(record.granted_at),
            sample: record.sample_name.or(record.sample_sha256),
            held_until: None,
            consoles: Vec::new(),
        })
    }
}

pub fn live_leases(job: &AnalysisJob) -> Vec<LiveLease> {
    let shown = job.status.iter().flat_map(|status| &status.stages);
    let leases = job.spec.stages.iter().zip(shown).filter_map(|(stage, shown)| {
        let state = match shown.phase? {
            _ if shown.held_until.is_some() => "held",
            _ if shown.stopped => "stopped",
            _ if job.is_finished() => return None,
            Phase::Provisioning => "provisioning",
            Phase::Running => "running",
            Phase::Succeeded if stage.keep && !shown.replayed => "kept",
            _ => return None,
        };
        let own = LiveLease {
            pool: stage.pool.clone(),
            vmid: shown.vmid,
            node: shown.node.clone(),
            namespace: job.namespace().unwrap_or_default(),
            job: job.name_any(),
            stage: stage.name.clone(),
            state,
            held_until: shown.held_until.as_ref().map(|time| time.0),
            consoles: shown.consoles.clone(),
            since: shown.start_time.as_ref().map(|time| time.0),
            sample: job.spec.sample.as_ref().and_then(|sample| sample.name.clone().or(sample.sha256.clone())),
        };
        let gateway = stage.gateway.as_ref().filter(|_| ["provisioning", "running"].contains(&state)).map(|gateway| {
            let (pool, vmid) = (gateway.pool.clone(), shown.gateway_vmid);
            LiveLease { pool, vmid, node: None, state: "gateway", consoles: Vec::new(), ..own.clone() }
        });
        Some(std::iter::once(own).chain(gateway))
    });
    leases.flatten().collect()
}

#[derive(Serialize)]
pub struct Problem {
    /// Whether the problem stops the pool from making any VM.
    pub grave: bool,
    pub message: String,
}

impl Summary {
    pub fn of(pool: &VmPool) -> Self {
        Self {
            name: pool.name_any(),
            vmid_range: pool.spec.vmids(),
            shares: pool.spec.sharing.as_ref().map(Shares::of),
            lints: lints::of_pool(&pool.name_any(), &pool.spec),
            status: pool.status.clone().unwrap_or_default(),
            is_deleted: pool.metadata.deletion_timestamp.is_some(),
        }
    }

    /// Returns the number of slots that can be leased. After a pool has shrunk, that counts the vmids that it is giving up.
    pub fn slots(&self) -> i32 {
        match self.status {
            VmPoolStatus { capacity: 0, .. } => self.vmid_range.size(),
            // The slots of a pool that is being deleted drain although they are in its range.
            VmPoolStatus { capacity, draining, .. } if self.is_deleted => capacity.max(draining),
            VmPoolStatus { capacity, draining, .. } => capacity + draining,
        }
    }

    /// Returns the reason of the condition `Ready`.
    pub fn state(&self) -> Option<&str> {
        self.status.conditions.iter().find(|condition| condition.type_ == "Ready").map(|ready| &*ready.reason)
    }

    /// Returns how many slots are in each state, for users who may not see which slot is in which.
    pub fn slots_by_count(&self) -> Vec<SlotRun> {
        let VmPoolStatus { leased, held, warm, cleaning, blocked, .. } = self.status;
        let counts = [
            (SlotState::Leased, leased - held),
            (SlotState::Held, held),
            (SlotState::Warm, warm),
            (SlotState::Cleaning, cleaning),
            (SlotState::Blocked, blocked),
            (SlotState::Free, self.slots() - leased - warm - cleaning - blocked),
        ];
        let runs = counts.map(|(state, count)| SlotRun { state, first: None, count });
        runs.into_iter().filter(|run| run.count > 0).collect()
    }

    pub fn problems(&self) -> Vec<Problem> {
        let VmPoolStatus { conditions, blocked_slots, .. } = &self.status;
        let warning = |message: &str| Problem { grave: false, message: message.into() };
        let mut problems = match conditions.iter().find(|condition| condition.type_ == "Ready") {
            None => vec![warning("the controller has not seen this pool yet; try sandpool doctor")],
            Some(ready) if ready.status != "True" => vec![Problem { grave: true, message: ready.message.clone() }],
            Some(ready)
                if matches!(PoolState::named(&ready.reason), Some(PoolState::NodesFull | PoolState::StorageFull)) =>
            {
                vec![warning(&ready.message)]
            }
            Some(_) => Vec::new(),
        };
        let others = ["Degraded", "Saturated", "Reconciling"].into_iter().filter_map(|kind| holding(conditions, kind));
        problems.extend(others.filter(|c| c.reason != PoolFault::SlotsBlocked.name()).map(|c| warning(&c.message)));
        problems.extend(self.lints.iter().map(|lint| warning(lint)));
        problems.extend(blocked_slots.iter().map(|slot| warning(&slot.message)));
        problems
    }
}

pub fn stale_warning(why: &str) -> String {
    format!("These figures are stale: {why}.")
}

/// Returns a message for each pool that jobs wait for and that does not exist: how many wait, and what to do.
pub fn missing_pools<'a>(jobs: impl IntoIterator<Item = &'a AnalysisJob>, pools: &[VmPool]) -> Vec<String> {
    let known = Vec::from_iter(pools.iter().map(ResourceExt::name_any));
    let mut waiting = std::collections::BTreeMap::<&str, Vec<&AnalysisJob>>::new();
    for job in jobs.into_iter().filter(|job| super::why::wait(job) == Some(Wait::PoolNotFound)) {
        let missing = job.spec.stages.iter().flat_map(Stage::pools).find(|pool| !known.contains(pool));
        missing.into_iter().for_each(|pool| waiting.entry(pool).or_default().push(job));
    }
    let problem = |(pool, jobs): (&str, Vec<&AnalysisJob>)| {
        let first = format!("{}/{}", jobs[0].namespace().unwrap_or_default(), jobs[0].name_any());
        let who = match jobs.len() {
            1 => format!("job {first} waits"),
            count => format!("{count} jobs, such as {first}, wait"),
        };
        let cure = lints::likely_meant(pool, known.iter().map(String::as_str));
        let cure = cure.map_or("apply it, or delete them".into(), |meant| format!("did they mean \"{meant}\"?"));
        format!("{who} for pool \"{pool}\", which does not exist; {cure}")
    };
    waiting.into_iter().map(problem).collect()
}
