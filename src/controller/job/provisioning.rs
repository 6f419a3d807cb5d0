//! Provisioning: the stage has a lease, and the VM loop (`controller/vm.rs`) clones and starts its VM.
//!
//! The job loop has no step of its own here. It is woken when the VM is ready, or when the VM has been given up and the
//! stage is waiting again.

use super::queue_entry;
use super::step::{Current, Plan};
use crate::store::phases::Provisioning;

pub fn plan<Step>(stage: Current, Provisioning { entry, .. }: &Provisioning) -> Plan<Step> {
    queue_entry::check(stage, entry).unwrap_or_else(|| Plan::Wait(queue_entry::time_left(stage, entry)))
}
