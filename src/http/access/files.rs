//! `files/SHA256/proxy`. It is the subresource `proxy` because the API server cuts any other request after a minute.

use super::{Access, Answer, Refusal, bad_request};
use crate::bucket;
use crate::file_store;
use crate::model::digest::is_sha256;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;
use headers::{ContentLength, HeaderMapExt};
use std::ops::{Bound, Range};

type FilePath = Path<(String, String)>;

/// The headers that stop a browser from showing a file, whatever is in it.
const AS_A_DOWNLOAD: [(header::HeaderName, &str); 4] = [
    (header::CONTENT_TYPE, "application/octet-stream"),
    (header::CONTENT_DISPOSITION, "attachment"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::ACCEPT_RANGES, "bytes"),
];

async fn file<'a>(access: &Access, Path((namespace, sha256)): &'a FilePath) -> Answer<(&'a str, &'a str)> {
    match is_sha256(sha256) {
        true => Ok((access.namespace(namespace).await?, sha256)),
        false => Err(bad_request("a file's name is its SHA-256, as 64 digits of lower-case hex")),
    }
}

/// Answers HEAD with the file's size. Every answer has the limit on size, so that a client need not upload to learn it.
pub async fn head(State(access): State<Access>, path: FilePath) -> Response {
    let found = async {
        let (namespace, sha256) = file(&access, &path).await?;
        let bytes = access.file_store.reserve(namespace, sha256).await?;
        Answer::Ok((AS_A_DOWNLOAD, [(header::CONTENT_LENGTH, bytes)]))
    };
    ([(crate::api::MAX_FILE_BYTES_HEADER, access.file_store.max_bytes)], found.await).into_response()
}

pub async fn read(State(access): State<Access>, path: FilePath, headers: HeaderMap) -> Answer<Response> {
    let (namespace, sha256) = file(&access, &path).await?;
    let size = access.file_store.size(namespace, sha256).await?;
    let beyond = || Refusal(StatusCode::RANGE_NOT_SATISFIABLE, format!("the file has only {size} bytes"));
    let asked = headers.typed_get().map(|asked| byte_range(&asked, size).ok_or_else(beyond)).transpose()?;
    let range = asked.clone().unwrap_or(0..size);
    let chunks = access.file_store.read(namespace, sha256, range.clone()).await?;
    let chunks = access.file_store.right_of_way.yielding(chunks);
    let counted = chunks.inspect_ok(move |chunk| access.metrics.moved("downloaded", chunk.len() as u64));
    let whole = (AS_A_DOWNLOAD, [(header::CONTENT_LENGTH, range.end - range.start)], Body::from_stream(counted));
    Ok(match asked {
        None => whole.into_response(),
        Some(Range { start, end }) => {
            (StatusCode::PARTIAL_CONTENT, [(header::CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1))], whole)
                .into_response()
        }
    })
}

pub fn byte_range(asked: &headers::Range, size: u64) -> Option<Range<u64>> {
    let range = asked.satisfiable_ranges(size).next().map(|bounds| match bounds {
        (Bound::Included(first), Bound::Included(last)) => first..last.saturating_add(1).min(size),
        (Bound::Included(first), _) => first..size,
        _ => 0..size,
    });
    range.filter(|range| !range.is_empty())
}

pub async fn write(State(access): State<Access>, path: FilePath, headers: HeaderMap, body: Body) -> Answer<StatusCode> {
    let ((namespace, sha256), limit) = (file(&access, &path).await?, access.file_store.max_bytes);
    if headers.typed_get().is_some_and(|ContentLength(bytes)| bytes > limit) {
        return Err(file_store::Error::from(bucket::Error::TooLarge(limit)).into());
    }
    let chunks =
        access.file_store.right_of_way.yielding(Box::pin(body.into_data_stream().map_err(std::io::Error::other)));
    access.metrics.moved("uploaded", access.file_store.upload(namespace, sha256, chunks).await?);
    Ok(StatusCode::CREATED)
}

impl From<file_store::Error> for Refusal {
    fn from(error: file_store::Error) -> Self {
        use file_store::Error::*;
        let code = match error {
            Database(error) => return error.into(),
            NotConfigured => StatusCode::NOT_IMPLEMENTED,
            Erased => StatusCode::CONFLICT,
            Store(bucket::Error::Missing) => StatusCode::NOT_FOUND,
            Store(bucket::Error::TooLarge(_)) => StatusCode::PAYLOAD_TOO_LARGE,
            Store(bucket::Error::WrongHash(_) | bucket::Error::BrokenOff(_)) => StatusCode::BAD_REQUEST,
            Store(bucket::Error::Unavailable(_)) | BeingRemoved => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(code, error.to_string())
    }
}
