//! Whether a ready VM is still fit to be handed over.

use crate::model::timing::between;
use crate::proxmox::ownership::OwnedVm;
use crate::store::files::Disc;
use crate::store::phases::{Lease, StageRow};
use crate::store::slots::Discard;
use std::time::Duration;

pub struct Candidate<'a> {
    pub row: &'a StageRow,
    pub lease: &'a Lease,
    pub disc: Option<&'a Disc>,
}

impl Candidate<'_> {
    fn replace(&self, why: &str) -> Discard {
        Discard::because(format!("VM {} {why}", self.lease.vmid))
    }

    /// Whether the VM became ready for this stage. A new VM that is unfit costs a try, since the next could be so too,
    /// for ever. A warm one does not, since it has had time to come to harm.
    fn is_new(&self) -> bool {
        self.lease.vm_ready.as_ref().is_some_and(|ready| ready.at >= self.row.queued_at)
    }

    pub fn unfit(&self, why: &str) -> Discard {
        Discard { costs_a_try: self.is_new(), ..self.replace(why) }
    }

    pub fn stopped(&self) -> Discard {
        self.unfit("is not running")
    }

    pub fn breaching(&self, breach: &str) -> Discard {
        Discard { costs_a_try: self.is_new(), ..Discard::breaching(self.lease.vmid, breach) }
    }

    /// Decides whether it costs a try that the VM was not found.
    pub fn gone(&self, why: Discard) -> Discard {
        Discard { costs_a_try: self.is_new() && why.blocks.is_none() && why.adopts.is_none(), ..why }
    }

    pub fn check_revision(&self) -> Result<(), Discard> {
        let is_current = self.lease.vm_revision.as_ref() == Some(&self.lease.pool.revision);
        if is_current { Ok(()) } else { Err(self.replace("was made from an earlier template")) }
    }

    pub fn check_config(&self, own: &OwnedVm) -> Result<(), Discard> {
        if own.marker.job.is_some() {
            Err(self.replace("may have been used"))
        } else if self.lease.vm_ready.as_ref().is_none_or(|ready| ready.digest != own.config.digest) {
            Err(self.unfit("was changed after it became ready"))
        } else if self.disc.is_some_and(|disc| own.config.disc_drive(&disc.storage).is_none()) {
            Err(self.unfit("has no empty CD drive"))
        } else {
            Ok(())
        }
    }

    /// Whether the agent must be pinged. One that became ready for this very lease has only just answered.
    pub fn needs_ping(&self) -> bool {
        let Some(ready) = self.lease.vm_ready.as_ref().filter(|ready| ready.agent) else { return false };
        ready.at < self.lease.acquired_at || between(ready.at, self.row.now) > Duration::from_secs(5)
    }
}
