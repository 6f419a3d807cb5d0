//! A stage that has its verdict has no more use for its sample. So its VM waits paused, and runs only to be read.

use super::leased::Leased;
use super::{Then, Turn};
use crate::fleet::ownership::Own;
use crate::proxmox;
use crate::store::stages::Ending;
use anyhow::Result;
use std::pin::pin;
use std::time::Duration;

/// A shorter wait is not worth two of Proxmox's tasks.
pub const GRACE: Duration = Duration::from_secs(3);

impl Turn<'_> {
    /// A VM that cannot be paused just now is no reason to give up its evidence.
    pub(super) async fn try_pause(self) {
        let pause = async {
            let leased = self.leased().await?;
            self.jobs.store.intend_pause(self.row).await?;
            if let Ok(own) = leased.find().await? {
                leased.connection.client.ensure_paused(&own.vm).await?;
            }
            anyhow::Ok(())
        };
        if self.row.lease.is_some()
            && let Err(error) = pause.await
        {
            tracing::warn!("cannot pause the VM while it waits: {error:#}");
        }
    }

    /// Also returns whether the VM may have been paused.
    pub(super) async fn paused_if_slow<T>(self, wait: impl Future<Output = T>) -> (T, bool) {
        let mut wait = pin!(wait);
        match tokio::time::timeout(GRACE, &mut wait).await {
            Ok(done) => (done, false),
            Err(_) => (tokio::join!(wait, self.try_pause()).0, true),
        }
    }

    pub(super) async fn resume_and_end(self, ending: &Ending) -> Result<Then> {
        // The sweep finds a VM that is gone, and ends its lease.
        let _ = self.leased().await?.find_running().await?;
        self.end(ending).await
    }
}

impl Leased<'_> {
    /// The VM, resumed if it was paused, or else why it is gone.
    pub async fn find_running(&self) -> proxmox::Result<Result<Own, String>> {
        let found = self.find().await?;
        if let Ok(own) = &found {
            self.connection.client.ensure_resumed(&own.vm).await?;
        }
        Ok(found.map_err(|why| why.message))
    }
}
