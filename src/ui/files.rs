//! Files between the browser and the access API. None touches this machine's disk, or is ever served as a page.

use super::{Answer, HttpError, Shared, Ui, name, refused};
use crate::kubernetes::access::Access;
use crate::model::digest::{Digest, is_sha256};
use crate::model::files::safe_name;
use crate::sync::lock;
use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use headers::{ContentLength, HeaderMapExt};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::sync::Mutex;
use uuid::Uuid;

/// A namespace and a SHA-256.
type FileId = (String, String);

/// The tickets for downloads, each with its file and the name to save it as. A browser remembers the address of each
/// download, so the address has a ticket that works once, and not the session key.
pub type Tickets = Mutex<HashMap<Uuid, (FileId, String)>>;

fn request(method: Method, (namespace, sha256): &FileId, body: Body) -> Answer<hyper::Request<Body>> {
    if !is_sha256(sha256) {
        return Err(refused("that is not a SHA-256"));
    }
    Access::file_request(method, name(namespace)?, sha256).body(body).map_err(refused)
}

/// Returns whether the file is stored, and the limit on a file's size.
pub async fn is_stored(ui: Shared, Path(file): Path<FileId>) -> Answer<Json<Value>> {
    let answer = ui.access.exchange(request(Method::HEAD, &file, Body::empty())?).await?;
    let limit = Access::max_file_bytes(&answer);
    let is_verdict = limit.is_some() && matches!(answer.status(), StatusCode::OK | StatusCode::NOT_FOUND);
    // The answer to a HEAD has no body, so any other refusal is repeated as a GET to learn its reason.
    let stored =
        if is_verdict { answer.status().is_success() } else { ui.download(&file, "file").await.map(|_| true)? };
    Ok(Json(json!({"stored": stored, "maxBytes": limit})))
}

pub async fn write(ui: Shared, Path(file): Path<FileId>, headers: HeaderMap, body: Body) -> Answer<Json<()>> {
    let mut request = request(Method::PUT, &file, body)?;
    let length = headers.get(header::CONTENT_LENGTH).map(|bytes| (header::CONTENT_LENGTH, bytes.clone()));
    request.headers_mut().extend(length);
    ui.access.send(request).await?;
    Ok(Json(()))
}

pub async fn read(ui: Shared, Path(file): Path<FileId>) -> Answer<Response> {
    ui.download(&file, "file").await
}

pub async fn ticket(ui: Shared, Path(file): Path<FileId>, Json(save_as): Json<String>) -> Answer<Json<Uuid>> {
    // The download is tried first, so that a missing file is reported on the page and not in the browser's downloads.
    ui.download(&file, &save_as).await?;
    let ticket = Uuid::new_v4();
    lock(&ui.tickets).insert(ticket, (file, save_as));
    Ok(Json(ticket))
}

pub async fn redeem(ui: Shared, Path(ticket): Path<Uuid>) -> Answer<Response> {
    let redeemed = lock(&ui.tickets).remove(&ticket);
    let message = "that address works once; download the file from its job's page";
    let (file, save_as) = redeemed.ok_or(HttpError(StatusCode::UNAUTHORIZED, message.into()))?;
    ui.download(&file, &save_as).await
}

impl Ui {
    /// Streams a file and checks its hash. If the hash is wrong, the last piece is withheld and so the download fails.
    async fn download(&self, file: &FileId, save_as: &str) -> Answer<Response> {
        let answer = self.access.send(request(Method::GET, file, Body::empty())?).await?;
        let ContentLength(bytes) = answer.headers().typed_get().ok_or_else(|| refused("the file has no length"))?;
        let (mut digest, wanted) = (Digest::default(), file.1.clone());
        if bytes == 0 && digest.sha256() != wanted {
            return Err(refused("the stored file is empty, and has another hash"));
        }
        let checked = answer.into_body().into_data_stream().map(move |piece| {
            let piece = piece?;
            digest.update(&piece);
            anyhow::ensure!(digest.bytes < bytes || digest.sha256() == wanted, "the file has another hash");
            Ok(piece)
        });
        let headers = [
            (header::CONTENT_TYPE, "application/octet-stream".into()),
            (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{}\"", safe_name(save_as))),
            (header::CONTENT_LENGTH, bytes.to_string()),
        ];
        Ok((headers, Body::from_stream(checked)).into_response())
    }
}
