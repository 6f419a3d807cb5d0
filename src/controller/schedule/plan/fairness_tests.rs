//! Whole installations in miniature, in which jobs never stop coming. Each round plans, grants, and lets leases run on.

use super::*;
use crate::model::fair_share::{Shares, Standing};
use crate::proxmox::cluster::{Inventory, Resource};
use crate::store::pools::{Pool, Source};
use crate::store::schedule::{PoolQueue, SHARED_DEPTH, Tenant, Tenants};
use serde_json::json;

const NAMESPACES: [&str; 2] = ["a", "b"];
const NODES: [&str; 2] = ["m", "n"];

#[derive(Clone, Debug)]
struct Job {
    id: i64,
    priority: i32,
    namespace: &'static str,
    pool: usize,
    gateway: Option<usize>,
    /// The pool of a second stage, which reads this one's disks.
    reader: Option<usize>,
    is_continuing: bool,
}

#[derive(Debug)]
struct Machine {
    pool: usize,
    node: String,
    vlan: Option<i32>,
    job: Option<Job>,
    /// The rounds until its lease ends. A spare and a stopped VM have none.
    rounds: Option<u32>,
}

struct World {
    random: fastrand::Rng,
    pools: Vec<Pool>,
    vlans: i32,
    waiting: Vec<Job>,
    machines: Vec<Machine>,
    last_grants: Vec<[i64; 2]>,
    clock: i64,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (vlans, spans_nodes) = (random.i32(2..10), random.bool());
        let pool = |name: usize| {
            let mut pool = Pool { name: name.to_string(), vmid_max: random.i32(0..4), ..Pool::default() };
            let source = |node: &&str| Source { node: (*node).into(), ..Source::default() };
            pool.recipe.sources = NODES[..random.usize(1..=2)].iter().map(source).collect();
            pool.recipe.warm = random.usize(..3);
            let sharing = json!({"default": {"max": random.bool().then(|| random.i32(1..4))}});
            pool.recipe.shares = random.bool().then(|| Shares::of(&serde_json::from_value(sharing).unwrap()));
            pool.recipe.isolation =
                serde_json::from_value(json!({"private": {"bridge": "b", "spansNodes": spans_nodes}})).unwrap();
            pool
        };
        let pools = (0..3).map(pool).collect();
        Self { random, pools, vlans, waiting: Vec::new(), machines: Vec::new(), last_grants: vec![[0; 2]; 3], clock: 0 }
    }

    /// Only pool 0 has sources, and only the other pools have their readers, so every claim fits.
    fn add_job(&mut self, priority: i32, has_gateway: bool) -> i64 {
        self.clock += 1;
        let pool = self.random.usize(..3);
        let reader = (pool == 0 && self.random.bool()).then(|| self.random.usize(1..3));
        let gateway = has_gateway.then(|| (pool + self.random.usize(1..3)) % 3);
        let namespace = NAMESPACES[self.random.usize(..2)];
        self.waiting.push(Job { id: self.clock, priority, namespace, pool, gateway, reader, is_continuing: false });
        self.clock
    }

    fn leases(&self, pool: usize, namespace: &str) -> i32 {
        self.machines
            .iter()
            .filter(|vm| vm.pool == pool && vm.job.as_ref().is_some_and(|job| job.namespace == namespace))
            .count() as i32
    }

    fn queue(&self, index: usize) -> PoolQueue {
        let (pool, own) = (self.pools[index].clone(), || self.machines.iter().filter(|vm| vm.pool == index));
        let front = |most: usize, is_wanted: &dyn Fn(&Job) -> bool| {
            let jobs = self.waiting.iter().filter(|job| job.pool == index && is_wanted(job)).take(most);
            Vec::from_iter(jobs.map(|job| QueuedStage {
                id: job.id,
                arrival: job.id,
                priority: job.priority,
                namespace: job.namespace.into(),
                is_continuing: job.is_continuing,
                retains_for: job.reader.map(|pool| vec![pool.to_string()]),
                gateway_pool: job.gateway.map(|pool| pool.to_string()),
                ..QueuedStage::default()
            }))
        };
        let tenants = pool.recipe.shares.as_ref().map(|shares| {
            let tenant = |(name, last_grant): (&str, i64)| {
                let standing =
                    Standing { leases: self.leases(index, name), slots: self.leases(index, name), last_grant };
                Tenant { namespace: name.into(), standing, front: front(SHARED_DEPTH, &|job| job.namespace == name) }
            };
            let all = NAMESPACES.into_iter().zip(self.last_grants[index]).map(tenant);
            let (at_max, next): (Vec<_>, Vec<_>) =
                all.partition(|it| shares.entitlement(&it.namespace).is_at_max(it.standing.leases));
            let next = next.into_iter().filter(|tenant| !tenant.front.is_empty()).collect();
            Tenants { next, at_max: at_max.into_iter().map(|tenant| tenant.namespace).collect() }
        });
        PoolQueue {
            continuing: front(DEPTH, &|job| job.is_continuing),
            front: front(DEPTH, &|_| tenants.is_none()),
            spares: own().filter(|vm| vm.job.is_none()).map(|vm| vm.node.clone()).collect(),
            empty: pool.range().size() as usize - own().count(),
            free_vlans: (0..self.vlans).filter(|tag| self.machines.iter().all(|vm| vm.vlan != Some(*tag))).collect(),
            tenants,
            pool,
        }
    }

    fn round(&mut self) {
        self.waiting.sort_by_key(|job| (-job.priority, job.id));
        let queues = Queues { pools: (0..3).map(|index| self.queue(index)).collect(), placed: Vec::new() };
        let inventory =
            Inventory { nodes: NODES.map(|node| (node.into(), Resource::default())).into(), ..Inventory::default() };
        let figures = Some(Figures { inventory: inventory.into(), age: Duration::ZERO });
        let supply =
            Supply { permits: 1, figures, are_vlans_known: true, rests: vec![Duration::ZERO; 2], avoided: Vec::new() };
        let plan = plan(&queues, &vec![supply; 3]);
        plan.grants.iter().for_each(|grant| self.carry_out(grant));
        plan.misplaced_spares.iter().for_each(|pool| self.retire_spare(|vm| vm.pool == *pool));
        if plan.shortages.iter().any(|shortage| shortage.for_jobs == Some(Limit::Vlans)) {
            self.retire_spare(|_| true);
        }
        self.let_time_pass();
    }

    fn carry_out(&mut self, grant: &Grant) {
        let job = grant.stage.map(|id| self.waiting.remove(self.waiting.iter().position(|job| job.id == id).unwrap()));
        assert_eq!(grant.gateway.map(|vm| vm.queue), job.as_ref().and_then(|job| job.gateway));
        let spans_nodes = self.pools[0].private_network().unwrap().spans_nodes;
        assert!(spans_nodes || grant.vms().all(|vm| vm.node == grant.vm.node));
        let rounds = job.as_ref().map(|_| self.random.u32(1..5));
        for Vm { queue: pool, node, clone, vlan } in grant.vms() {
            if clone.is_some() {
                assert!(vlan.is_some() && self.machines.iter().all(|other| other.vlan != vlan));
                self.machines.push(Machine { pool, node: node.into(), vlan, job: None, rounds: None });
            }
            let vm =
                self.machines.iter_mut().rfind(|vm| vm.pool == pool && vm.node == node && vm.job.is_none()).unwrap();
            (vm.job, vm.rounds) = (job.clone(), rounds);
            assert!(
                self.machines.iter().filter(|vm| vm.pool == pool).count() as i32 <= self.pools[pool].range().size()
            );
            if let Some(Job { namespace, .. }) = &job {
                let quota =
                    self.pools[pool].recipe.shares.as_ref().and_then(|shares| shares.entitlement(namespace).max);
                assert!(quota.is_none_or(|max| self.leases(pool, namespace) <= max));
                self.clock += 1;
                self.last_grants[pool][usize::from(*namespace == "b")] = self.clock;
            }
        }
    }

    fn retire_spare(&mut self, is_wanted: impl Fn(&Machine) -> bool) {
        if let Some(spare) = self.machines.iter().position(|vm| vm.job.is_none() && is_wanted(vm)) {
            self.machines.remove(spare);
        }
    }

    fn let_time_pass(&mut self) {
        let mut finished = Vec::new();
        for vm in &mut self.machines {
            vm.rounds = vm.rounds.map(|rounds| rounds - 1);
            let Some(job) = vm.job.as_ref().filter(|job| vm.rounds == Some(0) && job.pool == vm.pool) else { continue };
            match job.reader {
                Some(pool) => {
                    self.waiting.push(Job { pool, gateway: None, reader: None, is_continuing: true, ..job.clone() });
                    (vm.rounds, vm.vlan) = (None, None);
                }
                None => finished.push(job.id),
            }
        }
        self.machines
            .retain(|vm| vm.rounds != Some(0) && vm.job.as_ref().is_none_or(|job| !finished.contains(&job.id)));
    }
}

#[test]
fn no_mix_of_pools_quotas_and_priorities_deadlocks_or_starves_a_stage_with_a_gateway() {
    for seed in 0..300 {
        let mut world = World::new(seed);
        for _ in 0..10 {
            let (priority, has_gateway) = (world.random.i32(0..3), world.random.bool());
            world.add_job(priority, has_gateway);
        }
        let last = world.add_job(0, true);
        let is_served = (0..600).any(|_| {
            while world.waiting.len() < 30 {
                let has_gateway = world.random.u8(..8) == 0;
                world.add_job(0, has_gateway);
            }
            world.round();
            world.waiting.iter().all(|job| job.id > last)
        });
        assert!(
            is_served,
            "seed {seed} starves: {:?} {:?}",
            world.waiting.iter().min_by_key(|job| job.id),
            world.machines
        );
        let drains = (0..600).any(|_| {
            world.round();
            world.waiting.is_empty() && world.machines.iter().all(|vm| vm.job.is_none())
        });
        assert!(drains, "seed {seed} deadlocks: {:?} {:?}", world.waiting, world.machines);
    }
}
