//! The steps of a stage that involve its VM: the hand-over, the command, the end.

use super::plan::{failure, success};
use super::report::CommandResult;
use super::{AGAIN, again};
use crate::api::job::{AnalysisJob, Exec, HEARTBEAT, Output, Stage};
use crate::controller::between;
use crate::controller::connections::Connection;
use crate::controller::context::Context;
use crate::controller::ownership::{Found, Marker, Own, inspect};
use crate::controller::queue::Next;
use crate::proxmox::agent::Exit;
use crate::proxmox::qemu::Vm;
use crate::proxmox::{self, Error};
use crate::store::pools::Pool;
use crate::store::slots::Discard;
use crate::store::stages::{Ending, Lease, Outcome, StageRow};
use anyhow::{Context as _, Result};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A stage's live lease, and the way to its VM.
struct Held<'a> {
    ctx: &'a Context,
    lease: &'a Lease,
    pool: &'a Pool,
    connection: Arc<Connection>,
    handed_over: bool,
}

impl<'a> Held<'a> {
    async fn by(ctx: &'a Context, row: &'a StageRow) -> Result<Self> {
        let (lease, pool) = row.lease.as_ref().zip(row.target.as_ref()).context("the stage has no lease")?;
        let connection = ctx.proxmox.get(&pool.recipe.secret).await?;
        Ok(Self { ctx, lease, pool, connection, handed_over: row.handed_over_at.is_some() })
    }

    async fn find(&self) -> proxmox::Result<Result<Own, Discard>> {
        let found = inspect(&self.connection.client, self.ctx.installation, self.lease.vmid, &self.lease.node).await?;
        if found == Found::Hidden && self.handed_over {
            return Err(Error::NotSent(format!("the token cannot see VM {}", self.lease.vmid)));
        }
        Ok(found.expect(self.lease.vmid, self.lease.vm_token))
    }

    async fn discard(&self, why: &Discard) -> Next {
        self.ctx.discard(self.pool, self.lease.vmid, self.lease.vm_token, why).await?;
        AGAIN
    }

    async fn stamp(&self, own: &Own, marker: Marker) -> proxmox::Result<()> {
        self.connection.client.configure(&own.vm, &own.config, &[("description", &marker.to_string())]).await
    }

    /// Checks the VM live, and marks it as used.
    async fn claim(&self, row: &StageRow) -> proxmox::Result<Result<Vm, Discard>> {
        let (client, vmid) = (&self.connection.client, self.lease.vmid);
        let unfit = |why: &str| Ok(Err(Discard::because(format!("VM {vmid} {why}"))));
        let ready = self.lease.vm_ready.clone().unwrap_or_default();
        if self.lease.vm_revision.as_ref() != Some(&self.pool.revision) {
            return unfit("was made from an earlier template");
        }
        let recorded = Vm { node: self.lease.node.clone(), vmid };
        let (found, running) = tokio::join!(self.find(), client.is_running(&recorded));
        let own = match found? {
            Ok(own) if own.marker.job.is_some() => return unfit("may have been used"),
            Ok(own) if own.config.digest != ready.digest => return unfit("was changed after it became ready"),
            Ok(own) => own,
            Err(why) => return Ok(Err(why)),
        };
        if !(if own.vm == recorded { running? } else { client.is_running(&own.vm).await? }) {
            return unfit("is not running");
        }
        // An agent that became ready for this very lease has only just answered.
        if ready.agent && (ready.at < self.lease.acquired_at || between(ready.at, row.now) > Duration::from_secs(5)) {
            let _budget = self.ctx.proxmox.agent_call(&own.vm.node).await;
            match client.ping(&own.vm).await {
                Err(error) if error.status() == Some(500) => return unfit("has an agent that no longer answers"),
                answer => answer?,
            }
        }
        let job = Some(format!("{}/{}/{}", row.namespace, row.job, row.name));
        self.stamp(&own, Marker { job, ..own.marker.clone() }).await?;
        Ok(Ok(own.vm))
    }
}

pub async fn hand_over(ctx: &Context, job: &AnalysisJob, stage: &Stage, row: &StageRow) -> Next {
    let began = Instant::now();
    let held = Held::by(ctx, row).await?;
    let vm = match held.claim(row).await {
        Err(error) if error.node_is_down() => {
            return held.discard(&Discard::because(format!("node {} is down", held.lease.node))).await;
        }
        claimed => match claimed? {
            Ok(vm) => vm,
            Err(why) => return held.discard(&why).await,
        },
    };
    let window =
        stage.worker.as_ref().map(|_| stage.stale_lease_seconds.unwrap_or(i32::MAX).min(held.pool.stale_seconds));
    if ctx.store.hand_over(row, &vm.node, window, job.annotation(HEARTBEAT)).await? {
        tracing::debug!(namespace = row.namespace, job = row.job, stage = row.name, vmid = vm.vmid, "handed over");
        ctx.controller.metrics.waited(&row.pool, between(row.queued_at, row.now) + began.elapsed());
    }
    AGAIN
}

pub async fn end(ctx: &Context, row: &StageRow, ending: &Ending) -> Next {
    ctx.leases_ended(ctx.store.end_stage(row, ending).await?);
    AGAIN
}

/// A stage does not succeed on a VM that is known to be gone. It does not wait for a Proxmox that cannot say.
pub async fn end_if_still_there(ctx: &Context, row: &StageRow, ending: &Ending) -> Next {
    if let Ok(held) = Held::by(ctx, row).await
        && let Ok(Err(why)) = held.find().await
    {
        return held.discard(&why).await;
    }
    end(ctx, row, ending).await
}

/// The intent is committed first and cleared only if the command certainly did not reach the guest.
pub async fn send_command(ctx: &Context, exec: &Exec, row: &StageRow) -> Next {
    let held = Held::by(ctx, row).await?;
    let _budget = ctx.proxmox.agent_call(&held.lease.node).await;
    let own = match held.find().await? {
        Ok(own) if own.marker.command > row.command_tries => {
            return end(ctx, row, &failure("ResultLost", "the command was sent, but the database has forgotten it"))
                .await;
        }
        Ok(own) => own,
        Err(why) => return held.discard(&why).await,
    };
    if !ctx.store.intend_command(row).await? {
        return AGAIN;
    }
    if let Err(error) = held.stamp(&own, Marker { command: row.command_tries + 1, ..own.marker.clone() }).await {
        ctx.store.settle_command(row, None).await?;
        return Err(error.into());
    }
    let error = match held.connection.client.exec(&own.vm, &exec.command, &exec.stdin).await {
        Ok(pid) => return again(ctx.store.settle_command(row, Some(pid)).await),
        Err(error) => error,
    };
    // The guest chooses the rest of an agent error, so that is looked for first.
    let ending = if error.says("Agent error") || matches!(error.status(), Some(400 | 403 | 501)) {
        failure("CommandFailed", format!("the command could not be started: {error}"))
    } else if is_powered_off(&error, own.vm.vmid) {
        failure("VmLost", "the VM stopped before the command could be started")
    } else if error.was_not_passed_on() || error.says("QEMU guest agent is not running") {
        ctx.store.settle_command(row, None).await?;
        return Err(error.into());
    } else {
        failure("ResultLost", format!("the command may have been sent, and is not sent again: {error}"))
    };
    end(ctx, row, &ending).await
}

fn is_powered_off(error: &Error, vmid: i32) -> bool {
    error.says(&format!("VM {vmid} is not running")) || error.says(&format!("VM {vmid} not running"))
}

pub async fn collect(ctx: &Context, stage: &Stage, row: &StageRow, otherwise: Option<Ending>) -> Next {
    let held = Held::by(ctx, row).await;
    let answer = async {
        let held = held.as_ref().map_err(|error| Error::NotSent(error.to_string()))?;
        let _budget = ctx.proxmox.agent_call(&held.lease.node).await;
        match held.find().await? {
            Ok(own) => held.connection.client.exec_status(&own.vm, row.command_pid.unwrap_or_default()).await.map(Ok),
            Err(why) => Ok(Err((held, why))),
        }
    };
    let forgotten =
        |error: &Error| error.says("Invalid parameter 'pid'") || (error.says("PID") && error.says("does not exist"));
    let ending = match (answer.await, otherwise) {
        (Ok(Ok(Some(exit))), _) => verdict(stage, exit)?,
        (Ok(Err((held, why))), _) => return held.discard(&why).await,
        (Err(error), _) if forgotten(&error) || is_powered_off(&error, row.vmid.unwrap_or_default()) => {
            failure("ResultLost", format!("the command was started, but the guest no longer has its result: {error}"))
        }
        (_, Some(timed_out)) => timed_out,
        (Err(error), None) => return Err(error.into()),
        (Ok(Ok(None)), None) => {
            let running_for = between(row.handed_over_at.unwrap_or(row.now), row.now);
            return Ok(Some((running_for / 8).clamp(Duration::from_millis(50), Duration::from_secs(5))));
        }
    };
    end(ctx, row, &ending).await
}

fn verdict(stage: &Stage, Exit { code, signal, stdout, stderr, truncated }: Exit) -> Result<Ending> {
    let skips = |code| stage.exec.as_ref().is_some_and(|exec| exec.skip_rest_on_exit_codes.contains(&code));
    let ending = match (code, signal) {
        (_, Some(signal)) => failure("CommandFailed", format!("the command was ended by signal {signal}")),
        (Some(code), _) if skips(code) => success(stage, Outcome::SkipRest),
        (Some(0), _) => success(stage, Outcome::Succeeded),
        (Some(code), _) => failure("CommandFailed", format!("the command exited with code {code}")),
        (None, None) => failure("ResultLost", "the guest agent did not say how the command ended"),
    };
    let result = CommandResult { exit_code: code, signal, output: Some(Output { stdout, stderr, truncated }) };
    Ok(Ending { result: Some(serde_json::to_string(&result)?), ..ending })
}
