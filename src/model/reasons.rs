//! Every reason that a status or an Event can give. Their names are public, and each has an entry in the runbook.

use serde::{Deserialize, Serialize};

/// What it takes to get past something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Another try may succeed.
    Transient,
    /// The cause usually passes with time.
    Waiting,
    /// A person has to act.
    Stalled,
    /// Nothing helps, so the VM or the job is given up.
    Definite,
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $kind:ident { $($class:ident: $($reason:ident),+;)+ })+) => {
        $(
            $(#[$doc])*
            #[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
            pub enum $kind { $($($reason),+),+ }

            impl Reason for $kind {
                const ALL: &[Self] = &[$($(Self::$reason),+),+];

                fn name(self) -> &'static str {
                    match self { $($(Self::$reason => stringify!($reason)),+),+ }
                }

                fn class(self) -> Class {
                    match self { $($(Self::$reason)|+ => Class::$class),+ }
                }
            }
        )+

        #[cfg(test)]
        fn every_name() -> Vec<&'static str> {
            vec![$($($(stringify!($reason)),+),+),+]
        }
    };
}

pub trait Reason: Copy + 'static {
    const ALL: &[Self];

    fn name(self) -> &'static str;

    fn class(self) -> Class;

    fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.name() == name)
    }
}

reasons! {
    /// Why a job waits.
    Wait {
        Waiting: PoolExhausted, PoolBusy, NodesFull, StorageFull, QuotaReached, SlotsClaimed, DisksUnreachable,
            VlansExhausted, GatewayUnavailable,
            AnalysisBusy, FilesUnavailable, OutputsDelayed, Retrying;
        Stalled: PoolNotFound, PoolNotReady, PoolPaused, NamespaceNotAllowed, InputMissing, FilesNotConfigured;
        Definite: InvalidSpec;
    }
    /// Why a job failed.
    Failure {
        Definite: LeaseExpired, LeaseReleased, VmLost, ProvisioningFailed, QueueTimeout, StageTimeout, CommandFailed,
            NotStarted, Stopped, ResultLost, WorkerFailed, OutputMissing, IsolationBroken, Erased, InvalidSpec;
    }
    /// Why a pool can make no VM, or none on some node.
    PoolFault {
        Transient: ProxmoxUnreachable, NodeDown;
        Waiting: StorageOffline, StorageFull, NodesPaused, VmLocked;
        Stalled: SecretMissing, SecretInvalid, TokenRefused, CertificateUntrusted, TemplateMissing, TemplateUnusable,
            StorageDisabled, DiscStorageUnusable, NotIsolated, SlotsBlocked, NodeUnknown, RangeOverlap, InvalidSpec;
    }
    /// How a sound pool is doing.
    PoolState {
        Transient: Available, ProvisioningFailing;
        Waiting: Exhausted, VlansExhausted, NodesFull, StorageFull, TakingOver, Draining, JobsWaiting;
        Stalled: Paused;
    }
    /// Why a slot is out of service.
    Obstacle {
        Transient: CleanupFailing;
        Stalled: ForeignGuest, StuckLock, LeftoverVolume;
    }
    /// The reasons that appear only in Events.
    Notice {
        Transient: LeakedVm, WritesRefused, IsolationBroken, VmHeld, HoldRefused, ConsoleOpened, TtlIgnored, Succeeded;
        Stalled: LeakedDisk, Abandoned;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn troubleshooting_has_a_heading_for_every_reason_and_no_other() {
        let headings =
            include_str!("../../docs/troubleshooting.md").lines().filter_map(|line| line.strip_prefix("### "));
        let is_reason = |word: &&str| word.starts_with(char::is_uppercase) && word.chars().all(char::is_alphabetic);
        let documented =
            std::collections::BTreeSet::from_iter(headings.flat_map(|heading| heading.split(", ")).filter(is_reason));
        assert_eq!(documented, every_name().into_iter().collect());
    }
}
