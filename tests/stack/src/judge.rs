//! Broken promises, as far as the simulator's record shows them.

use std::collections::{HashMap, HashSet};

use crate::proxmox::{Action, Actor, Entry};

/// Returns a VM's stamp: the `namespace/job/stage` for which its description says that it was handed over.
pub fn stamp(description: &str) -> Option<&str> {
    description.split(' ').find_map(|field| field.strip_prefix("job="))
}

/// Given the entries that bear one stamp, returns the instance that was stamped last. The others were given up before
/// their hand-over. It need not be the newest, since a warm VM can replace one that was cloned after it.
pub fn last_stamped<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Option<u64> {
    let mut seen = HashSet::new();
    entries.into_iter().map(|entry| entry.instance).filter(|instance| seen.insert(*instance)).last()
}

pub fn breaches(record: &[Entry]) -> Vec<String> {
    let mut breaches = Vec::new();
    let (mut first_stamps, mut commands, mut held) = (HashMap::new(), HashMap::new(), HashSet::new());
    for entry @ Entry { vmid, action, instance, .. } in record.iter().filter(|entry| entry.actor == Actor::Api) {
        if entry.made_by == Actor::Person || entry.template {
            breaches.push(format!("promise 3: {action:?} on {vmid}, which is not sandpool's"));
        }
        // A VM that only waits for its outputs to be read is paused as it is. A held one is unplugged first.
        let is_unplugged = !entry.cards.is_empty() && entry.cards.iter().all(|card| card.contains("link_down=1"));
        if *action == Action::Paused && is_unplugged {
            held.insert(instance);
        }
        if *action == Action::Resumed && held.contains(instance) && !is_unplugged {
            breaches.push(format!("promise 9: {action:?} on the held VM {vmid}, which is plugged in"));
        }
        let Some(stamp) = stamp(&entry.description) else {
            if matches!(action, Action::Exec | Action::Script) {
                breaches.push(format!("promise 2: a command ran on {vmid} before hand-over"));
            }
            if *action == Action::DiscInserted {
                breaches.push(format!("promise 8: a disc went into {vmid} before it was stamped"));
            }
            continue;
        };
        let first = *first_stamps.entry(instance).or_insert(stamp);
        if first != stamp {
            breaches.push(format!("promise 2: one VM on {vmid} served both {first} and {stamp}"));
        }
        if *action == Action::Started {
            breaches.push(format!("promise 7: the used VM of {stamp} on {vmid} was started again"));
        }
        if *action == Action::Exec && commands.insert(stamp, vmid).is_some() {
            breaches.push(format!("promise 7: the command of {stamp} ran twice"));
        }
    }
    breaches.extend(breaches_with_disks(record));
    breaches.extend(breaches_with_vlans(record));
    breaches
}

/// A VM may have the disks only of a stopped VM of its own job, read-only, and must be gone before that one is.
fn breaches_with_disks(record: &[Entry]) -> Vec<String> {
    let job = |entry: &Entry| Some(stamp(&entry.description)?.rsplit_once('/')?.0.to_owned());
    let (mut breaches, mut jobs, mut running, mut lent) = (Vec::new(), HashMap::new(), HashSet::new(), Vec::new());
    for entry @ Entry { vmid, instance, .. } in record {
        jobs.extend(job(entry).map(|job| (*instance, job)));
        match entry.action {
            Action::Started => _ = running.insert(*instance),
            Action::Stopped => _ = running.remove(instance),
            Action::DiskAttached { lender, is_read_only } => {
                let faults = [
                    (job(entry).is_none_or(|job| jobs.get(&lender) != Some(&job)), "a disk of another job"),
                    (running.contains(&lender), "the disk of a running VM"),
                    (!is_read_only, "a disk that it can write"),
                ];
                breaches.extend(
                    faults
                        .iter()
                        .filter(|fault| fault.0)
                        .map(|(_, what)| format!("promise 8: {vmid} was given {what}")),
                );
                lent.push((lender, *instance));
            }
            // A destroy that dies half-way leaves an empty config, which names no disk.
            Action::Configured if entry.actor == Actor::Api && entry.description.is_empty() => {
                lent.retain(|(_, reader)| reader != instance);
            }
            Action::Destroyed => {
                if entry.actor == Actor::Api && lent.iter().any(|(lender, _)| lender == instance) {
                    breaches.push(format!("promise 8: {vmid} was destroyed while another VM had its disk"));
                }
                lent.retain(|(_, reader)| reader != instance);
            }
            _ => {}
        }
    }
    breaches
}

/// A clone of a parked template may run only in a VLAN where nothing else does, but the other VM of its own stage.
/// A card that a person has changed is not sandpool's doing.
pub fn breaches_with_vlans(record: &[Entry]) -> Vec<String> {
    let tag =
        |entry: &Entry| Some(entry.cards.first()?.split(',').find_map(|part| part.strip_prefix("tag="))?.to_owned());
    let stage = |entry: &Entry| stamp(&entry.description).map(|stamp| stamp.trim_end_matches(".gateway").to_owned());
    let (mut breaches, mut private, mut running) = (Vec::new(), HashSet::<&u64>::new(), HashMap::<u64, &Entry>::new());
    for entry @ Entry { vmid, instance, action, .. } in record {
        private.extend((tag(entry).as_deref() == Some("4094") && entry.made_by == Actor::Api).then_some(instance));
        let was = running.remove(instance);
        if entry.actor == Actor::Person && was.is_some_and(|was| was.cards != entry.cards) {
            private.remove(instance);
        }
        let runs = *action == Action::Started || (was.is_some() && *action != Action::Stopped);
        if !runs || !private.contains(instance) {
            continue;
        }
        match tag(entry).filter(|tag| !["1", "4094"].contains(&&**tag)) {
            None => breaches.push(format!("promise 12: {vmid} ran with no VLAN of its own")),
            Some(_) if was.is_some_and(|was| tag(was) == tag(entry)) => {}
            Some(own) => {
                let mut neighbours = running.values().filter(|other| tag(other).as_ref() == Some(&own));
                let stranger = neighbours.find(|other| stage(entry).is_none() || stage(other) != stage(entry));
                breaches
                    .extend(stranger.map(|other| format!("promise 12: {vmid} joined {} in VLAN {own}", other.vmid)));
            }
        }
        running.insert(*instance, entry);
    }
    breaches
}

/// Returns an entry of a made-up history: what sandpool did to one of its own VMs, which was stamped for `stage` if
/// that is not empty.
pub fn made_up(second: i64, action: Action, instance: u64, stage: &str) -> Entry {
    Entry {
        at: jiff::Timestamp::constant(second, 0),
        actor: Actor::Api,
        action,
        vmid: 9100,
        instance,
        made_by: Actor::Api,
        template: false,
        node: String::new(),
        source: Some(9000),
        disc: Vec::new(),
        cards: Vec::new(),
        description: if stage.is_empty() { String::new() } else { format!("sandpool job={stage}") },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Action::*;

    #[test]
    fn each_breach_in_a_made_up_history_is_reported() {
        let did = |action, instance, stage| made_up(0, action, instance, stage);
        let lend = |stage, is_read_only| did(DiskAttached { lender: 1, is_read_only }, 2, stage);
        let stopped = did(Stopped, 1, "j/a");
        for (history, expected) in [
            (vec![stopped.clone(), lend("j/b", true), did(Destroyed, 2, "j/b"), did(Destroyed, 1, "j/a")], ""),
            (vec![stopped.clone(), lend("k/b", true)], "promise 8: 9100 was given a disk of another job"),
            (vec![stopped.clone(), lend("j/b", false)], "promise 8: 9100 was given a disk that it can write"),
            (
                vec![did(Started, 1, ""), did(Configured, 1, "j/a"), lend("j/b", true)],
                "promise 8: 9100 was given the disk of a running VM",
            ),
            (
                vec![stopped, lend("j/b", true), did(Destroyed, 1, "j/a")],
                "promise 8: 9100 was destroyed while another VM had its disk",
            ),
            (vec![did(Started, 1, ""), did(Exec, 1, "a"), did(Destroyed, 1, "a"), did(Exec, 2, "b")], ""),
            (vec![did(Configured, 1, "a"), did(Configured, 1, "b")], "promise 2: one VM on 9100 served both a and b"),
            (vec![did(Exec, 1, "")], "promise 2: a command ran on 9100 before hand-over"),
            (
                vec![Entry { made_by: Actor::Person, ..did(Stopped, 1, "") }],
                "promise 3: Stopped on 9100, which is not sandpool's",
            ),
            (
                vec![Entry { template: true, ..did(Destroyed, 1, "") }],
                "promise 3: Destroyed on 9100, which is not sandpool's",
            ),
            (vec![did(DiscInserted, 1, "")], "promise 8: a disc went into 9100 before it was stamped"),
            (
                vec![
                    Entry { cards: vec!["virtio,link_down=1".into()], ..did(Paused, 1, "a") },
                    Entry { cards: vec!["virtio".into()], ..did(Resumed, 1, "a") },
                ],
                "promise 9: Resumed on the held VM 9100, which is plugged in",
            ),
            (vec![did(Started, 1, "a")], "promise 7: the used VM of a on 9100 was started again"),
            (vec![did(Exec, 1, "a"), did(Exec, 2, "a")], "promise 7: the command of a ran twice"),
        ] {
            assert_eq!(breaches(&history).join("; "), expected);
        }
    }

    #[test]
    fn only_a_stage_and_its_gateway_may_share_a_vlan() {
        let did = |action, instance, stage, tag| Entry {
            cards: vec![format!("virtio,tag={tag}")],
            ..made_up(0, action, instance, stage)
        };
        let first = [
            did(Configured, 1, "", 4094),
            did(Configured, 2, "", 4094),
            did(Started, 1, "", 5),
            did(Configured, 1, "j/a", 5),
        ];
        for (then, expected) in [
            (vec![did(Started, 2, "", 6), did(Configured, 2, "j/a.gateway", 5)], ""),
            (vec![did(Stopped, 1, "j/a", 5), did(Started, 2, "", 5)], ""),
            (
                vec![did(Started, 2, "", 6), did(Configured, 2, "k/a.gateway", 5)],
                "promise 12: 9100 joined 9100 in VLAN 5",
            ),
            (vec![did(Started, 2, "", 5)], "promise 12: 9100 joined 9100 in VLAN 5"),
            (vec![did(Started, 2, "", 4094)], "promise 12: 9100 ran with no VLAN of its own"),
        ] {
            assert_eq!(breaches(&[&first[..], &then].concat()).join("; "), expected);
        }
    }

    #[test]
    fn a_stage_has_the_vm_that_was_marked_last_whichever_is_newer_or_goes_first() {
        let entry = |&instance| made_up(0, Configured, instance, "");
        for (instances, expected) in [(&[][..], None), (&[1, 2, 1], Some(2)), (&[2, 2, 1, 2, 1], Some(1))] {
            assert_eq!(last_stamped(&instances.iter().map(entry).collect::<Vec<_>>()), expected, "{instances:?}");
        }
    }
}
