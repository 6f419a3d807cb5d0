//! Prometheus metrics. A label's value is a pool's name or one of a fixed set of words.

use crate::api::conditions::holding;
use crate::api::detonation::Observed;
use crate::api::pool::VmPoolStatus;
use crate::api::sharing::NodeState;
use crate::model::reasons::{Failure, PoolState, Reason};
use crate::proxmox::Supervisor;
use crate::store::pools::Counts;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use std::time::Duration;

type Labels<const N: usize> = [(&'static str, String); N];

const STATES: [&str; 8] = ["leased", "held", "free", "warm", "cleaning", "draining", "outdated", "blocked"];
const CONDITIONS: [&str; 5] = ["Ready", "Stalled", "Saturated", "Degraded", "Reconciling"];

fn lease_ends() -> impl Iterator<Item = &'static str> {
    ["Succeeded", "Requeued"].into_iter().chain(Failure::ALL.iter().map(|failure| failure.name()))
}

pub struct Metrics {
    registry: Registry,
    pub leader: Gauge,
    pub consoles: Counter,
    pub erasures: Counter,
    guest_calls: Family<Labels<1>, Counter>,
    pub jobs_without_pool: Gauge,
    warm_target: Family<Labels<1>, Gauge>,
    free_vlans: Family<Labels<1>, Gauge>,
    at_max: Family<Labels<1>, Gauge>,
    paused_nodes: Family<Labels<1>, Gauge>,
    low_storage: Family<Labels<1>, Gauge>,
    capacity: Family<Labels<1>, Gauge>,
    slots: Family<Labels<2>, Gauge>,
    conditions: Family<Labels<2>, Gauge>,
    queued: Family<Labels<1>, Gauge>,
    oldest_wait: Family<Labels<1>, Gauge>,
    wait: Family<Labels<1>, Histogram>,
    provisioning: Family<Labels<1>, Histogram>,
    lease_ends: Family<Labels<2>, Counter>,
    destroy_warnings: Family<Labels<1>, Counter>,
    calls: Family<Labels<2>, Counter>,
    call_time: Family<Labels<1>, Histogram>,
    reconciles: Family<Labels<2>, Counter>,
    file_bytes: Family<Labels<1>, Counter>,
    outputs: Family<Labels<1>, Counter>,
    observations: Family<Labels<1>, Counter>,
}

fn by_pool(pool: &str) -> Labels<1> {
    [("pool", pool.into())]
}

fn by_pool_and(pool: &str, label: &'static str, value: &str) -> Labels<2> {
    [("pool", pool.into()), (label, value.into())]
}

/// Registers a counter, a gauge or a family of them, and returns a handle to it.
fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// Registers a family of histograms, each of which is made by `new`, and returns a handle to it.
fn add_timer(registry: &mut Registry, name: &str, help: &str, new: fn() -> Histogram) -> Family<Labels<1>, Histogram> {
    let family: Family<Labels<1>, Histogram> = Family::new_with_constructor(new);
    registry.register(name, help, family.clone());
    family
}

impl Metrics {
    pub fn new() -> Self {
        let up_to_hours = || Histogram::new(exponential_buckets(0.125, 2.0, 17));
        let up_to_seconds = || Histogram::new(exponential_buckets(0.01, 3.0, 8));
        let mut registry = Registry::with_prefix("sandpool");
        let r = &mut registry;
        let metrics = Self {
            leader: add(r, "leader", "1 on the replica that leads"),
            consoles: add(r, "consoles", "Consoles that were opened through this replica"),
            erasures: add(r, "erasures", "Erasures of samples that have been carried out"),
            guest_calls: add(
                r,
                "guest_calls",
                "Users' calls in leased VMs through this replica, by verb: exec, read or write",
            ),
            jobs_without_pool: add(r, "jobs_without_pool", "Jobs that wait for a pool that does not exist"),
            warm_target: add(r, "pool_warm_target", "How many warm VMs the pool is to have"),
            free_vlans: add(r, "pool_free_vlans", "The free tags of a pool that has a private network"),
            at_max: add(r, "pool_namespaces_at_max", "Namespaces that have all the VMs that they may"),
            paused_nodes: add(r, "pool_paused_nodes", "Nodes that are paused or in HA maintenance"),
            low_storage: add(r, "pool_storage_full", "1 while a lack of storage keeps the pool from making VMs"),
            capacity: add(r, "pool_capacity", "The size of the pool's range"),
            slots: add(r, "pool_slots", "Slots by state, as in the pool's status; the states overlap"),
            conditions: add(r, "pool_condition", "1 while the pool's condition holds"),
            queued: add(r, "pool_queued_jobs", "Jobs that wait for the pool"),
            oldest_wait: add(r, "pool_oldest_wait_seconds", "The longest wait of a job that the pool may serve"),
            wait: add_timer(r, "wait_seconds", "Time from queueing a stage to its hand-over", up_to_hours),
            provisioning: add_timer(r, "provisioning_seconds", "Time from the clone call to a ready VM", up_to_hours),
            lease_ends: add(r, "lease_ends", "Leases that ended, by reason"),
            destroy_warnings: add(r, "destroy_warnings", "Destroys that may have left a disk behind"),
            calls: add(r, "proxmox_calls", "Proxmox calls by outcome: ok, refused, not_sent or unknown"),
            call_time: add_timer(r, "proxmox_call_seconds", "Time until Proxmox answered", up_to_seconds),
            reconciles: add(r, "reconciles", "Passes of each loop, by result: ok or error"),
            file_bytes: add(
                r,
                "file_bytes",
                "Bytes of files, by direction: uploaded, downloaded, in or out of a guest",
            ),
            outputs: add(r, "outputs", "Outputs of stages, by state: whole, cut, incomplete or missing"),
            observations: add(r, "observations", "What the guests of stages that have ended were seen to do, by type"),
            registry,
        };
        // `rate()` misses the first event of a counter that was not there at 0.
        ["uploaded", "downloaded", "in", "out"].into_iter().for_each(|direction| metrics.moved(direction, 0));
        for state in ["whole", "cut", "incomplete", "missing"] {
            metrics.outputs.get_or_create(&[("state", state.into())]).inc_by(0);
        }
        Observed::ALL.into_iter().for_each(|what| metrics.observed(what, 0));
        metrics
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::prometheus_text::encode(&mut text, &self.registry);
        text
    }

    fn gauges_by_pool(&self) -> [&Family<Labels<1>, Gauge>; 8] {
        [
            &self.capacity,
            &self.queued,
            &self.oldest_wait,
            &self.warm_target,
            &self.free_vlans,
            &self.at_max,
            &self.paused_nodes,
            &self.low_storage,
        ]
    }

    pub fn pool(&self, pool: &str, status: &VmPoolStatus, counts: &Counts, at_max: usize) {
        let is_true = |kind| holding(&status.conditions, kind).is_some();
        let paused =
            status.nodes.iter().filter(|node| matches!(node.state, NodeState::Paused | NodeState::Maintenance));
        let lacks_storage = status.conditions.iter().any(|condition| condition.reason == PoolState::StorageFull.name());
        self.warm_target.get_or_create(&by_pool(pool)).set(status.warm_target.into());
        match status.free_vlans {
            Some(free) => _ = self.free_vlans.get_or_create(&by_pool(pool)).set(free.into()),
            None => _ = self.free_vlans.remove(&by_pool(pool)),
        }
        self.at_max.get_or_create(&by_pool(pool)).set(at_max as i64);
        self.paused_nodes.get_or_create(&by_pool(pool)).set(paused.count() as i64);
        self.low_storage.get_or_create(&by_pool(pool)).set(lacks_storage.into());
        let Counts { leased, held, free, warm, cleaning, draining, outdated, blocked, .. } = *counts;
        self.capacity.get_or_create(&by_pool(pool)).set(status.capacity.into());
        self.queued.get_or_create(&by_pool(pool)).set(counts.queued.into());
        self.oldest_wait.get_or_create(&by_pool(pool)).set(counts.oldest_wait as i64);
        for (state, count) in STATES.iter().zip([leased, held, free, warm, cleaning, draining, outdated, blocked]) {
            self.slots.get_or_create(&by_pool_and(pool, "state", state)).set(count.into());
        }
        for condition in CONDITIONS {
            self.conditions.get_or_create(&by_pool_and(pool, "condition", condition)).set(is_true(condition).into());
        }
        // `increase()` misses the first event of a counter that was not there at 0.
        self.destroy_warnings.get_or_create(&by_pool(pool)).inc_by(0);
        for reason in lease_ends() {
            self.lease_ends.get_or_create(&by_pool_and(pool, "reason", reason)).inc_by(0);
        }
    }

    pub fn forget_pool(&self, pool: &str) {
        for gauge in self.gauges_by_pool() {
            gauge.remove(&by_pool(pool));
        }
        self.wait.remove(&by_pool(pool));
        self.provisioning.remove(&by_pool(pool));
        self.destroy_warnings.remove(&by_pool(pool));
        STATES.iter().for_each(|state| _ = self.slots.remove(&by_pool_and(pool, "state", state)));
        CONDITIONS.iter().for_each(|kind| _ = self.conditions.remove(&by_pool_and(pool, "condition", kind)));
        lease_ends().for_each(|reason| _ = self.lease_ends.remove(&by_pool_and(pool, "reason", reason)));
    }

    /// Clears the leader's gauges. Only the leader reports on pools, so that sums over replicas are right.
    pub fn stand_by(&self) {
        self.leader.set(0);
        self.jobs_without_pool.set(0);
        self.gauges_by_pool().iter().for_each(|gauge| gauge.clear());
        self.slots.clear();
        self.conditions.clear();
    }

    pub fn waited(&self, pool: &str, time: Duration) {
        self.wait.get_or_create(&by_pool(pool)).observe(time.as_secs_f64());
    }

    pub fn provisioned(&self, pool: &str, time: Duration) {
        self.provisioning.get_or_create(&by_pool(pool)).observe(time.as_secs_f64());
    }

    pub fn lease_ended(&self, pool: &str, reason: &str) {
        // Only known reasons are counted, since anyone who can reach the database can send a notification.
        if lease_ends().any(|known| known == reason) {
            self.lease_ends.get_or_create(&by_pool_and(pool, "reason", reason)).inc();
        }
    }

    pub fn destroy_warned(&self, pool: &str) {
        self.destroy_warnings.get_or_create(&by_pool(pool)).inc();
    }

    pub fn moved(&self, direction: &str, bytes: u64) {
        self.file_bytes.get_or_create(&[("direction", direction.into())]).inc_by(bytes);
    }

    pub fn called_guest(&self, verb: &str) {
        self.guest_calls.get_or_create(&[("verb", verb.into())]).inc();
    }

    pub fn collected(&self, state: &str) {
        self.outputs.get_or_create(&[("state", state.into())]).inc();
    }

    pub fn observed(&self, what: Observed, times: u64) {
        self.observations.get_or_create(&[("type", format!("{what:?}"))]).inc_by(times);
    }

    pub fn reconciled(&self, name: &str, ok: bool) {
        let result = if ok { "ok" } else { "error" };
        self.reconciles.get_or_create(&[("loop", name.into()), ("result", result.into())]).inc();
    }
}

impl Supervisor for Metrics {
    fn called(&self, call: &'static str, outcome: &'static str, time: Duration) {
        self.calls.get_or_create(&[("call", call.into()), ("outcome", outcome.into())]).inc();
        self.call_time.get_or_create(&[("call", call.into())]).observe(time.as_secs_f64());
    }
}
