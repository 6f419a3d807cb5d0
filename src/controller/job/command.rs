//! A stage's command: sent at most once, and followed to its end.
//!
//! The intent is committed before the command is sent. Without a shell it is withdrawn only if the command certainly
//! did not reach the guest. With one, it holds the ticket that lets the guest run the command once however often it is asked.

use super::AGAIN;
use super::held::{Held, end};
use super::memory::News;
use super::plan::{failure, success};
use super::report::CommandResult;
use crate::api::job::{Exec, Output, Stage};
use crate::controller::between;
use crate::controller::context::Context;
use crate::controller::ownership::{Marker, Own};
use crate::controller::queue::Next;
use crate::guest::command::{read_report, runner};
use crate::guest::{Guest, Unfit};
use crate::model::needs;
use crate::model::workplace::Ticket;
use crate::proxmox::agent::Exit;
use crate::proxmox::{Cause, Error, Fate, text_tail};
use crate::store::stages::{Ending, Outcome, StageRow};
use anyhow::{Context as _, Result};
use std::time::Duration;

/// Writes down what has been learnt of the stage's command, if anything has.
pub async fn save_news(ctx: &Context, row: &StageRow) -> Result<bool> {
    let commands = &ctx.controller.commands;
    let Some((lease, news)) = row.lease_id.and_then(|lease| Some((lease, commands.unsaved(lease)?))) else {
        return Ok(false);
    };
    match news {
        News::Pid(pid) => {
            commands.heard(lease);
            ctx.store.settle_command(row, Some(pid)).await?;
        }
        News::Resend => ctx.store.settle_command(row, None).await?,
        News::Ended(ending) => _ = end(ctx, row, &ending).await?,
    }
    commands.saved(lease);
    Ok(true)
}

fn learn(ctx: &Context, row: &StageRow, news: News) -> Next {
    ctx.controller.commands.learn(row.lease_id.unwrap_or_default(), news);
    AGAIN
}

pub async fn send(ctx: &Context, stage: &Stage, row: &StageRow) -> Next {
    let exec = stage.exec.as_ref().context("the stage has no command")?;
    let held = Held::by(ctx, row).await?;
    let own = match held.find().await? {
        Ok(own) if own.marker.command > row.command_tries => {
            return end(ctx, row, &failure("ResultLost", "the command was sent, but the database has forgotten it"))
                .await;
        }
        Ok(own) => own,
        Err(why) => return held.discard(&why).await,
    };
    match (&row.command_ticket, &held.pool.recipe.workplace, needs::shell_need(stage)) {
        (Some(ticket), ..) => send_runner(&held, row, &own, ticket).await,
        (None, Some(place), _) => {
            let guest = Guest { client: &held.connection.client, budget: &ctx.budget, vm: &own.vm };
            match guest.prepare(place, row.lease_id.unwrap_or_default(), exec).await {
                Ok(ticket) => super::again(ctx.store.intend_command(row, Some(&ticket)).await.map(drop)),
                Err(Unfit::Failed(why)) => {
                    end(ctx, row, &not_started(format!("{why}; check the pool's spec.guest"))).await
                }
                Err(Unfit::Proxmox(error)) => not_sent(&held, row, &own, error).await,
            }
        }
        // The pool has lost its shell since the hand-over.
        (None, None, Some(need)) => end(ctx, row, &failure("InvalidSpec", need.refusal)).await,
        (None, None, None) => send_bare(&held, row, &own, exec).await,
    }
}

async fn send_runner(held: &Held<'_>, row: &StageRow, own: &Own, ticket: &Ticket) -> Next {
    if own.marker.command < row.command_tries {
        held.stamp(own, Marker { command: row.command_tries, ..own.marker.clone() }).await?;
    }
    let turn = held.ctx.budget.call(&own.vm.node).await;
    let sent = held.connection.client.exec(&own.vm, &runner(ticket), &[]).await;
    drop(turn);
    match sent {
        Ok(pid) => learn(held.ctx, row, News::Pid(pid)),
        Err(error) if error.is(Cause::Forbidden) => end(held.ctx, row, &gone(error.advice())).await,
        Err(error) if matches!(error.cause, Cause::NotRunning | Cause::Guest) => end(held.ctx, row, &gone(error)).await,
        Err(error) if is_mute(held, row, own, &error).await => end(held.ctx, row, &gone(mute(held))).await,
        Err(error) => Err(error.into()),
    }
}

async fn send_bare(held: &Held<'_>, row: &StageRow, own: &Own, exec: &Exec) -> Next {
    let ctx = held.ctx;
    let turn = ctx.budget.call(&own.vm.node).await;
    if !ctx.store.intend_command(row, None).await? {
        return AGAIN;
    }
    let withdraw = async || {
        learn(ctx, row, News::Resend)?;
        save_news(ctx, row).await
    };
    if let Err(error) = held.stamp(own, Marker { command: row.command_tries + 1, ..own.marker.clone() }).await {
        withdraw().await?;
        return Err(error.into());
    }
    let sent = held.connection.client.exec(&own.vm, &exec.command, exec.stdin.as_bytes()).await;
    drop(turn);
    match sent {
        Ok(pid) => learn(ctx, row, News::Pid(pid)),
        Err(error) if error.was_not_passed_on() || error.is(Cause::AgentSilent) => {
            withdraw().await?;
            not_sent(held, row, own, error).await
        }
        Err(error) => {
            let lost =
                || failure("ResultLost", format!("the command may have been sent, and is not sent again: {error}"));
            learn(ctx, row, News::Ended(refusal(&error).unwrap_or_else(lost)))
        }
    }
}

/// The command has certainly not run. It is tried again unless that is hopeless.
async fn not_sent(held: &Held<'_>, row: &StageRow, own: &Own, error: Error) -> Next {
    match refusal(&error) {
        Some(ending) => end(held.ctx, row, &ending).await,
        None if is_mute(held, row, own, &error).await => end(held.ctx, row, &not_started(mute(held))).await,
        None => Err(error.into()),
    }
}

fn refusal(error: &Error) -> Option<Ending> {
    match (error.cause, error.fate) {
        (Cause::NotRunning, _) => Some(failure("VmLost", "the VM stopped before the command could be started")),
        (Cause::Guest | Cause::Forbidden, _) | (_, Fate::Refused(400 | 501)) => Some(not_started(error.advice())),
        _ => None,
    }
}

fn not_started(why: impl std::fmt::Display) -> Ending {
    failure("CommandFailed", format!("the command could not be started: {why}"))
}

fn gone(why: impl std::fmt::Display) -> Ending {
    failure("ResultLost", format!("the command was started, but the guest no longer has its result: {why}"))
}

fn mute(held: &Held) -> String {
    format!("the guest agent has not answered for {} seconds", held.pool.recipe.ready_timeout_seconds)
}

/// Whether the agent has been silent for longer than a guest may take to boot. A paused guest is excused.
async fn is_mute(held: &Held<'_>, row: &StageRow, own: &Own, error: &Error) -> bool {
    let (commands, lease) = (&held.ctx.controller.commands, row.lease_id.unwrap_or_default());
    if !matches!(error.cause, Cause::AgentSilent | Cause::AgentTimeout) {
        return false;
    }
    if held.connection.client.is_running(&own.vm).await != Ok(true) {
        commands.heard(lease);
        return false;
    }
    commands.silence(lease).as_secs() >= held.pool.recipe.ready_timeout_seconds.unsigned_abs().into()
}

/// Asks for the command's result, and if there is none to be had now, ends the stage `otherwise`.
pub async fn collect(ctx: &Context, stage: &Stage, row: &StageRow, otherwise: Option<Ending>) -> Next {
    match (ask_for_result(ctx, stage, row).await, otherwise) {
        (Ok(Some(Duration::ZERO)), _) => AGAIN,
        (_, Some(timed_out)) => end(ctx, row, &timed_out).await,
        (later, None) => later,
    }
}

async fn ask_for_result(ctx: &Context, stage: &Stage, row: &StageRow) -> Next {
    let held = Held::by(ctx, row).await?;
    let turn = ctx.budget.call(&held.lease.node).await;
    let own = match held.find().await? {
        Ok(own) => own,
        Err(why) => return held.discard(&why).await,
    };
    let answer = held.connection.client.exec_status(&own.vm, row.command_pid.unwrap_or_default()).await;
    drop(turn);
    let scripted = row.command_ticket.is_some();
    let ending = match answer {
        Ok(Some(exit)) if scripted => {
            read_report(&exit).map_or_else(|why| Ok(gone(why)), |exit| verdict(stage, exit))?
        }
        Ok(Some(exit)) => verdict(stage, exit)?,
        Ok(None) => {
            ctx.controller.commands.heard(row.lease_id.unwrap_or_default());
            let running_for = between(row.handed_over_at.unwrap_or(row.now), row.now);
            return Ok(Some((running_for / 8).clamp(Duration::from_millis(50), Duration::from_secs(5))));
        }
        Err(error) if error.is(Cause::PidUnknown) && scripted => return learn(ctx, row, News::Resend),
        Err(error) if matches!(error.cause, Cause::PidUnknown | Cause::NotRunning) => gone(error),
        Err(error) if is_mute(&held, row, &own, &error).await => gone(mute(&held)),
        Err(error) => return Err(error.into()),
    };
    learn(ctx, row, News::Ended(ending))
}

fn verdict(stage: &Stage, Exit { code, signal, stdout, stderr }: Exit) -> Result<Ending> {
    let skips = |code| stage.exec.as_ref().is_some_and(|exec| exec.skip_rest_on_exit_codes.contains(&code));
    let ending = match (code, signal) {
        (_, Some(signal)) => failure("CommandFailed", format!("the command was ended by signal {signal}")),
        (Some(code), _) if skips(code) => success(stage, Outcome::SkipRest),
        (Some(0), _) => success(stage, Outcome::Succeeded),
        (Some(code), _) => failure("CommandFailed", format!("the command exited with code {code}")),
        (None, None) => failure("ResultLost", "the guest agent did not say how the command ended"),
    };
    let ((stdout, out_cut), (stderr, err_cut)) = (text_tail(&stdout), text_tail(&stderr));
    let output = Some(Output { stdout, stderr, truncated: out_cut || err_cut });
    Ok(Ending { result: Some(serde_json::to_string(&CommandResult { exit_code: code, signal, output })?), ..ending })
}
