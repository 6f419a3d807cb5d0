//! The gateway's part in Collecting: its `stop` command finishes its outputs, which are then read like the guest's own.

use super::read::{ReadError, Reader};
use crate::api::files::{File, OutputFile};
use crate::controller::job::step::AfterStep;
use crate::model::watch::Watch;
use anyhow::Result;
use std::time::Duration;

impl Reader<'_> {
    pub async fn stop_gateway(self) -> Result<AfterStep> {
        let mut asked = Duration::ZERO;
        let gateway_fault = match self.run_stop(&mut asked).await {
            Ok(fault) => fault,
            Err(ReadError::Missing(why)) => Some(why),
            Err(error) => {
                // The stage is over, so its sample must not run on while its gateway is awaited.
                self.jobs.try_pause(self.stage.row).await;
                return self.try_again(error, asked).await;
            }
        };
        let watch = Watch { is_gateway_stopped: true, gateway_fault, ..self.collecting.watch.clone() };
        Ok(AfterStep::Replan(self.jobs.ctx.store.note_watch(self.stage.row, &watch).await?))
    }

    /// Returns why the command failed, if it did.
    async fn run_stop(self, asked: &mut Duration) -> Result<Option<String>, ReadError> {
        let leased = self.leased().await?;
        let (Some(spec), Some(place)) = (&self.stage.spec.gateway, &leased.lease.pool.recipe.work_folder) else {
            return Ok(Some("its pool has lost its spec.guest.shell".into()));
        };
        let own = leased.find().await?;
        let guest = leased.guest(&own);
        let fault = guest.run_in_gateway(place, leased.lease.id, "stop", &spec.stop).await;
        *asked = guest.clock.spent();
        leased.unless_halted(fault.map_err(ReadError::from)).await
    }

    pub(super) async fn fetch_from_gateway(
        self,
        output: &OutputFile,
        time_left: Duration,
        asked: &mut Duration,
    ) -> Result<File, ReadError> {
        let fault = self.collecting.watch.gateway_fault.as_ref();
        match self.fetch(output, time_left, asked).await {
            Ok(file) => Ok(file.marked_incomplete(fault.map(|why| format!("the gateway did not stop cleanly: {why}")))),
            Err(ReadError::Missing(why)) => {
                Err(ReadError::Missing(format!("the gateway did not deliver it: {}", fault.unwrap_or(&why))))
            }
            Err(error) => Err(error),
        }
    }
}
