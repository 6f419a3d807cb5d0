//! The transitions, against PostgreSQL alone.

use super::change::Change;
use super::phases::{Ending, StagePhase, StageRow};
use super::pools::{Pool, Source};
use super::schedule::{Applied, Choice, CloneIntent, Decision};
use super::slots::{Discard, Ready, Slot, VmState};
use super::stages::NewStage;
use super::{Database, Leader};
use crate::api::pool::VmPoolSpec;
use crate::model::fair_share::{Shares, Standing, next_to_serve};
use crate::model::reasons::{Failure, Wait};
use crate::model::{needs, work_folder::WorkFolder};
use crate::sync::lock;
use serde_json::json;
use stack::manifests::Manifest;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use uuid::Uuid;

struct Rig {
    store: Leader,
    database: Database,
    pool: Pool,
    changes: Arc<Mutex<Vec<Change>>>,
    _server: stack::Database,
}

impl Rig {
    /// Starts a database that has a pool `p` with the slots 100 and 101.
    async fn start() -> Self {
        let server = stack::Database::start().await;
        let database = Database::parse(&server.url).unwrap();
        database.migrate().await.unwrap();
        let term = database.candidate().await.unwrap().begin_term(Uuid::nil()).await.unwrap();
        let changes = Arc::<Mutex<Vec<Change>>>::default();
        let heard = changes.clone();
        let store = database.leader(term, move |change| lock(&heard).push(change));
        let pool = Pool { name: "p".into(), vmid_min: 100, vmid_max: 101, stale_seconds: 60, ..Pool::default() };
        store.save_pool(&pool).await.unwrap();
        store.claim_slots(&pool).await.unwrap();
        let rig = Self { store, database, pool, changes, _server: server };
        assert_eq!(rig.announced(), "PoolSaved SlotsClaimed");
        rig
    }

    fn announced(&self) -> String {
        let name = |change: Change| format!("{change:?}").split(['(', ' ']).next().unwrap().to_owned();
        Vec::from_iter(lock(&self.changes).drain(..).map(name)).join(" ")
    }

    async fn enqueue(&self, job: u128, analysis: u128, priority: i32) -> StageRow {
        let stage = NewStage {
            job_uid: Uuid::from_u128(job),
            analysis_id: Uuid::from_u128(analysis),
            pool: "p",
            priority,
            tries_left: 1,
            ..NewStage::default()
        };
        self.store.enqueue(&stage, "identity").await.unwrap().remove(0)
    }

    async fn row(&self, row: &StageRow) -> StageRow {
        self.store.stages(row.job_uid).await.unwrap().remove(0)
    }

    async fn decide(&self, stage: Option<&StageRow>, clone: bool) -> Option<Applied> {
        let source = Source { node: "pve1".into(), memory: 1, ..Source::default() };
        let clone = clone.then(|| CloneIntent { token: Uuid::new_v4(), source: &source, vlan: None });
        let vm = Choice { pool: self.pool.uid, revision: "", node: "pve1", clone };
        let decision = Decision { stage: stage.map(|row| row.id), spares_wanted: 100, vm, gateway: None };
        self.store.carry_out(&[decision]).await.unwrap().pop()
    }

    async fn grant(&self, stage: Option<&StageRow>, clone: bool) -> Slot {
        match self.decide(stage, clone).await {
            Some(Applied::Slot(slot)) => *slot,
            other => panic!("{other:?}"),
        }
    }

    async fn hand_over(&self, row: &StageRow) -> (Slot, StageRow) {
        let slot = self.grant(Some(row), true).await;
        assert!(self.store.mark_ready(&slot, "pve1", &Ready::default()).await.unwrap().settled);
        (slot, self.store.hand_over(&self.row(row).await, "pve1", None, None, None).await.unwrap().remove(0))
    }

    async fn state(&self, slot: &Slot) -> VmState {
        self.store.slot(slot.vmid).await.unwrap().unwrap().vm_state
    }

    async fn discard(&self, slot: &Slot, why: Discard) -> bool {
        self.store.discard(slot.vmid, slot.vm_token, &why, Duration::ZERO).await.unwrap()
    }
}

fn phase(row: &StageRow) -> String {
    format!("{:?}", row.phase).split('(').next().unwrap().into()
}

#[tokio::test]
async fn a_stage_goes_from_the_queue_to_history_and_each_step_is_announced() {
    let rig = Rig::start().await;
    let queued = rig.enqueue(1, 1, 0).await;
    assert_eq!(rig.enqueue(1, 1, 0).await.id, queued.id);
    let (slot, running) = rig.hand_over(&queued).await;
    assert_eq!((&*phase(&running), running.hand_over().unwrap().vmid), ("Running", Some(100)));
    let ending = Ending::failure(Failure::StageTimeout, "too\0slow");
    let ended = rig.store.end_stage(&running, &ending, true).await.unwrap().remove(0);
    assert!(
        ended.is_settled() && ended.lease().is_none() && ended.ended().unwrap().reason == Some(Failure::StageTimeout)
    );
    assert_eq!(rig.state(&slot).await, VmState::Dirty);
    rig.store.vacate(&slot, None, Duration::ZERO).await.unwrap();
    assert_eq!(rig.announced(), "Queued Granted VmChanged LeaseEnded SlotEmptied");
}

#[tokio::test]
async fn an_outdated_observation_changes_nothing() {
    let rig = Rig::start().await;
    let queued = rig.enqueue(1, 1, 0).await;
    let (slot, running) = rig.hand_over(&queued).await;
    let earlier_vm = Slot { vm_token: Some(Uuid::new_v4()), ..slot.clone() };
    rig.announced();
    assert!(rig.decide(Some(&queued), true).await.is_none());
    assert!(!rig.discard(&earlier_vm, Discard::default()).await);
    assert!(!rig.discard(&slot, Discard { unused_only: true, ..Discard::default() }).await);
    assert!(!rig.store.retire_spare(&slot).await.unwrap());
    rig.store.vacate(&slot, None, Duration::ZERO).await.unwrap();
    assert!(rig.store.intend_command(&running, 0, None).await.unwrap());
    assert!(!rig.store.intend_command(&running, 0, None).await.unwrap());
    let after_earlier_try = rig.store.settle_command(&running, 0, None).await.unwrap().remove(0);
    assert!(matches!(after_earlier_try.phase, StagePhase::Running(running) if running.command.sent));
    let timed_out = Ending::failure(Failure::QueueTimeout, "");
    assert_eq!(phase(&rig.store.end_stage(&queued, &timed_out, true).await.unwrap()[0]), "Running");
    assert_eq!((rig.state(&slot).await, rig.announced()), (VmState::Ready, "Recount".into()));
}

#[tokio::test]
async fn a_discarded_vm_sends_its_stage_back_until_its_tries_are_spent() {
    let rig = Rig::start().await;
    let row = rig.enqueue(1, 1, 0).await;
    for (costs_a_try, never_made, slot_state, stage_state) in [
        (false, true, VmState::Absent, "Waiting"),
        (true, false, VmState::Dirty, "Waiting"),
        (true, true, VmState::Absent, "Ended"),
    ] {
        let slot = rig.grant(Some(&row), true).await;
        assert!(rig.discard(&slot, Discard { costs_a_try, never_made, ..Discard::default() }).await);
        assert_eq!((rig.state(&slot).await, &*phase(&rig.row(&row).await)), (slot_state, stage_state));
    }
    assert_eq!(rig.row(&row).await.ended().unwrap().reason, Some(Failure::ProvisioningFailed));
}

#[tokio::test]
async fn the_queue_is_in_order_and_leaves_out_those_that_cannot_be_served() {
    let rig = Rig::start().await;
    let (low, high, same_analysis) =
        (rig.enqueue(1, 1, 0).await, rig.enqueue(2, 2, 5).await, rig.enqueue(3, 2, 1).await);
    let front = async || {
        let queue = rig.store.queues().await.unwrap().pools.remove(0);
        (Vec::from_iter(queue.front.iter().map(|stage| stage.id)), queue.spares.len(), queue.empty)
    };
    let spare = rig.grant(None, true).await;
    assert_eq!(front().await, (vec![high.id, same_analysis.id, low.id], 1, 1));
    assert_eq!(rig.grant(Some(&high), false).await.vm_token, spare.vm_token);
    assert!(matches!(rig.decide(Some(&same_analysis), true).await, Some(Applied::Deferred(_))));
    assert!(
        matches!(rig.row(&same_analysis).await.phase, StagePhase::Waiting(stage) if stage.deferral == Some(Wait::AnalysisBusy))
    );
    assert!(rig.decide(Some(&low), false).await.is_none());
    assert_eq!(front().await, (vec![low.id], 0, 1));
}

#[tokio::test]
async fn a_later_term_shuts_out_this_one() {
    let rig = Rig::start().await;
    let row = rig.enqueue(1, 1, 0).await;
    let mut successor = rig.database.candidate().await.unwrap();
    assert!(!successor.follows_a_restart(Uuid::max()).await.unwrap());
    successor.begin_term(Uuid::max()).await.unwrap();
    let refusal = rig.store.requeue(&row, 1, None).await.unwrap_err();
    assert!(refusal.to_string().contains("another controller has taken over"), "{refusal}");
}

#[tokio::test]
async fn sql_refuses_a_stage_exactly_when_check_does() {
    let (rig, mut random) = (Rig::start().await, fastrand::Rng::with_seed(1));
    for round in 1..200 {
        let mut specs = Vec::<VmPoolSpec>::new();
        for (uid, name) in [(1, "a"), (2, "b")] {
            let guest = json!({"shell": random.choice([None, Some("Posix"), Some("PowerShell")]), "discStorage": (random.u8(..4) > 0).then_some("discs"), "user": random.bool().then_some("lab")});
            let proxmox = json!({"secretRef": {"name": random.choice(["s", "s", "t"])}});
            let private = random.choice([None, Some("x"), Some("x"), Some("x"), Some("y")]).unwrap();
            let isolation =
                json!({"private": private.map(|bridge| json!({"bridge": bridge, "spansNodes": random.bool()}))});
            let spec = stack::manifests::pool(name, 1, random.u32(1..3))
                .with(json!({"isolation": isolation, "nodes": [{"name": random.choice(["m", "n"])}]}))
                .with(json!({"guest": guest, "proxmox": proxmox, "guestType": random.choice(["x", "y"])}));
            let spec: VmPoolSpec = serde_json::from_value(spec["spec"].clone()).unwrap();
            let mut pool = Pool {
                uid: Uuid::from_u128(uid),
                name: name.into(),
                guest_type: spec.guest_type.clone(),
                vmid_min: spec.vmid_range.min,
                vmid_max: spec.vmid_range.max,
                ..Pool::default()
            };
            (pool.recipe.work_folder, pool.recipe.disc_storage) =
                (spec.guest.as_ref().and_then(WorkFolder::of), spec.disc_storage().cloned());
            (pool.recipe.secret, pool.recipe.user) =
                (spec.proxmox.secret_ref.name.clone(), spec.guest.clone().unwrap().user);
            (pool.recipe.isolation, pool.recipe.nodes) = (spec.isolation.clone(), vec![spec.nodes[0].name.clone()]);
            rig.store.forget_pool(pool.uid).await.unwrap();
            rig.store.save_pool(&pool).await.unwrap();
            specs.push(spec);
        }
        let extras = [
            json!({}),
            json!({"keep": true}),
            json!({"inputs": [{"name": "i", "text": ""}]}),
            json!({"outputs": [{"name": "o", "path": "o"}]}),
            json!({"detonate": {"seconds": 1}}),
            json!({"pool": "a", "gateway": {"pool": "b"}}),
            json!({"disks": [{"from": "s"}]}),
            json!({"disks": [{"from": "s"}]}),
        ];
        let mut stage = |name, kinds| {
            stack::manifests::worker(name, random.choice(["a", "b"]).unwrap())
                .with(extras[random.usize(..kinds)].clone())
        };
        let needs = needs::needs(
            &serde_json::from_value(json!({"sample": {"sha256": ""}, "stages": [stage("s", 6), stage("t", 8)]}))
                .unwrap(),
            0,
        );
        let is_refused =
            needs.iter().any(|need| need.is_met(|name| specs.get(usize::from(name == "b"))) == Some(false));
        let id = Uuid::from_u128(round);
        let rows = rig
            .store
            .enqueue(&NewStage { job_uid: id, analysis_id: id, needs, ..NewStage::default() }, "")
            .await
            .unwrap();
        assert_eq!(rows[0].queue_entry().unwrap().refusal.is_some(), is_refused, "round {round}");
    }
}

#[tokio::test]
async fn sql_offers_the_namespace_that_fair_share_serves_next() {
    let (mut rig, mut random) = (Rig::start().await, fastrand::Rng::with_seed(1));
    let names = ["a", "b", "c", "d", "e", "f", "g"];
    let shares = names
        .map(|name| json!({"name": name, "weight": random.i32(1..4), "max": random.bool().then(|| random.i32(0..4))}));
    let shares = Shares::of(&serde_json::from_value(json!({"namespaces": shares})).unwrap());
    (rig.pool.recipe.shares, rig.pool.vmid_max) = (Some(shares.clone()), 199);
    rig.store.save_pool(&rig.pool).await.unwrap();
    rig.store.claim_slots(&rig.pool).await.unwrap();
    let mut standings = names.map(|_| Standing::default());
    let mut waiting = names.map(|_| Vec::new());
    for round in 1..100 {
        let (id, index) = (Uuid::from_u128(round), random.usize(..names.len()));
        let stage =
            NewStage { job_uid: id, analysis_id: id, namespace: names[index], pool: "p", ..NewStage::default() };
        waiting[index].extend(rig.store.enqueue(&stage, "").await.unwrap());
        let next = next_to_serve(
            (0..names.len()).map(|n| waiting[n].first().map(|_| (shares.entitlement(names[n]), standings[n]))),
        );
        let offered = rig.store.queues().await.unwrap().pools.remove(0).tenants.unwrap().next;
        assert_eq!(offered.first().map(|tenant| &*tenant.namespace), next.map(|n| names[n]), "round {round}");
        if let Some(next) = next.filter(|_| random.bool()) {
            rig.grant(waiting[next].pop().as_ref(), true).await;
            standings[next] = standings[next].served(round as i64);
        }
    }
}
