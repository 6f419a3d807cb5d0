//! The transitions, against PostgreSQL alone.

use super::change::Change;
use super::pools::{Pool, Source};
use super::schedule::{Decision, Done, Intent};
use super::slots::{Discard, Ready, Slot, VmState};
use super::stages::{Ending, NewStage, StageRow, State};
use super::{Database, Leader};
use crate::model::reasons::{Failure, Wait};
use crate::sync::lock;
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
    /// With a pool `p` of the slots 100 and 101.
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
        assert_eq!(rig.told(), "PoolSaved SlotsClaimed");
        rig
    }

    fn told(&self) -> String {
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

    async fn decide(&self, stage: Option<&StageRow>, clone: bool) -> Option<Done> {
        let source = Source { node: "pve1".into(), memory: 1, ..Source::default() };
        let clone = clone.then(|| Intent { token: Uuid::new_v4(), source: &source });
        let decision = Decision { pool: self.pool.uid, revision: "", stage: stage.map(|row| row.id), clone };
        self.store.carry_out(&[decision]).await.unwrap().pop()
    }

    async fn grant(&self, stage: Option<&StageRow>, clone: bool) -> Slot {
        match self.decide(stage, clone).await {
            Some(Done::Slot(slot)) => *slot,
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

#[tokio::test]
async fn a_stage_goes_from_the_queue_to_history_and_each_step_is_announced() {
    let rig = Rig::start().await;
    let queued = rig.enqueue(1, 1, 0).await;
    assert_eq!(rig.enqueue(1, 1, 0).await.id, queued.id);
    let (slot, running) = rig.hand_over(&queued).await;
    assert_eq!((running.state, running.vmid), (State::Running, Some(100)));
    let ending = Ending::failure(Failure::StageTimeout, "too\0slow");
    let ended = rig.store.end_stage(&running, &ending, true).await.unwrap().remove(0);
    assert!(ended.closed_at.is_some() && ended.lease.is_none() && ended.reason == Some(Failure::StageTimeout));
    assert_eq!(rig.state(&slot).await, VmState::Dirty);
    rig.store.vacate(&slot, None, Duration::ZERO).await.unwrap();
    assert_eq!(rig.told(), "Queued Granted VmChanged LeaseEnded SlotEmptied");
}

#[tokio::test]
async fn an_outdated_observation_changes_nothing() {
    let rig = Rig::start().await;
    let queued = rig.enqueue(1, 1, 0).await;
    let (slot, running) = rig.hand_over(&queued).await;
    let earlier_vm = Slot { vm_token: Some(Uuid::new_v4()), ..slot.clone() };
    rig.told();
    assert!(rig.decide(Some(&queued), true).await.is_none());
    assert!(!rig.discard(&earlier_vm, Discard::default()).await);
    assert!(!rig.discard(&slot, Discard { unused_only: true, ..Discard::default() }).await);
    assert!(!rig.store.retire_spare(&slot).await.unwrap());
    rig.store.vacate(&slot, None, Duration::ZERO).await.unwrap();
    assert!(rig.store.intend_command(&running, None).await.unwrap());
    assert!(!rig.store.intend_command(&running, None).await.unwrap());
    assert!(rig.store.settle_command(&running, 0, None).await.unwrap()[0].command_sent, "news of an earlier try");
    let timed_out = Ending::failure(Failure::QueueTimeout, "");
    assert_eq!(rig.store.end_stage(&queued, &timed_out, true).await.unwrap()[0].state, State::Running);
    assert_eq!((rig.state(&slot).await, rig.told()), (VmState::Ready, "Recount".into()));
}

#[tokio::test]
async fn a_discarded_vm_sends_its_stage_back_until_its_tries_are_spent() {
    let rig = Rig::start().await;
    let row = rig.enqueue(1, 1, 0).await;
    for (spends, never_made, slot_state, stage_state) in [
        (false, true, VmState::Absent, State::Waiting),
        (true, false, VmState::Dirty, State::Waiting),
        (true, true, VmState::Absent, State::Ended),
    ] {
        let slot = rig.grant(Some(&row), true).await;
        assert!(rig.discard(&slot, Discard { spends, never_made, ..Discard::default() }).await);
        assert_eq!((rig.state(&slot).await, rig.row(&row).await.state), (slot_state, stage_state));
    }
    assert_eq!(rig.row(&row).await.reason, Some(Failure::ProvisioningFailed));
}

#[tokio::test]
async fn the_queue_is_in_order_and_leaves_out_those_that_cannot_be_served() {
    let rig = Rig::start().await;
    let (low, high, twin) = (rig.enqueue(1, 1, 0).await, rig.enqueue(2, 2, 5).await, rig.enqueue(3, 2, 1).await);
    let front = async || {
        let line = rig.store.queues().await.unwrap().lines.remove(0);
        (Vec::from_iter(line.heads.iter().map(|head| head.id)), line.spares, line.empty)
    };
    let spare = rig.grant(None, true).await;
    assert_eq!(front().await, (vec![high.id, twin.id, low.id], 1, 1));
    assert_eq!(rig.grant(Some(&high), false).await.vm_token, spare.vm_token);
    assert!(matches!(rig.decide(Some(&twin), true).await, Some(Done::Deferred(_))));
    assert_eq!(rig.row(&twin).await.hold, Some(Wait::AnalysisBusy));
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
    let refusal = rig.store.requeue(&row, 1).await.unwrap_err();
    assert!(refusal.to_string().contains("another controller has taken over"), "{refusal}");
}
