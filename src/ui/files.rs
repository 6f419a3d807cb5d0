//! Files between the browser and the access API. None is ever served as a page.

use super::{Answer, Shared, name, refused};
use crate::kubernetes::access::{Access, collect};
use crate::model::digest::is_sha256;
use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

/// A namespace and a SHA-256.
type FileId = (String, String);

/// The part of an output that is shown as text.
const TEXT_RANGE: HeaderValue = HeaderValue::from_static("bytes=0-262143");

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
    let answer = if is_verdict { answer } else { ui.access.send(request(Method::GET, &file, Body::empty())?).await? };
    Ok(Json(json!({"stored": answer.status().is_success(), "maxBytes": limit})))
}

pub async fn write(ui: Shared, Path(file): Path<FileId>, headers: HeaderMap, body: Body) -> Answer<Json<()>> {
    let mut request = request(Method::PUT, &file, body)?;
    let length = headers.get(header::CONTENT_LENGTH).map(|bytes| (header::CONTENT_LENGTH, bytes.clone()));
    request.headers_mut().extend(length);
    ui.access.send(request).await?;
    Ok(Json(()))
}

/// Gives a screenshot, or their index, to the page's script.
pub async fn read(
    ui: Shared,
    Path((namespace, sha256)): Path<FileId>,
) -> Answer<([(header::HeaderName, &'static str); 1], Body)> {
    let content = tokio::fs::File::from(ui.access.fetch(name(&namespace)?, &sha256).await?);
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(ReaderStream::new(content))))
}

/// Returns the start of a file that is not empty, if it is text.
pub async fn text(ui: Shared, Path(file): Path<FileId>) -> Answer<Json<Value>> {
    let mut request = request(Method::GET, &file, Body::empty())?;
    request.headers_mut().insert(header::RANGE, TEXT_RANGE);
    let start = collect(ui.access.send(request).await?).await?;
    let (text, ..) = encoding_rs::UTF_8.decode(&start);
    Ok(Json(json!({"text": (!text.contains('\0')).then_some(text), "bytes": start.len()})))
}
