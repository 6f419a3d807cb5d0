//! Preparing: the VM is ready. It is checked, stamped with the stage, and given its disks and inputs, and joined to its
//! gateway. Then it is handed over.

mod claim;
mod disks;
mod fitness;
mod gateway;
mod inputs;

use super::step::{AfterStep, Current, Plan};
use super::{Reconciler, SOON, queue_entry};
use crate::api::job::HEARTBEAT;
use crate::fleet::health::Activity;
use crate::model::timing::between;
use crate::store::phases::Preparing;
use anyhow::Result;
use std::ops::ControlFlow::{Break, Continue};
use std::time::Instant;

#[derive(Debug)]
pub enum Step {
    MakeDisc,
    MakeGatewayDisc,
    HandOver,
}

pub fn plan(stage: Current, preparing: &Preparing) -> Plan<Step> {
    let shown_stage = stage.job.status.as_ref().and_then(|status| status.stage.as_ref());
    let gateway_has_inputs = stage.spec.gateway.as_ref().is_some_and(|gateway| !gateway.inputs.is_empty());
    let gateway_lacks_disc = stage.row.gateway.as_ref().is_some_and(|gateway| gateway.disc.is_none());
    match queue_entry::check(stage, &preparing.entry) {
        Some(plan) => plan,
        // The reply to this write shows every cancel that was accepted while the status still had an earlier stage.
        None if stage.row.position > 0 && shown_stage != Some(&stage.spec.name) => Plan::Report,
        None if stage.spec.has_disc() && preparing.disc.is_none() => Plan::Take(Step::MakeDisc),
        None if gateway_has_inputs && gateway_lacks_disc => Plan::Take(Step::MakeGatewayDisc),
        None => Plan::Take(Step::HandOver),
    }
}

impl Reconciler {
    pub(super) async fn prepare(&self, stage: Current<'_>, preparing: &Preparing, step: Step) -> Result<AfterStep> {
        let leased = match step {
            Step::MakeDisc => self.leased(stage.row).await?,
            Step::MakeGatewayDisc => self.leased_gateway(stage.row).await?,
            // The job may have been deleted or cancelled unseen, and its status could not record the hand-over.
            Step::HandOver if !self.api_server.answers() => return Ok(AfterStep::Wait(Some(SOON))),
            Step::HandOver => return self.hand_over(stage, preparing).await,
        };
        self.unless_called_off(stage.row, self.make_disc(stage, &leased)).await.unwrap_or(Ok(AfterStep::Reread))
    }

    async fn hand_over(&self, stage: Current<'_>, preparing: &Preparing) -> Result<AfterStep> {
        let (Current { job, spec, row, .. }, Preparing { lease, disc, .. }) = (stage, preparing);
        let (ctx, began, leased) = (&self.ctx, Instant::now(), self.leased(row).await?);
        ctx.file_store.right_of_way.claim();
        let candidate = fitness::Candidate { row, lease, disc: disc.as_ref() };
        let own = match leased.claim(&candidate).await {
            Ok(own) => own,
            Err(error) => return leased.recover(Activity::HandOver, error).await,
        };
        if let Some(instead) = Box::pin(self.attach_disks(stage, &leased)).await? {
            return Ok(instead);
        }
        if let Some(disc) = disc {
            match self.unless_called_off(row, leased.deliver(stage, disc)).await {
                None => return Ok(AfterStep::Reread),
                Some(Err(error)) => return leased.recover(Activity::HandOver, error).await,
                Some(Ok(())) if lease.pool.recipe.work_folder.is_some() => ctx.store.retire_discs(lease.id).await?,
                // A guest with no shell reads its inputs from the disc, which therefore stays in the drive.
                Some(Ok(())) => {}
            }
        }
        let addresses = match row.gateway {
            Some(_) => match self.unless_called_off(row, self.join_gateway(stage, &leased)).await.transpose()? {
                Some(Continue(addresses)) => addresses,
                Some(Break(instead)) => return Ok(instead),
                None => return Ok(AfterStep::Reread),
            },
            None => match leased.addresses_now(&candidate).await {
                Ok(addresses) => addresses,
                Err(error) => return leased.recover(Activity::HandOver, error).await,
            },
        };
        if self.is_called_off(row) {
            return Ok(AfterStep::Reread);
        }
        self.forget_stamps(row);
        ctx.fleet.health.worked(lease.pool.uid, Activity::HandOver, &lease.node);
        let window =
            spec.worker.as_ref().map(|_| spec.stale_lease_seconds.unwrap_or(i32::MAX).min(lease.pool.stale_seconds));
        let rows =
            ctx.store.hand_over(row, &own.vm.node, window, job.annotation(HEARTBEAT), addresses.as_deref()).await?;
        if rows.last().is_some_and(|row| row.hand_over().is_some()) {
            tracing::debug!(stage = row.name, vmid = lease.vmid, "handed over");
            ctx.metrics.waited(&row.pool, between(row.queued_at, row.now) + began.elapsed());
        }
        Ok(AfterStep::Replan(rows))
    }
}
