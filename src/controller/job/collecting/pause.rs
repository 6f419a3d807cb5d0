//! A stage that has its verdict has no more use for its sample. So its VM waits paused, and runs only to be read.

use crate::controller::job::Reconciler;
use crate::controller::job::leased::{Leased, VmError};
use crate::proxmox::ownership::OwnedVm;
use crate::store::phases::StageRow;
use anyhow::Result;
use std::pin::pin;
use std::time::Duration;

/// A shorter wait is not worth two of Proxmox's tasks.
pub const GRACE: Duration = Duration::from_secs(3);

impl Reconciler {
    /// Pauses the VM if it can. A VM that cannot be paused just now is no reason to give up its evidence.
    pub(super) async fn try_pause(&self, row: &StageRow) {
        let pause = async {
            let leased = self.leased(row).await?;
            self.ctx.store.intend_pause(row).await?;
            anyhow::Ok(leased.connection.client.ensure_paused(&leased.find().await?).await?)
        };
        if row.lease().is_some()
            && let Err(error) = pause.await
        {
            tracing::warn!("cannot pause the VM while it waits: {error:#}");
        }
    }

    /// Waits for something, with the VM paused if that takes long. Also returns whether the VM may have been paused.
    pub(super) async fn paused_if_slow<T>(&self, row: &StageRow, wait: impl Future<Output = T>) -> (T, bool) {
        let mut wait = pin!(wait);
        match tokio::time::timeout(GRACE, &mut wait).await {
            Ok(done) => (done, false),
            Err(_) => (tokio::join!(wait, self.try_pause(row)).0, true),
        }
    }

    pub(super) async fn resume(&self, row: &StageRow) -> Result<()> {
        match self.leased(row).await?.find_running().await {
            Err(VmError::Proxmox(error)) => Err(error.into()),
            // The pool's sweep finds a VM that is gone, and ends its lease.
            Ok(_) | Err(VmError::Unfit(_)) => Ok(()),
        }
    }
}

impl Leased<'_> {
    /// Finds the VM, and resumes it if it was paused.
    pub(super) async fn find_running(&self) -> Result<OwnedVm, VmError> {
        let own = self.find().await?;
        self.connection.client.ensure_resumed(&own).await?;
        Ok(own)
    }
}
