//! Whether a ready VM is still fit to be handed over.

use crate::fleet::ownership::Own;
use crate::model::pace::between;
use crate::store::pools::Pool;
use crate::store::slots::Discard;
use crate::store::stages::{Lease, StageRow};
use std::time::Duration;

pub struct Candidate<'a> {
    pub row: &'a StageRow,
    pub lease: &'a Lease,
    pub pool: &'a Pool,
}

impl Candidate<'_> {
    fn replace(&self, why: &str) -> Discard {
        Discard::because(format!("VM {} {why}", self.lease.vmid))
    }

    /// A warm VM has had time to come to harm. One that is spoilt from the start costs a try, or it could go on for ever.
    fn is_new(&self) -> bool {
        self.lease.vm_ready.as_ref().is_some_and(|ready| ready.at >= self.row.queued_at)
    }

    pub fn unfit(&self, why: &str) -> Discard {
        Discard { spends: self.is_new(), ..self.replace(why) }
    }

    pub fn stopped(&self) -> Discard {
        self.unfit("is not running")
    }

    pub fn breaching(&self, breach: &str) -> Discard {
        Discard { spends: self.is_new(), ..Discard::breaching(self.lease.vmid, breach) }
    }

    pub fn outdated(&self) -> Option<Discard> {
        (self.lease.vm_revision.as_ref() != Some(&self.pool.revision))
            .then(|| self.replace("was made from an earlier template"))
    }

    pub fn judge(&self, found: Result<Own, Discard>) -> Result<Own, Discard> {
        let is_unchanged =
            |own: &Own| self.lease.vm_ready.as_ref().is_some_and(|ready| ready.digest == own.config.digest);
        match found {
            Ok(own) if own.marker.job.is_some() => Err(self.replace("may have been used")),
            Ok(own) if !is_unchanged(&own) => Err(self.unfit("was changed after it became ready")),
            Ok(own) if self.row.disc.as_ref().is_some_and(|disc| own.config.disc_drive(&disc.storage).is_none()) => {
                Err(self.unfit("has no empty CD drive"))
            }
            Ok(own) => Ok(own),
            Err(why) => Err(Discard { spends: self.is_new() && why.blocks.is_none() && why.adopts.is_none(), ..why }),
        }
    }

    /// An agent that became ready for this very lease has only just answered.
    pub fn needs_ping(&self) -> bool {
        let Some(ready) = self.lease.vm_ready.as_ref().filter(|ready| ready.agent) else { return false };
        ready.at < self.lease.acquired_at || between(ready.at, self.row.now) > Duration::from_secs(5)
    }
}
