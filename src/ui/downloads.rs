//! Downloads. Each is fetched and checked whole before the browser is told of it, so that a failure shows on the page.
//!
//! It waits in a temporary file that has no name. A browser remembers the address of each download, so that address has a
//! ticket which works once, and not the session key.

use super::runs::{JobPath, Which};
use super::{Answer, HttpError, Shared, refused};
use crate::kubernetes::access::Access;
use crate::model::files::SCREENSHOTS;
use crate::model::run::Run;
use crate::sync::lock;
use crate::views::archive::Archive;
use crate::views::outputs::{self, Evidence};
use crate::views::refusal::in_plain_words;
use anyhow::{Context, Result};
use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::fs::File;
use std::io::Seek;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;
use uuid::Uuid;

/// The page redeems a ticket at once, so one that is this old has been abandoned.
const TICKET_LIFETIME: Duration = Duration::from_secs(300);

/// Each download that is ready, with the name to save it as and the time at which it was.
pub type Tickets = Mutex<HashMap<Uuid, (File, String, Instant)>>;

#[derive(Deserialize)]
pub struct Wanted {
    /// One output, as `STAGE/NAME`. The default is all.
    output: Option<String>,
    /// Whether that one output is to come as it is, and not in a zip.
    #[serde(default)]
    bare: bool,
}

pub async fn ticket(
    ui: Shared,
    path: JobPath,
    Query(which): Query<Which>,
    Json(wanted): Json<Wanted>,
) -> Answer<Json<Value>> {
    let (run, _) = ui.run(&path, &which).await?;
    let mut files = outputs::evidence(&run);
    files.retain(|evidence| wanted.output.as_ref().is_none_or(|title| *title == evidence.title()));
    // The start of the uid tells apart jobs that have had one name. No dot is left, so that no name has an extension.
    let output = wanted.output.as_ref().map(|title| format!("-{title:.130}")).unwrap_or_default();
    let stem =
        format!("{:.80}-{:.8}{output}", run.job, run.uid.as_deref().unwrap_or_default()).replace(['.', '/'], "-");
    let (content, name, failures) = match &files[..] {
        [] => return Err(refused("the job has no such output")),
        [only] if wanted.bare => (ui.access.fetch(&run.namespace, &only.file.sha256).await?, stem, Vec::new()),
        _ => zip(&ui.access, &run, &files).await.map(|(zip, failures)| (zip, stem + ".zip", failures))?,
    };
    let ticket = Uuid::new_v4();
    let mut tickets = lock(&ui.tickets);
    tickets.retain(|_, (.., made)| made.elapsed() < TICKET_LIFETIME);
    tickets.insert(ticket, (content, name, Instant::now()));
    Ok(Json(json!({"ticket": ticket, "failures": failures})))
}

/// Returns a zip of the files and their screenshots, and what could not be put in it.
async fn zip(access: &Access, run: &Run, files: &[Evidence<'_>]) -> Result<(File, Vec<String>)> {
    let (mut archive, mut frames, mut failures) = (Archive::new(tempfile::tempfile()?), Vec::new(), Vec::new());
    for index in files.iter().filter(|evidence| evidence.file.name == SCREENSHOTS) {
        // An index that cannot be read fails again below, and is reported there.
        let found = access.fetch(&run.namespace, &index.file.sha256).await.and_then(outputs::frames);
        frames.extend(found.into_iter().flatten().map(|frame| (index.stage, frame)));
    }
    let frames = Vec::from_iter(frames.iter().map(|(stage, file)| Evidence { stage, file }));
    for evidence in [files, &frames].concat() {
        let (title, fetched) = (evidence.title(), access.fetch(&run.namespace, &evidence.file.sha256).await);
        match fetched.with_context(|| format!("cannot download {title}")) {
            Ok(content) => archive = spawn_blocking(move || archive.add(title, content).map(|()| archive)).await??,
            Err(error) if files.len() + frames.len() == 1 => return Err(error),
            Err(error) => failures.push(in_plain_words(&error)),
        }
    }
    let mut zip = archive.finish(run, &frames, &failures)?;
    zip.rewind()?;
    Ok((zip, failures))
}

pub async fn redeem(ui: Shared, Path(ticket): Path<Uuid>) -> Answer<Response> {
    let redeemed = lock(&ui.tickets).remove(&ticket);
    let message = "that address works once; download the file from its job's page";
    let (content, name, _) = redeemed.ok_or(HttpError(StatusCode::UNAUTHORIZED, message.into()))?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{name}\"")),
        (header::CONTENT_LENGTH, content.metadata().map_err(refused)?.len().to_string()),
    ];
    Ok((headers, Body::from_stream(ReaderStream::new(tokio::fs::File::from(content)))).into_response())
}
