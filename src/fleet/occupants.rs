//! What becomes of a slot whose vmid does not have the VM that was expected.

use crate::model::reasons::Obstacle;
use crate::proxmox::ownership::{Found, OwnedVm};
use crate::store::slots::Discard;
use uuid::Uuid;

impl Found {
    /// Returns the VM that was expected to have this token, or else what is to become of its slot.
    pub fn or_discard(self, vmid: i32, token: Option<Uuid>) -> Result<OwnedVm, Discard> {
        // Moving the range is no cure if our own VM may be what is in the way, since such a slot does not drain.
        let cure = if token.is_some() { "remove it" } else { "remove it, or move the pool's range" };
        let in_the_way = |what: &str| Discard {
            message: format!("vmid {vmid} holds {what}, which sandpool will not touch; {cure}"),
            blocks: Some(Obstacle::ForeignGuest),
            ..Discard::default()
        };
        Err(match self {
            Self::Ours(own) => return Ok(own),
            Self::Leaked { token, node } => Discard {
                adopts: Some((token, node)),
                ..Discard::because(format!("VM {vmid} has our marker but is not in the database; destroying it"))
            },
            Self::Nothing => Discard::because(format!("VM {vmid} was deleted in Proxmox")),
            Self::Stub(lock) => {
                Discard { blocks: Some(Obstacle::StuckLock), ..Discard::because(stuck_stub(vmid, &lock)) }
            }
            Self::Hidden => Discard { unused_only: true, ..in_the_way("a guest that the token cannot see") },
            Self::Foreign(what) => in_the_way(&what),
        })
    }
}

/// Returns the advice for a locked stub. A stub has no marker, so sandpool cannot destroy it. It has never run.
pub fn stuck_stub(vmid: i32, lock: &str) -> String {
    format!("{} && qm destroy {vmid}", stuck_lock(vmid, lock))
}

/// Returns the advice for a locked VM. Once the lock is gone, sandpool stops and destroys the VM itself.
pub fn stuck_lock(vmid: i32, lock: &str) -> String {
    format!(
        "VM {vmid} has the lock \"{lock}\", which no token can clear, and cannot be stopped if it runs; if no task is at work on it, run as root on its node: qm unlock {vmid}"
    )
}
