use super::*;
use crate::proxmox::cluster::{Inventory, Resource};
use crate::store::pools::Source;
use crate::store::schedule::{Placed, PoolQueue};

/// Builds a one-node pool of VMs of this size, whose waiting jobs have these priorities. A job's id is its priority.
fn queue(memory: i64, priorities: &[i32], spares: usize, empty: usize, warm: usize) -> PoolQueue {
    let front =
        priorities.iter().map(|&priority| QueuedStage { id: priority.into(), priority, ..QueuedStage::default() });
    let mut queue =
        PoolQueue { front: front.collect(), spares: vec!["pve1".into(); spares], empty, ..PoolQueue::default() };
    queue.pool.recipe.sources = vec![Source { node: "pve1".into(), memory, ..Source::default() }];
    queue.pool.recipe.warm = warm;
    queue
}

fn supply(memory: i64, permits: usize) -> Supply {
    let node = Resource { maxmem: Some(memory), mem: Some(0), ..Resource::default() };
    let inventory = Inventory { nodes: [("pve1".into(), node)].into(), ..Inventory::default() };
    let figures = Some(Figures { inventory: inventory.into(), age: Duration::ZERO });
    Supply { permits, figures, are_vlans_known: true, rests: vec![Duration::ZERO], avoided: Vec::new() }
}

fn outline(plan: &Plan) -> String {
    let grants = plan.grants.iter().map(|grant| match (grant.stage, grant.vm.clone) {
        (Some(stage), Some(_)) => format!("clone:{stage}"),
        (Some(stage), None) => format!("spare:{stage}"),
        (None, _) => format!("warm:{}", grant.vm.queue),
    });
    let limits = plan.shortages.iter().flat_map(|shortage| shortage.for_jobs.or(shortage.for_spares));
    Vec::from_iter(grants.chain(limits.map(|limit| format!("{limit:?}")))).join(" ")
}

#[test]
fn only_what_can_start_now_is_granted() {
    let resting = Supply { rests: vec![Duration::from_secs(1)], ..supply(99, 9) };
    let in_use = |memory| vec![Placed { node: "pve1".into(), memory, used: true, ..Placed::default() }];
    for (pools, placed, supply, expected) in [
        (vec![queue(1, &[3, 2, 1], 1, 9, 0)], vec![], supply(99, 1), "spare:3 clone:2 Permits"),
        (vec![queue(1, &[2, 1], 0, 1, 0)], vec![], supply(99, 9), "clone:2 Slots"),
        (vec![queue(1, &[2, 1], 1, 9, 0)], vec![], resting, "spare:2 Rest"),
        (vec![queue(1, &[1], 0, 9, 0)], vec![], Supply { figures: None, ..supply(99, 9) }, "Rest"),
        (vec![queue(1, &[1], 1, 9, 2)], vec![], supply(99, 9), "spare:1 warm:0 warm:0"),
        (vec![queue(1, &[2, 1], 0, 9, 5)], vec![], supply(99, 1), "clone:2 Permits"),
        // Priority applies across the pools that share a node.
        (vec![queue(4, &[1], 0, 9, 0), queue(4, &[2], 0, 9, 0)], vec![], supply(6, 9), "clone:2 Room"),
        // A job that cannot fit delays no spare. A job that will soon fit reserves its memory.
        (vec![queue(7, &[1], 0, 9, 0), queue(1, &[], 0, 9, 1)], vec![], supply(6, 9), "warm:1 Room"),
        (vec![queue(7, &[1], 0, 9, 0), queue(1, &[], 0, 9, 1)], in_use(2), supply(8, 9), "Room Room"),
        (vec![queue(7, &[9], 0, 9, 0), queue(1, &[1], 0, 9, 0)], in_use(2), supply(8, 9), "Room Room"),
        // A job that waits for a permit also reserves its memory.
        (vec![queue(4, &[9], 0, 9, 0), queue(4, &[], 0, 9, 1)], vec![], supply(6, 0), "Permits Room"),
    ] {
        let supplies = vec![supply; pools.len()];
        assert_eq!(outline(&plan(&Queues { pools, placed }, &supplies)), expected);
    }
}

#[test]
fn stages_that_share_disks_get_their_nodes_and_their_turn() {
    let stage = |id, node: Option<&str>, is_crowded_out| QueuedStage {
        id,
        nodes: node.map(|node| vec![node.into()]),
        is_crowded_out,
        ..QueuedStage::default()
    };
    for (continuing, front, spare, empty, expected, retires) in [
        (
            vec![stage(2, None, false)],
            vec![stage(1, None, false), stage(2, None, false)],
            None,
            1,
            "clone:2 Slots",
            false,
        ),
        (vec![], vec![stage(1, None, true), stage(2, None, false)], None, 2, "clone:2 Claims", false),
        (vec![], vec![stage(1, None, true)], None, 0, "Slots", false),
        (vec![], vec![stage(1, Some("pve1"), false)], Some("pve1"), 1, "spare:1", false),
        (vec![], vec![stage(1, Some("pve1"), false)], Some("pve2"), 1, "clone:1", false),
        (vec![], vec![stage(1, Some("pve1"), false)], Some("pve2"), 0, "Slots", true),
        (vec![], vec![stage(1, Some("pve1"), false), stage(2, None, false)], Some("pve2"), 0, "spare:2 Slots", false),
    ] {
        let pool = PoolQueue {
            continuing,
            front,
            spares: Vec::from_iter(spare.map(Into::into)),
            ..queue(1, &[], 0, empty, 0)
        };
        let queues = Queues { pools: vec![pool], placed: Vec::new() };
        let plan = plan(&queues, &[supply(99, 9)]);
        assert_eq!((&*outline(&plan), !plan.misplaced_spares.is_empty()), (expected, retires));
    }
}

#[test]
fn a_stage_that_lacks_its_gateway_or_a_tag_keeps_its_place() {
    let private = |name: &str, priorities: &[i32], empty, free_vlans: &[i32]| {
        let mut queue = PoolQueue { free_vlans: free_vlans.into(), ..queue(2, priorities, 0, empty, 0) };
        queue.pool.name = name.into();
        queue.pool.recipe.isolation = serde_json::from_value(serde_json::json!({"private": {"bridge": "b"}})).unwrap();
        queue
    };
    for (slots, vlans, supply, expected) in [
        ([9, 9], &[2, 3, 4, 5][..], supply(99, 9), "clone:3 clone:2 clone:1"),
        ([9, 9], &[2, 3, 4], supply(99, 9), "clone:3 clone:2 Vlans"),
        ([9, 9], &[2], supply(99, 9), "Vlans Vlans"),
        ([1, 0], &[2, 3], supply(99, 9), "Slots Slots"),
        ([2, 0], &[2, 3], supply(99, 9), "clone:2 Gateway Slots"),
        ([0, 1], &[2, 3], supply(99, 9), "Slots Slots"),
        // A node that can never hold both VMs is kept for nobody.
        ([9, 9], &[2, 3], supply(3, 9), "clone:2 Gateway Room"),
        ([9, 9], &[2, 3], Supply { are_vlans_known: false, ..supply(99, 9) }, "Rest Rest"),
    ] {
        let mut pools = vec![private("p", &[3, 2], slots[0], vlans), private("g", &[1], slots[1], vlans)];
        pools[0].front[0].gateway_pool = Some("g".into());
        assert_eq!(
            outline(&plan(&Queues { pools, placed: Vec::new() }, &[supply.clone(), supply])),
            expected,
            "{slots:?} {vlans:?}"
        );
    }
}

#[test]
fn planning_again_after_acting_grants_nothing_and_nothing_is_overdrawn() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let memory = random.i64(0..60);
        let (mut queues, mut supplies) = (Queues::default(), Vec::new());
        for _ in 0..random.usize(1..4) {
            let priorities = Vec::from_iter((0..random.i32(0..10)).rev());
            queues.pools.push(queue(
                random.i64(1..9),
                &priorities,
                random.usize(..4),
                random.usize(..12),
                random.usize(..5),
            ));
            supplies.push(supply(memory, random.usize(..8)));
        }
        let before = queues.clone();
        for Grant { stage, vm: Vm { queue: index, clone, .. }, .. } in plan(&before, &supplies).grants {
            let queue = &mut queues.pools[index];
            if stage.is_some() {
                assert_eq!(stage, Some(queue.front.remove(0).id), "seed {seed}: out of order");
            }
            queue.spares.resize(
                queue.spares.len() + usize::from(stage.is_none()) - usize::from(clone.is_none()),
                "pve1".into(),
            );
            if let Some(Source { node, memory, .. }) = clone.cloned() {
                (queue.empty, supplies[index].permits) = (queue.empty - 1, supplies[index].permits - 1);
                queues.placed.push(Placed { node, memory, used: stage.is_some(), ..Placed::default() });
            }
        }
        assert!(queues.placed.iter().map(|vm| vm.memory).sum::<i64>() <= memory, "seed {seed}");
        assert_eq!(plan(&queues, &supplies).grants, [], "seed {seed}");
    }
}

#[test]
fn a_pool_that_shares_serves_by_weight_up_to_each_max_whatever_the_priorities() {
    use crate::model::fair_share::{Shares, Standing};
    use crate::store::schedule::{Tenant, Tenants};
    let tenant = |name: &str, slots, priorities: &[i32]| Tenant {
        namespace: name.into(),
        standing: Standing { leases: slots, slots, last_grant: 0 },
        front: Vec::from_iter(
            queue(1, priorities, 0, 0, 0)
                .front
                .into_iter()
                .map(|stage| QueuedStage { namespace: name.into(), ..stage }),
        ),
    };
    for (sharing, b_has, expected) in [
        (serde_json::json!({}), 0, "spare:4 spare:14 spare:3 spare:13"),
        (serde_json::json!({}), 9, "spare:4 spare:3 spare:2 spare:1"),
        (serde_json::json!({"namespaces": [{"name": "a", "weight": 3}]}), 0, "spare:4 spare:14 spare:3 spare:2"),
        (
            serde_json::json!({"default": {"max": 1}, "namespaces": [{"name": "b", "max": 3}]}),
            1,
            "spare:4 spare:14 spare:13",
        ),
    ] {
        let next = vec![tenant("a", 0, &[4, 3, 2, 1]), tenant("b", b_has, &[14, 13, 12, 11])];
        let mut queue = PoolQueue { tenants: Some(Tenants { next, at_max: Vec::new() }), ..queue(1, &[], 9, 0, 0) };
        queue.pool.recipe.shares = Some(Shares::of(&serde_json::from_value(sharing).unwrap()));
        assert_eq!(outline(&plan(&Queues { pools: vec![queue], placed: Vec::new() }, &[supply(99, 9)])), expected);
    }
}
