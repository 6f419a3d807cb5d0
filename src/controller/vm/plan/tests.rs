use super::*;
use crate::model::reasons::Reason;
use jiff::Timestamp;
use uuid::Uuid;

const TIMERS: Timers =
    Timers { resync: Duration::from_secs(10), clone_settle: Duration::from_secs(60), vmid_rest: Duration::ZERO };

#[test]
fn only_a_vm_with_the_recorded_token_is_destroyed() {
    let (token, other) = (Uuid::from_u128(1), Uuid::from_u128(2));
    let slot = |open, age| Slot {
        vm_token: Some(token),
        vm_clone_open: open,
        vm_created_at: Some(Timestamp::UNIX_EPOCH),
        now: Timestamp::constant(age, 0),
        ..Slot::default()
    };
    let ours = |actual, lock| Found::marked(Some(token), actual, lock);
    let stub = || Found::Stub("clone".into());
    for (slot, found, expected) in [
        (slot(false, 0), ours(token, None), "destroy"),
        (slot(true, 0), ours(token, None), "close"),
        (slot(false, 0), ours(token, Some("suspended")), "destroy"),
        (slot(false, 0), ours(token, Some("backup")), "pause"),
        (slot(false, 0), ours(token, Some("snapshot")), "locked"),
        (slot(true, 59), ours(token, Some("clone")), "settle"),
        (slot(true, 60), ours(token, Some("clone")), "locked"),
        (slot(false, 0), ours(other, None), "adopt"),
        (slot(false, 0), Found::Nothing, "vacate"),
        (slot(true, 59), Found::Nothing, "settle"),
        (slot(true, 60), Found::Nothing, "vacate"),
        (slot(true, 59), stub(), "settle"),
        (slot(true, 60), stub(), "locked"),
        (Slot::default(), stub(), "StuckLock"),
        (slot(true, 59), Found::Hidden, "settle"),
        (slot(true, 60), Found::Hidden, "ForeignGuest"),
        (slot(true, 0), Found::Foreign("a template".into()), "ForeignGuest"),
    ] {
        let planned = match cleanup(&slot, found.clone(), TIMERS) {
            Cleanup::Wait(_) => "settle",
            Cleanup::CloseClone => "close",
            Cleanup::EndTrial | Cleanup::TryClone(_) => "trial",
            Cleanup::Vacate => "vacate",
            Cleanup::Destroy(_) => "destroy",
            Cleanup::Pause(_) => "pause",
            Cleanup::Locked(_) | Cleanup::Stub(_) => "locked",
            Cleanup::Discard(why) => why.blocks.map(Reason::name).or(why.adopts.map(|_| "adopt")).unwrap_or("discard"),
        };
        assert_eq!(planned, expected, "{found:?}");
    }
}

#[test]
fn only_an_order_lets_a_slot_clone() {
    let slot = |vm_state, task: Option<&str>| Slot { vm_state, vm_task: task.map(Into::into), ..Slot::default() };
    for (slot, suspect, order, expected) in [
        (slot(VmState::Cloning, None), false, Some(()), "Clone"),
        (slot(VmState::Cloning, None), false, None, "Discard"),
        (slot(VmState::Cloning, Some("UPID")), false, None, "AwaitClone"),
        (slot(VmState::Dirty, None), false, Some(()), "Discard"),
        (slot(VmState::Dirty, None), false, None, "Clean"),
        (slot(VmState::Ready, None), false, None, "Rest"),
        (slot(VmState::Ready, None), true, None, "Verify"),
        (Slot { leased: true, ..slot(VmState::Absent, None) }, true, None, "Rest"),
    ] {
        let planned = format!("{:?}", work(&slot, suspect, order));
        assert!(planned.starts_with(expected), "{planned}");
    }
}

#[test]
fn only_a_definite_failure_costs_a_try_and_only_a_refusal_leaves_nothing() {
    for (delivery, cause, costs_a_try, never_made, blame) in [
        (Delivery::Refused(500), Cause::Other, true, true, Blame::Vm),
        (Delivery::TaskFailed, Cause::Other, true, false, Blame::Vm),
        (Delivery::TaskFailed, Cause::VolumeExists, false, false, Blame::Vm),
        (Delivery::TaskFailed, Cause::VmidTaken, false, true, Blame::Proxmox),
        (Delivery::TaskFailed, Cause::StorageFull, false, false, Blame::Storage),
        (Delivery::Refused(403), Cause::Forbidden, false, true, Blame::Proxmox),
        (Delivery::Refused(595), Cause::NodeDown, false, true, Blame::Node),
        (Delivery::NotSent, Cause::Other, false, true, Blame::Proxmox),
        (Delivery::Unknown, Cause::Unreachable, false, false, Blame::Proxmox),
    ] {
        let (why, blamed) = clone_failed(&Slot::default(), &Error::of(delivery, cause));
        assert_eq!(
            (why.costs_a_try, why.never_made, blamed),
            (costs_a_try, never_made, blame),
            "{delivery:?} {cause:?}"
        );
    }
}

#[test]
fn a_guest_has_its_time_to_get_ready_only_while_proxmox_answers() {
    let silent = || Err(Error::of(Delivery::Refused(500), Cause::AgentSilent));
    for (seconds, answer, expected) in [
        (999, Ok(Vec::new()), "Ready"),
        (299, silent(), "NotYet"),
        (300, silent(), "Discard"),
        (1, Err(Error::of(Delivery::Refused(500), Cause::NotRunning)), "Discard"),
        (999, Err(Error::of(Delivery::Unknown, Cause::Unreachable)), "Delayed"),
    ] {
        let mut slot = Slot {
            vm_started_at: Some(Timestamp::UNIX_EPOCH),
            now: Timestamp::constant(seconds, 0),
            ..Slot::default()
        };
        slot.pool.recipe.ready_timeout_seconds = 300;
        let planned = format!("{:?}", probed(&slot, answer));
        assert!(planned.starts_with(expected), "{planned}");
    }
}

#[test]
fn clean_up_comes_to_rest_and_destroys_nothing_that_is_not_ours() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let [recorded, actual] = [(); 2].map(|()| Uuid::from_u128(random.u128(..2)));
        let guests =
            [Found::Nothing, Found::Hidden, Found::Foreign("a VM".into()), Found::marked(Some(recorded), actual, None)];
        let mut found = guests[random.usize(..guests.len())].clone();
        let mut slot = Slot {
            vm_state: VmState::Dirty,
            vm_token: Some(recorded),
            vm_clone_open: random.bool(),
            ..Slot::default()
        };
        let rests = (0..5).any(|_| {
            match cleanup(&slot.clone(), found.clone(), TIMERS) {
                Cleanup::Wait(_) => return true,
                Cleanup::Vacate => slot = Slot::default(),
                Cleanup::CloseClone => slot.vm_clone_open = false,
                Cleanup::Destroy(own) => {
                    assert_eq!(std::mem::replace(&mut found, Found::Nothing), Found::Ours(own), "seed {seed}");
                    assert_eq!(slot.vm_token, Some(actual), "seed {seed}");
                }
                Cleanup::Discard(Discard { adopts: Some((token, _)), .. }) => {
                    (slot.vm_token, found) = (Some(token), Found::marked(Some(token), actual, None))
                }
                Cleanup::Discard(why) => (slot.vm_state, slot.problem_message) = (VmState::Blocked, Some(why.message)),
                other => panic!("seed {seed}: {other:?}"),
            }
            work::<()>(&slot, false, None) == Work::Rest
        });
        assert!(rests && !matches!(found, Found::Ours(_) | Found::Leaked { .. }), "seed {seed}");
    }
}
