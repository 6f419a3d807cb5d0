//! `analysisjobs/NAME/exec`: a command, a read or a write in a job's VM. The API server puts no time limit on a
//! subresource of that name.

use super::screens::JobPath;
use super::{Access, Answer, Refusal, bad_request, caller};
use crate::api::files::DEFAULT_MAX_BYTES;
use crate::api::pool::Shell;
use crate::bucket::with_deadlines;
use crate::fleet::connections::Connection;
use crate::guest::live::Place;
use crate::guest::{Guest, GuestError};
use crate::model::live::{Action, Call, Event, Exit, Fault, FaultKind, LONGEST_CALL};
use crate::proxmox::ownership::{Found, OwnedVm};
use crate::store::screens::HandedOverVm;
use axum::body::Body;
use axum::extract::{RawQuery, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, StreamExt, TryStreamExt};
use headers::{ContentLength, HeaderMapExt};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio_util::io::StreamReader;
use uuid::Uuid;

const LINGER: std::time::Duration = std::time::Duration::from_secs(2);

const LEASE_POLL: Duration = Duration::from_millis(500);
/// How often an empty line shows the caller, and the proxies on the way, that a silent command is still awaited.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// One try at a call.
struct Session {
    access: Access,
    vm: HandedOverVm,
    caller: String,
    call: Call,
    place: Place,
}

pub async fn exec(
    State(access): State<Access>,
    path: JobPath,
    query: RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Answer<Response> {
    let mut input = StreamReader::new(with_deadlines(body.into_data_stream().map_err(std::io::Error::other).boxed()));
    let mut line = Vec::new();
    (&mut input).take(LONGEST_CALL as u64).read_until(b'\n', &mut line).await.map_err(bad_request)?;
    let call = read_call(&line)?;
    let limit = access.file_store.max_bytes;
    if headers.typed_get().is_some_and(|ContentLength(bytes)| bytes > limit + line.len() as u64) {
        let why = format!("the input is larger than the limit of {limit} bytes; raise the chart's files.maxBytes");
        // A proxy whose write fails may drop the answer, so the input is read on while that travels.
        tokio::spawn(tokio::time::timeout(
            LINGER,
            async move { tokio::io::copy(&mut input, &mut tokio::io::sink()).await },
        ));
        return Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, why));
    }
    let vm = access.handed_over_vm(&path, &query).await?;
    let session = Session::open(access, vm, caller(&headers), call)?;
    // Not every proxy lets an answer begin before its request has ended, so the input is taken first.
    let left = session.while_leased(session.take_input(input)).await;
    let (sender, receiver) = mpsc::channel(1);
    let work = async move {
        let exit = session.while_leased(async { session.carry_out(left?, &sender).await }).await;
        let _ = sender.send(exit.map_or_else(Event::Error, Event::Exit)).await;
    };
    // The work is a part of the answer, so that it stops when the caller goes away.
    let lines = futures::stream::select(lines_of(receiver), work.into_stream().filter_map(async |()| None));
    Ok(([(header::CONTENT_TYPE, "application/jsonl")], Body::from_stream(lines.map(Ok::<_, std::io::Error>)))
        .into_response())
}

fn read_call(line: &[u8]) -> Answer<Call> {
    if line.len() >= LONGEST_CALL {
        return Err(bad_request(format!("a call may take {LONGEST_CALL} bytes as JSON; send long texts as its input")));
    }
    // The parser's own message could repeat a secret from the environment.
    let unreadable = |error: serde_json::Error| {
        bad_request(format!("the first line is no call, at column {}; see docs/exec.md", error.column()))
    };
    let call: Call = serde_json::from_slice(line).map_err(unreadable)?;
    call.objection().map_or(Ok(call), |why| Err(bad_request(why)))
}

fn lines_of(events: Receiver<Event>) -> impl futures::Stream<Item = String> {
    futures::stream::unfold(events, async |mut events| match tokio::time::timeout(KEEP_ALIVE, events.recv()).await {
        Ok(event) => Some((serde_json::to_string(&event?).ok()? + "\n", events)),
        Err(_) => Some(("\n".into(), events)),
    })
}

fn lease_ended() -> Fault {
    FaultKind::LeaseEnded.because("the stage or its lease has ended")
}

fn unavailable(error: crate::store::Error) -> Fault {
    FaultKind::Unavailable.because(Refusal::from(error).1)
}

impl Session {
    fn open(access: Access, vm: HandedOverVm, caller: String, mut call: Call) -> Answer<Self> {
        let pool = &vm.lease.pool;
        let refuse = |why: String| Err(Refusal(StatusCode::CONFLICT, why));
        let Some(work) = pool.recipe.work_folder.clone() else {
            return refuse(format!("pool \"{}\" has no spec.guest.shell, which commands and files need", pool.name));
        };
        if !vm.is_in_use {
            return Err(Refusal(
                StatusCode::GONE,
                "that stage has ended, and its VM is being read, held or stopped".into(),
            ));
        }
        match work.shell {
            Shell::Posix => call.user = call.user.or(pool.recipe.user.clone()),
            Shell::PowerShell if call.user.is_some() => {
                return refuse("on Windows, calls run as the guest agent's account; name no user".into());
            }
            Shell::PowerShell => {}
        }
        // A read changes nothing, and leaves nothing for a retry to find.
        if matches!(call.action, Action::Read(_)) {
            call.id = Uuid::new_v4();
        }
        let state = format!("{}{}{}", work.state_folder(vm.lease.id), work.separator(), Uuid::new_v4().simple());
        Ok(Self { access, vm, caller, call, place: Place { work, state } })
    }

    /// Drops `work` once the lease has ended, or the database cannot say that it has not.
    async fn while_leased<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let check = async || {
            self.access
                .reader
                .is_still_in_use(&self.vm)
                .await
                .map_err(unavailable)?
                .then_some(())
                .ok_or_else(lease_ended)
        };
        let watch = async {
            loop {
                tokio::time::sleep(LEASE_POLL).await;
                check().await?;
            }
        };
        match tokio::select! { done = Box::pin(work) => done, ended = watch => ended } {
            // A VM that is being destroyed fails in many ways, and the cause is more telling than any of those.
            Err(fault) => Err(check().await.err().filter(|ended| ended.kind == FaultKind::LeaseEnded).unwrap_or(fault)),
            done => done,
        }
    }

    /// Proves that the VM is still the lease's.
    async fn enter(&self) -> Result<(Arc<Connection>, OwnedVm), Fault> {
        let lease = &self.vm.lease;
        let connection = self
            .access
            .connections
            .get(&lease.pool.recipe.secret)
            .await
            .map_err(|why| FaultKind::Unavailable.because(why))?;
        match connection
            .client
            .inspect(self.vm.installation, lease.vmid, lease.vm_token, &lease.node)
            .await
            .map_err(GuestError::from)?
        {
            Found::Ours(own) => Ok((connection, own)),
            Found::Hidden => Err(FaultKind::Unavailable.because(format!("the token cannot see VM {}", lease.vmid))),
            _ => Err(FaultKind::LeaseEnded.because(format!("VM {} is gone", lease.vmid))),
        }
    }

    /// Returns the input's SHA-256, if there is any and the guest needs it.
    async fn take_input(&self, mut input: impl AsyncBufRead + Unpin) -> Result<Option<String>, Fault> {
        let broken_off = |error| FaultKind::Unavailable.because(format!("the input broke off: {error}"));
        if input.fill_buf().await.map_err(broken_off)?.is_empty() {
            return Ok(None);
        }
        let limit = self.access.file_store.max_bytes;
        if self.access.reader.ticket_of(&self.vm, &self.call).await.map_err(unavailable)?.is_some() {
            return tokio::io::copy(&mut input.take(limit + 1), &mut tokio::io::sink())
                .await
                .map(|_| None)
                .map_err(broken_off);
        }
        let (connection, own) = self.enter().await?;
        Guest::new(&connection.client, &self.access.budget, &own).leave_input(&self.place, input, limit).await.map(Some)
    }

    async fn carry_out(&self, input: Option<String>, events: &Sender<Event>) -> Result<Exit, Fault> {
        let (Self { access, vm, call, .. }, most) = (self, self.access.file_store.max_bytes);
        let usual = if matches!(call.action, Action::Read(_)) { most } else { DEFAULT_MAX_BYTES };
        let limit = call.max_bytes.unwrap_or(usual).min(most);
        let recorded = access.reader.ticket_of(vm, call).await.map_err(unavailable)?;
        let (connection, own) = self.enter().await?;
        let guest = Guest::new(&connection.client, &access.budget, &own);
        let ticket = match recorded {
            Some(ticket) => ticket,
            None => {
                let ticket = guest.leave_call(&self.place, call, input.as_deref(), limit).await?;
                let recorded = access.external_writer.record_call(vm, call, &self.caller, &ticket).await;
                access.metrics.called_guest(call.action.parts().0);
                recorded.map_err(unavailable)?.ok_or_else(lease_ended)?
            }
        };
        guest.finish_call(&ticket, call, limit, events).await
    }
}
