//! A client of the access API. It does not use kube's client, which cannot stream a request.

use super::transport::Transport;
use super::{Refusal, Unreachable, code};
use crate::api::job::AnalysisJob;
use crate::api::{ACCESS, MAX_FILE_BYTES_HEADER};
use crate::model::digest::{Digest, is_sha256};
use crate::wire::{rfb, websocket};
use anyhow::{Context, Result, ensure};
use axum::body::Body;
use futures::TryStreamExt;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::http::request::Builder;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use kube::ResourceExt;
use kube::core::Status;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{Seek, Write};
use std::time::Duration;

const STALENESS_DEADLINE: Duration = Duration::from_secs(5);
const LONGEST_ANSWER: usize = 64 << 20;

#[derive(serde::Deserialize)]
struct Health {
    stale: Option<String>,
}

#[derive(Clone)]
pub struct Access {
    transport: Transport,
    pub namespace: String,
}

impl Access {
    pub fn new(transport: Transport) -> Self {
        Self { namespace: transport.namespace().into(), transport }
    }

    pub fn has_answered(&self) -> bool {
        self.transport.has_answered()
    }

    /// Starts a request to the access API. `path` must be made of names that have been checked.
    fn request(method: Method, path: &str) -> Builder {
        Request::builder().method(method).uri(format!("{ACCESS}{path}"))
    }

    /// Reads the limit on a file's size from the answer to a HEAD.
    pub fn max_file_bytes<B>(answer: &Response<B>) -> Option<u64> {
        answer.headers().get(MAX_FILE_BYTES_HEADER)?.to_str().ok()?.parse().ok()
    }

    pub fn file_request(method: Method, namespace: &str, sha256: &str) -> Builder {
        Self::request(method, &format!("/namespaces/{namespace}/files/{sha256}/proxy"))
    }

    /// Downloads a stored file in one go, to a temporary file that has no name, and checks its hash.
    pub async fn fetch(&self, namespace: &str, sha256: &str) -> Result<std::fs::File> {
        ensure!(is_sha256(sha256), "that is not a SHA-256");
        let answer = self.send(Self::file_request(Method::GET, namespace, sha256).body(Body::empty())?).await?;
        let (mut chunks, mut digest) = (answer.into_body().into_data_stream(), Digest::default());
        let mut file = tempfile::tempfile().context("cannot make a temporary file")?;
        while let Some(chunk) = chunks.try_next().await.map_err(|error| Unreachable(error.to_string()))? {
            digest.update(&chunk);
            file.write_all(&chunk).context("cannot write a temporary file")?;
        }
        ensure!(digest.sha256() == sha256, "the stored file is spoilt: it has another hash");
        file.rewind()?;
        Ok(file)
    }

    /// Starts a call in the VM of one stage of this very job.
    pub fn exec_request(job: &AnalysisJob, stage: Option<&str>) -> Result<Builder> {
        let query = serde_urlencoded::to_string([("stage", stage), ("uid", job.uid().as_deref())])?;
        let (namespace, name) = (job.namespace().unwrap_or_default(), job.name_any());
        Ok(Self::request(Method::POST, &format!("/namespaces/{namespace}/analysisjobs/{name}/exec?{query}")))
    }

    /// Sends a request and returns the answer, whatever its status.
    pub async fn exchange(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        self.transport.send(request).await.map_err(|error| Unreachable(format!("{error:#}")).into())
    }

    /// Sends a request, and turns a status of 300 or more into an error.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        let response = self.exchange(request).await?;
        let code = response.status().as_u16();
        if code < 300 {
            return Ok(response);
        }
        let body = collect(response).await.unwrap_or_default();
        // The API server's own answers about a missing or unavailable APIService are plain text.
        let status = serde_json::from_slice(&body).unwrap_or_else(|_| {
            let why = match code {
                404 => "is not installed; set the chart's api.enabled",
                _ => "is not available; try sandpool doctor",
            };
            Status { code, message: format!("sandpool's access API {why}"), ..Status::default() }
        });
        Err(Refusal(Box::new(status)).into())
    }

    fn screen(namespace: &str, job: &str, stage: Option<&str>, subresource: &str) -> Result<Request<Body>> {
        let query = serde_urlencoded::to_string([("stage", stage)])?;
        let path = format!("/namespaces/{namespace}/analysisjobs/{job}/{subresource}?{query}");
        Ok(Self::request(Method::GET, &path).body(Body::empty())?)
    }

    /// Returns a PNG of a job's screen. The names must have been checked.
    pub async fn screenshot(&self, namespace: &str, job: &str, stage: Option<&str>) -> Result<bytes::Bytes> {
        collect(self.send(Self::screen(namespace, job, stage, "screenshot")?).await?).await
    }

    /// Opens a job's console, as an RFB session that is already logged in.
    pub async fn console(&self, namespace: &str, job: &str, stage: Option<&str>) -> Result<websocket::Stream> {
        let mut request = Self::screen(namespace, job, stage, "console")?;
        request.headers_mut().extend(websocket::offer());
        let connection = hyper::upgrade::on(self.send(request).await?).await?;
        let mut stream = websocket::client(TokioIo::new(connection)).await;
        rfb::log_in(&mut stream, None).await?;
        Ok(stream)
    }

    /// Returns why the status of pools and jobs is not being updated, if so. Without the access API it returns `None`.
    pub async fn staleness(&self) -> Option<String> {
        let answer = tokio::time::timeout(STALENESS_DEADLINE, self.ask(Method::GET, "", &[("health", true)])).await;
        match answer {
            Ok(Ok(Health { stale })) => stale,
            Ok(Err(error)) if code(&error).is_none_or(|code| code < 500) => None,
            _ => Some("the controller does not answer; see whether its pods are ready, and read their logs".into()),
        }
    }

    pub async fn list<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<Vec<T>> {
        #[derive(serde::Deserialize)]
        struct List<T> {
            items: Vec<T>,
        }
        Ok(self.ask::<List<T>>(Method::GET, path, query).await?.items)
    }

    pub async fn ask<T: DeserializeOwned>(&self, method: Method, path: &str, query: &impl Serialize) -> Result<T> {
        let request = Self::request(method, &format!("{path}?{}", serde_urlencoded::to_string(query)?));
        Ok(serde_json::from_slice(&collect(self.send(request.body(Body::empty())?).await?).await?)?)
    }
}

pub async fn collect(response: Response<Incoming>) -> Result<bytes::Bytes> {
    Ok(Limited::new(response.into_body(), LONGEST_ANSWER)
        .collect()
        .await
        .map_err(|error| Unreachable(error.to_string()))?
        .to_bytes())
}
