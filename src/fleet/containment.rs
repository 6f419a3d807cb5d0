//! What a live VM is connected to: judging that by its pool's rule, and cutting it off.

use super::ownership::Own;
use crate::api::containment::Isolation;
use crate::model::isolation;
use crate::model::properties::{Properties, family, is_on};
use crate::proxmox::config::Config;
use crate::proxmox::qemu::{Setting, Vm};
use crate::proxmox::{Client, Result, brief};

/// Every way in which a VM breaks the rule, now or once its pending changes apply.
pub async fn breach(client: &Client, rule: Option<&Isolation>, vm: &Vm) -> Result<Option<String>> {
    let Some(rule) = rule else { return Ok(None) };
    let mut breaches = Vec::new();
    for Setting { key, value, pending } in client.settings(vm).await? {
        let judge = |value| isolation::breach(rule, &key, &Properties::of(&value?));
        breaches.extend(judge(value).or(judge(pending).map(|breach| format!("{breach} (a pending change)"))));
    }
    with_firewall(client, rule, vm, breaches).await
}

/// The same for a snapshot of `vm`, which has this config.
pub async fn breach_in_snapshot(client: &Client, rule: &Isolation, vm: &Vm, config: &Config) -> Result<Option<String>> {
    let breaches =
        config.options.iter().filter_map(|(key, value)| isolation::breach(rule, key, &Properties::of(value)));
    with_firewall(client, rule, vm, breaches.collect()).await
}

async fn with_firewall(
    client: &Client,
    rule: &Isolation,
    vm: &Vm,
    mut breaches: Vec<String>,
) -> Result<Option<String>> {
    // A breach that is known does not wait for these calls.
    if rule.firewall && breaches.is_empty() {
        if !client.has_firewall(vm).await? {
            breaches.push("the VM's firewall is off".into());
        } else if !client.cluster_has_firewall().await? {
            breaches.push("the cluster's firewall is off".into());
        }
    }
    Ok((!breaches.is_empty()).then(|| brief(&breaches.join("; "))))
}

/// Unplugs every card. Returns why the VM may still be connected, if it may.
pub async fn unplug(client: &Client, own: &Own) -> Result<Option<String>> {
    if let Some(why) = isolation::beyond_unplugging(own.config.options.keys()) {
        return Ok(Some(why));
    }
    let is_plugged_in = |card: &Properties| !is_on(card.get("link_down"));
    // The whole value is sent, since a card that lacks its address would be replaced.
    let cards = own.config.card_options().filter(|(_, card)| is_plugged_in(card));
    let unplugged = Vec::from_iter(cards.map(|(key, card)| (key, card.with("link_down", "1"))));
    if !unplugged.is_empty() {
        let changes = Vec::from_iter(unplugged.iter().map(|(key, value)| (*key, &**value)));
        client.configure(&own.vm, &own.config, &changes).await?;
    }
    // Proxmox accepts a change that it cannot make at once, and leaves it pending.
    let settings = client.settings(&own.vm).await?;
    let is_live =
        |card: &&Setting| card.value.iter().chain(&card.pending).any(|value| is_plugged_in(&Properties::of(value)));
    let live = settings.iter().filter(|setting| family(&setting.key) == "net").find(is_live);
    Ok(live.map(|card| format!("{} cannot be unplugged while the VM runs", card.key)))
}
