//! Making a call in a job's VM, for `exec` and `cp`. It is repeated under one id until there is an answer.

use crate::api::job::AnalysisJob;
use crate::cli::shared::options::{Cluster, object_name};
use crate::cli::shared::terminal::note;
use crate::kubernetes::access::Access;
use crate::kubernetes::code;
use crate::model::live::{Call, Event, Exit, Fault, FaultKind};
use crate::model::timing::backoff;
use anyhow::{Result, bail};
use axum::body::Body;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::header::CONTENT_LENGTH;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::time::Duration;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::{ReaderStream, StreamReader};

/// With the pauses between them, the retries outlast a controller's restart.
const MAX_RETRIES: u32 = 10;

#[derive(clap::Args)]
pub struct Whom {
    /// The stage whose VM is meant [default: the latest that has one]
    #[arg(long)]
    stage: Option<String>,
    /// The account in the guest [default: the pool's guest.user, or else the guest agent's]
    #[arg(long, short)]
    user: Option<String>,
}

pub struct Vm {
    access: Access,
    job: AnalysisJob,
    stage: Option<String>,
    user: Option<String>,
}

/// How a call ended, and what it printed before that.
pub struct Outcome {
    pub end: Result<Exit, Fault>,
    pub stdout: File,
    pub stderr: File,
}

impl Vm {
    pub async fn of(cluster: &Cluster, job: &str, Whom { stage, user }: Whom) -> Result<Self> {
        let (kube, access) = cluster.connect_with_access().await?;
        let job = cluster.job(&kube, job).await?;
        // The stage is fixed now, so that a retry cannot run the command again in the next stage's VM.
        let has_vm = job.status.iter().flat_map(|status| &status.stages).rfind(|stage| stage.start_time.is_some());
        let stage = stage.or(has_vm
            .or(job.status.as_ref().and_then(|status| status.stages.first()))
            .map(|stage| stage.name.clone()));
        stage.as_deref().map(|stage| object_name(stage, &[])).transpose()?;
        Ok(Self { access, job, stage, user })
    }

    pub async fn call(&self, call: Call, input: Option<&Path>) -> Result<Outcome> {
        let (call, mut failures) = (Call { user: self.user.clone(), ..call }, 0);
        if let Some(why) = call.objection() {
            bail!(why);
        }
        loop {
            let error = match self.try_call(&call, input).await {
                Ok(Outcome { end: Err(fault), .. }) if fault.kind == FaultKind::Unavailable => fault.into(),
                Err(error) if code(&error) == Some(403) => {
                    return Err(error.context("this needs the role sandpool-exec"));
                }
                Err(error) if matches!(code(&error), None | Some(429 | 500 | 502..)) => error,
                outcome => return outcome,
            };
            match failures {
                0 => note(&format!("Trying again: {error:#}")),
                MAX_RETRIES => return Err(error.context("giving up; it may have been carried out")),
                _ => {}
            }
            tokio::time::sleep(backoff(failures, Duration::from_secs(3))).await;
            failures += 1;
        }
    }

    async fn try_call(&self, call: &Call, input: Option<&Path>) -> Result<Outcome> {
        let line = serde_json::to_string(call)? + "\n";
        let request = Access::exec_request(&self.job, self.stage.as_deref())?;
        let request = match input {
            None => request.body(line.into())?,
            Some(path) => {
                let file = tokio::fs::File::open(path).await?;
                let bytes = line.len() as u64 + file.metadata().await?.len();
                let chunks =
                    futures::stream::iter([Ok(line.into())]).chain(ReaderStream::with_capacity(file, 256 << 10));
                request.header(CONTENT_LENGTH, bytes).body(Body::from_stream(chunks))?
            }
        };
        let answer = self.access.send(request).await?.into_body().into_data_stream().map_err(std::io::Error::other);
        let (mut lines, mut stdout, mut stderr) =
            (StreamReader::new(answer).lines(), tempfile::tempfile()?, tempfile::tempfile()?);
        let end = loop {
            let Some(line) = lines.next_line().await? else { bail!("the answer broke off") };
            match (!line.is_empty()).then(|| serde_json::from_str(&line)).transpose()? {
                None => {}
                Some(Event::Stdout(piece)) => stdout.write_all(&BASE64_STANDARD.decode(piece)?)?,
                Some(Event::Stderr(piece)) => stderr.write_all(&BASE64_STANDARD.decode(piece)?)?,
                Some(Event::Exit(exit)) => break Ok(exit),
                Some(Event::Error(fault)) => break Err(fault),
            }
        };
        stdout.rewind().and(stderr.rewind())?;
        Ok(Outcome { end, stdout, stderr })
    }
}
