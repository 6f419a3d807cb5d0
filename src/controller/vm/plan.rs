//! What a slot needs next, and what to make of each answer from Proxmox. No I/O.

use crate::controller::context::Timers;
use crate::model::reasons::{Class, Obstacle};
use crate::model::timing::{Poll, between, seconds};
use crate::proxmox::config::{Config, EMPTY_DRIVE};
use crate::proxmox::ownership::{Found, OwnedVm};
use crate::proxmox::{self, Cause, Delivery, Error};
use crate::store::pools::Source;
use crate::store::slots::{Discard, Slot, VmState};
use jiff::Timestamp;
use std::time::Duration;

const BOOT_POLL: Poll = Poll { fraction: 8, millis: 100..=2000 };
/// Proxmox loads firewall rules every 10 seconds, and needs a moment to compile them.
const FIREWALL_CYCLE: Duration = Duration::from_secs(12);

#[derive(Debug, PartialEq)]
pub enum Work<'a, Order> {
    Clone(Order),
    AwaitClone(&'a str),
    Discard(Discard),
    Boot,
    Clean,
    Verify,
    Rest,
}

/// Picks the work for a slot. `suspect` asks that even a settled slot be compared with Proxmox.
pub fn work<Order>(slot: &Slot, suspect: bool, order: Option<Order>) -> Work<'_, Order> {
    match (slot.vm_state, order, &slot.vm_task) {
        (VmState::Cloning, Some(order), _) => Work::Clone(order),
        (_, Some(_), _) => Work::Discard(Discard { never_made: true, ..Discard::because("it is no longer wanted") }),
        (VmState::Cloning, None, Some(task)) => Work::AwaitClone(task),
        (VmState::Cloning, None, None) => Work::Discard(Discard::because("the clone's outcome is unknown")),
        (VmState::Starting, ..) => Work::Boot,
        (VmState::Dirty | VmState::Blocked, ..) => Work::Clean,
        // An external writer's lease comes with a VM that sandpool leaves alone.
        (VmState::Absent, ..) if suspect && !slot.leased => Work::Verify,
        (VmState::Ready, ..) if suspect => Work::Verify,
        (VmState::Absent | VmState::Ready, ..) => Work::Rest,
    }
}

pub enum Check {
    Sound,
    Ours(OwnedVm),
    Discard(Discard),
}

/// Compares a settled slot with what is on its vmid.
pub fn check(slot: &Slot, found: Found) -> Check {
    match found {
        Found::Nothing if slot.vm_state == VmState::Absent => Check::Sound,
        Found::Hidden if slot.handed_over => Check::Sound,
        found => found.or_discard(slot.vmid, slot.vm_token).map_or_else(Check::Discard, Check::Ours),
    }
}

/// Returns why no VM can be cloned onto a vmid that has this occupant, or `None` if the vmid is free.
pub fn occupied(slot: &Slot, occupant: Found) -> Option<Discard> {
    let why = Some(occupant).filter(|occupant| *occupant != Found::Nothing)?.or_discard(slot.vmid, None).err()?;
    Some(Discard { never_made: true, ..why })
}

/// What is to be avoided after a failed clone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    Vm,
    Node,
    Storage,
    Proxmox,
}

pub fn clone_failed(slot: &Slot, error: &Error) -> (Discard, Blame) {
    // A failed task may leave something behind, unless the vmid was taken. A refused call leaves nothing.
    let never_made = matches!(error.delivery, Delivery::NotSent | Delivery::Refused(_)) || error.is(Cause::VmidTaken);
    let plain = Discard { never_made, ..Discard::because(format!("cannot clone: {}", error.advice())) };
    match (error.delivery, error.cause) {
        (Delivery::Unknown, _) => {
            (Discard::because(format!("the clone's outcome is unknown: {error}")), Blame::Proxmox)
        }
        (_, Cause::NodeDown) => (plain, Blame::Node),
        (_, Cause::VolumeExists) => (
            Discard { blocks: Some(Obstacle::LeftoverVolume), message: leftover_volume(slot, error), ..plain },
            Blame::Vm,
        ),
        (_, cause) if cause.is_storage() => (plain, Blame::Storage),
        (delivery, _) if delivery != Delivery::NotSent && error.class() == Class::Definite => {
            (Discard { costs_a_try: true, ..plain }, Blame::Vm)
        }
        _ => (plain, Blame::Proxmox),
    }
}

fn leftover_volume(Slot { vmid, node, .. }: &Slot, error: &Error) -> String {
    let volume = error.volume().unwrap_or_default();
    format!(
        "no VM can be cloned onto vmid {vmid} while the volume {volume} is left over; if nothing uses it, \
         run as root on {node}: pvesm free STORAGE:{volume}"
    )
}

pub fn needs_agent(slot: &Slot) -> bool {
    slot.needs_agent || slot.pool.recipe.wait_for_agent
}

/// Returns the VM if it is fit to be started and made ready, or else the reason to discard it.
pub fn unused(slot: &Slot, found: Found) -> Result<OwnedVm, Discard> {
    let unfit = |why: &str| Err(Discard::because(format!("VM {} {why}", slot.vmid)));
    // A new VM that vanishes costs a try, since whatever removes each one would otherwise be given more for ever.
    let costs_a_try = found == Found::Nothing && slot.vm_ready.is_none();
    let own = found.or_discard(slot.vmid, slot.vm_token).map_err(|why| Discard { costs_a_try, ..why })?;
    if own.marker.job.is_some() {
        return unfit("has been used");
    }
    // A warm VM comes here again if its job needs the agent.
    if slot.vm_ready.as_ref().is_some_and(|ready| ready.digest != own.config.digest) {
        return unfit("was changed after it became ready");
    }
    if needs_agent(slot) && !own.config.has_agent() {
        let template = slot.vm_template.unwrap_or_default();
        let why = format!("template {template} has no guest agent; install one, and run: qm set {template} --agent 1");
        return Err(Discard::costing_a_try(why));
    }
    Ok(own)
}

/// Returns the changes that clear two flags which a clone inherits. `protection` would forbid the destroy, and
/// `onboot` would run the sample again when its node restarts.
pub fn inherited_flags(config: &Config) -> Vec<(&'static str, &'static str)> {
    if config.protection || config.onboot { vec![("protection", "0"), ("onboot", "0")] } else { Vec::new() }
}

/// Returns the changes that a new VM needs before its start. A CD drive cannot be added once the VM runs.
pub fn before_start(slot: &Slot, config: &Config) -> Vec<(&'static str, &'static str)> {
    let lacks_drive =
        slot.pool.recipe.disc_storage.as_ref().is_some_and(|storage| config.disc_drive(storage).is_none());
    let drive = config.free_drive().filter(|_| lacks_drive).map(|place| (place, EMPTY_DRIVE));
    inherited_flags(config).into_iter().chain(drive).collect()
}

/// Returns how long a new VM must wait before it starts: for its firewall rules, and for Proxmox to be done with the
/// vmid's last VM.
pub fn start_delay(slot: &Slot, timers: Timers) -> Duration {
    let since = |at: Option<Timestamp>| at.map(|at| between(at, slot.now));
    let has_rules = slot.pool.recipe.isolation.as_ref().is_some_and(|rule| rule.firewall);
    let for_rules = has_rules.then(|| FIREWALL_CYCLE.saturating_sub(since(slot.vm_cloned_at).unwrap_or_default()));
    let for_rest = since(slot.resting_since).map(|rested| timers.vmid_rest.saturating_sub(rested));
    for_rules.max(for_rest).unwrap_or_default()
}

/// Returns the reason to discard a VM that failed to start, or `None` if the same VM is worth another try.
pub fn start_failed(slot: &Slot, error: &Error) -> Option<Discard> {
    let costs_a_try = error.class() == Class::Definite;
    let why = Discard { costs_a_try, ..Discard::because(format!("cannot start VM {}: {}", slot.vmid, error.advice())) };
    // A storage failure discards the VM too, since another node's storage may work.
    (costs_a_try || error.cause.is_storage()).then_some(why)
}

#[derive(Debug)]
pub enum Probe {
    Ready(Vec<(String, String)>),
    NotYet(Duration),
    Discard(Discard),
    Delayed(Error),
}

/// Decides what a guest agent's answer means for a VM that is booting.
pub fn probed(slot: &Slot, answer: proxmox::Result<Vec<(String, String)>>) -> Probe {
    let (vmid, recipe) = (slot.vmid, &slot.pool.recipe);
    let (hopeless, cause) = match answer {
        Ok(addresses) if addresses.is_empty() && recipe.wait_for_address => {
            (false, "the guest has no IP address".into())
        }
        Ok(addresses) => return Probe::Ready(addresses),
        Err(error) if slot.vm_ready.is_some() && error.is(Cause::NotRunning) => {
            return Probe::Discard(Discard::because(format!("VM {vmid} is not running")));
        }
        Err(error) if error.delivery == Delivery::Refused(500) => (error.is(Cause::NotRunning), error.to_string()),
        Err(error) => return Probe::Delayed(error),
    };
    let waited = slot.vm_started_at.map(|at| between(at, slot.now)).unwrap_or_default();
    if hopeless || waited >= seconds(recipe.ready_timeout_seconds) {
        return Probe::Discard(Discard::costing_a_try(format!(
            "VM {vmid} was not ready after {} s: {cause}",
            waited.as_secs()
        )));
    }
    Probe::NotYet(BOOT_POLL.pause(waited))
}

/// Returns for how long a VM has run, if its guest has never been ready.
pub fn booting_for(slot: &Slot) -> Option<Duration> {
    slot.vm_started_at.filter(|_| slot.vm_ready.is_none()).map(|at| between(at, slot.now))
}

#[derive(Debug, PartialEq)]
pub enum Cleanup<'a> {
    Wait(Duration),
    /// The vmid is free, so the slot can be emptied.
    Vacate,
    /// Our clone has had its effect.
    CloseClone,
    Destroy(OwnedVm),
    /// The VM is ours, but has this lock.
    Locked(String),
    /// A task that died has left a stub of our VM, which has this lock.
    Stub(String),
    /// Pause the VM. A backup's lock forbids a stop, but it is the one lock that allows a pause.
    Pause(OwnedVm),
    Discard(Discard),
    /// Make a trial clone, to see whether a leftover volume is still there.
    TryClone(&'a Source),
    /// The trial clone left nothing, so the slot stays blocked.
    EndTrial,
}

/// Returns whether a clone of unknown outcome may still take effect.
pub fn settling(slot: &Slot, timers: Timers) -> bool {
    slot.vm_clone_open && slot.vm_created_at.is_some_and(|at| between(at, slot.now) < timers.clone_settle)
}

/// Picks the next step for a dirty or blocked slot, given what is on its vmid.
pub fn cleanup(slot: &Slot, found: Found, timers: Timers) -> Cleanup<'_> {
    let (settling, settle) = (settling(slot, timers), Cleanup::Wait(timers.clone_settle / 20));
    let found = match found {
        Found::Nothing | Found::Stub(_) | Found::Hidden if settling => return settle,
        Found::Nothing if slot.problem == Some(Obstacle::LeftoverVolume) => return trial(slot, timers),
        Found::Nothing => return Cleanup::Vacate,
        Found::Stub(lock) if slot.vm_token.is_some() => return Cleanup::Stub(lock),
        found => found,
    };
    let is_known =
        |why: &Discard| slot.vm_state == VmState::Blocked && slot.problem_message.as_ref() == Some(&why.message);
    match found.or_discard(slot.vmid, slot.vm_token) {
        // The sweep wakes the slot sooner if the guest goes.
        Err(why) if is_known(&why) => Cleanup::Wait(timers.resync * 6),
        Err(why) => Cleanup::Discard(why),
        Ok(own) => match own.config.lock.clone() {
            Some(lock) if lock == "clone" && settling => settle,
            Some(lock) if lock == "backup" => Cleanup::Pause(own),
            Some(lock) if lock != "suspended" => Cleanup::Locked(lock),
            _ if slot.vm_clone_open => Cleanup::CloseClone,
            _ => Cleanup::Destroy(own),
        },
    }
}

/// Picks the next step for a slot that a leftover volume blocks.
fn trial(slot: &Slot, timers: Timers) -> Cleanup<'_> {
    let is_due = slot.vm_created_at.is_none_or(|at| between(at, slot.now) >= timers.resync * 6);
    match slot.pool.recipe.sources.iter().find(|source| source.node == slot.node) {
        _ if slot.vm_token.is_some() => Cleanup::EndTrial,
        _ if !is_due || slot.pool.not_ready.is_some() || slot.pool.paused => Cleanup::Wait(timers.resync),
        Some(source) => Cleanup::TryClone(source),
        None => Cleanup::Vacate,
    }
}

#[cfg(test)]
mod tests;
