//! Broken promises, as far as the simulator's record shows them.

use std::collections::HashMap;

use crate::proxmox::{Action, Actor, Entry};

/// The `namespace/job/stage` for which a VM's description says that it was handed over.
pub fn stamp(description: &str) -> Option<&str> {
    description.split(' ').find_map(|field| field.strip_prefix("job="))
}

pub fn breaches(record: &[Entry]) -> Vec<String> {
    let mut breaches = Vec::new();
    let (mut holders, mut commands) = (HashMap::new(), HashMap::new());
    for entry @ Entry { vmid, action, instance, .. } in record.iter().filter(|entry| entry.actor == Actor::Api) {
        if entry.made_by == Actor::Person || entry.template {
            breaches.push(format!("promise 3: {action:?} on {vmid}, which is not sandpool's"));
        }
        let Some(stamp) = stamp(&entry.description) else {
            breaches.extend(
                (*action == Action::Exec).then(|| format!("promise 2: a command ran on {vmid} before hand-over")),
            );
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
