//! Checks what a VM is connected to against its pool's isolation rule, and unplugs it.

use crate::api::containment::Isolation;
use crate::model::isolation;
use crate::model::properties::{Properties, family, is_on};
use crate::model::text::brief;
use crate::proxmox::config::Config;
use crate::proxmox::ownership::OwnedVm;
use crate::proxmox::{Client, Result};
use crate::proxmox::{Vm, qemu::Setting};

/// Each option of a VM as it is now, and as it will be once its pending changes apply.
pub struct Options {
    current: Vec<(String, Properties)>,
    pending: Vec<(String, Properties)>,
}

impl Options {
    pub async fn of(client: &Client, vm: &Vm) -> Result<Self> {
        let (mut current, mut pending) = (Vec::new(), Vec::new());
        for setting in client.settings(vm).await? {
            current.extend(setting.value.map(|value| (setting.key.clone(), Properties::of(&value))));
            pending.extend(setting.pending.map(|value| (setting.key, Properties::of(&value))));
        }
        Ok(Self { current, pending })
    }

    pub fn of_snapshot(config: &Config) -> Self {
        let current = config.options.iter().map(|(key, value)| (key.clone(), Properties::of(value))).collect();
        Self { current, pending: Vec::new() }
    }

    /// Describes every way in which these options, or the firewall of `vm`, break the rule.
    pub async fn breach(&self, client: &Client, rule: &Isolation, vm: &Vm) -> Result<Option<String>> {
        let judge = |(key, value): &(String, Properties)| isolation::breach(rule, key, value);
        let mut breaches = Vec::from_iter(self.current.iter().filter_map(judge));
        let to_come = Vec::from_iter(self.pending.iter().filter_map(judge).filter(|breach| !breaches.contains(breach)));
        breaches.extend(to_come.iter().map(|breach| format!("{breach} (a pending change)")));
        // The firewall is checked only if no breach is known, so that a known breach does not wait for these calls.
        if rule.firewall && breaches.is_empty() {
            if !client.has_firewall(vm).await? {
                breaches.push("the VM's firewall is off".into());
            } else if !client.cluster_has_firewall().await? {
                breaches.push("the cluster's firewall is off".into());
            }
        }
        Ok((!breaches.is_empty()).then(|| brief(&breaches.join("; "))))
    }

    /// Returns the strictest rule that these options satisfy.
    pub fn least_rule(&self) -> Isolation {
        isolation::least_rule(self.current.iter().chain(&self.pending))
    }
}

/// Reads a VM's options, and describes every way in which it breaks the rule.
pub async fn breach(client: &Client, rule: &Isolation, vm: &Vm) -> Result<Option<String>> {
    Options::of(client, vm).await?.breach(client, rule, vm).await
}

/// Unplugs every card. Returns why the VM may still be connected, if it may.
pub async fn unplug(client: &Client, own: &OwnedVm) -> Result<Option<String>> {
    if let Some(why) = isolation::beyond_unplugging(own.config.options.keys()) {
        return Ok(Some(why));
    }
    let is_plugged_in = |card: &Properties| !is_on(card.get("link_down"));
    // The whole value is sent, since a card that lacks its address would be replaced.
    let cards = own.config.card_options().filter(|(_, card)| is_plugged_in(card));
    let unplugged = Vec::from_iter(cards.map(|(key, card)| (key, card.with("link_down", "1").0)));
    if !unplugged.is_empty() {
        let changes = Vec::from_iter(unplugged.iter().map(|(key, value)| (*key, &**value)));
        client.configure(own, &changes).await?;
    }
    // Proxmox accepts a change that it cannot make at once, and leaves it pending.
    let settings = client.settings(&own.vm).await?;
    let is_live =
        |card: &&Setting| card.value.iter().chain(&card.pending).any(|value| is_plugged_in(&Properties::of(value)));
    let live = settings.iter().filter(|setting| family(&setting.key) == "net").find(is_live);
    Ok(live.map(|card| format!("{} cannot be unplugged while the VM runs", card.key)))
}
