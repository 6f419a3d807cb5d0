//! Holding a stage's VM: it is cut off and paused before its stage ends, and stays cut off when a console wakes it.

use super::leased::Leased;
use super::plan::holds;
use super::{Then, Turn};
use crate::fleet::containment;
use crate::model::reasons::Class;
use crate::proxmox::{self, Cause};
use crate::store::slots::Discard;
use crate::store::stages::Ending;
use anyhow::Result;

impl Turn<'_> {
    pub(super) async fn hold(self, ending: Ending, asked: i32) -> Result<Then> {
        let leased = self.leased().await?;
        let refusal = match self.jobs.store.reserve_hold(self.row, leased.pool.uid).await? {
            None => leased.set_paused(true).await?,
            refusal => refusal,
        };
        let (hold_seconds, hold_message) = match (refusal, holds::allowance(self.row, asked, 0)) {
            (Some(why), _) => (None, Some(why)),
            (None, (seconds, remark)) => (Some(seconds), remark),
        };
        self.end(&Ending { hold_seconds, hold_message, ..ending }).await
    }

    pub(super) async fn wake(self) -> Result<Then> {
        if let Some(why) = self.leased().await?.set_paused(false).await? {
            tracing::warn!("the held VM stays paused: {why}");
        }
        Ok(Then::Plan(self.jobs.store.note_woken(self.row).await?))
    }
}

impl Leased<'_> {
    /// Unplugs the VM first, either way. Returns why that cannot be done; an error is worth another try.
    async fn set_paused(&self, paused: bool) -> proxmox::Result<Option<String>> {
        let client = &self.connection.client;
        let attempt = async {
            let own = match self.find().await? {
                Ok(own) => own,
                Err(Discard { message, .. }) => return Ok(Some(message)),
            };
            if let Some(why) = containment::unplug(client, &own).await? {
                return Ok(Some(why));
            }
            let task = if paused { client.pause(&own.vm).await? } else { client.resume(&own.vm).await? };
            client.finish(&task).await.map(|()| None)
        };
        match attempt.await {
            Err(error) if error.class() != Class::Transient || error.is(Cause::NodeDown) => Ok(Some(error.advice())),
            outcome => outcome,
        }
    }
}
