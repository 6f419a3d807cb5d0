//! Broken promises, as far as the simulator's record shows them.

use std::collections::{HashMap, HashSet};

use crate::proxmox::{Action, Actor, Entry};

/// The `namespace/job/stage` for which a VM's description says that it was handed over.
pub fn stamp(description: &str) -> Option<&str> {
    description.split(' ').find_map(|field| field.strip_prefix("job="))
}

/// Of the entries that bear one stamp, the instance that got it last. The others were given up before their hand-over.
/// It need not be the newest, since a warm VM can replace one that was cloned after it.
pub fn last_marked<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Option<u64> {
    let mut seen = HashSet::new();
    entries.into_iter().map(|entry| entry.instance).filter(|instance| seen.insert(*instance)).last()
}

pub fn breaches(record: &[Entry]) -> Vec<String> {
    let mut breaches = Vec::new();
    let (mut holders, mut commands) = (HashMap::new(), HashMap::new());
    for entry @ Entry { vmid, action, instance, .. } in record.iter().filter(|entry| entry.actor == Actor::Api) {
        if entry.made_by == Actor::Person || entry.template {
            breaches.push(format!("promise 3: {action:?} on {vmid}, which is not sandpool's"));
        }
        let Some(stamp) = stamp(&entry.description) else {
            if matches!(action, Action::Exec | Action::Script) {
                breaches.push(format!("promise 2: a command ran on {vmid} before hand-over"));
            }
            continue;
        };
        let first = *holders.entry(instance).or_insert(stamp);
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
    breaches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stage_has_the_vm_that_was_marked_last_whichever_is_newer_or_goes_first() {
        let entry = |&instance| Entry {
            at: jiff::Timestamp::UNIX_EPOCH,
            actor: Actor::Api,
            action: Action::Configured,
            vmid: 9100,
            instance,
            made_by: Actor::Api,
            template: false,
            node: String::new(),
            source: None,
            description: String::new(),
        };
        for (instances, expected) in [(&[][..], None), (&[1, 2, 1], Some(2)), (&[2, 2, 1, 2, 1], Some(1))] {
            assert_eq!(last_marked(&instances.iter().map(entry).collect::<Vec<_>>()), expected, "{instances:?}");
        }
    }
}
