//! A small Proxmox VE client. It knows nothing of pools.

mod agent;
mod cause;
pub mod cluster;
pub mod config;
mod credentials;
mod display;
mod error;
pub mod network;
pub mod ownership;
pub mod qemu;
mod quorum;
pub mod replies;
pub mod storage;
pub mod tail;
mod tasks;

pub use agent::writable_length;
pub use cause::Cause;
pub use credentials::Credentials;
pub use error::{Delivery, Error, Result};
pub use tail::text_tail;

use crate::model::privileges::is_plain;
use crate::sync::recent::Recent;
use bytes::Bytes;
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The time limit of a call. It is just over Proxmox's own 30 s for a forwarded call, so that Proxmox's verdict arrives.
const DEADLINE: Duration = Duration::from_secs(35);

/// The hooks by which a client's owner allows and observes its calls.
pub trait Supervisor: Send + Sync {
    /// Returns whether writes are allowed. The client asks right before each call that changes something.
    fn may_write(&self) -> bool {
        true
    }

    fn called(&self, _call: &'static str, _outcome: &'static str, _took: Duration) {}
}

/// A client of one Proxmox cluster. Copies of it share their connections and all that they have learnt.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    urls: Vec<Url>,
    token_id: String,
    /// Counts the switches between URLs; the remainder picks the one in use.
    switches: Arc<AtomicUsize>,
    quorum: Arc<quorum::Proof>,
    supervisor: Arc<dyn Supervisor>,
    /// A read may be answered with the reply to the same one, if that was sent at this time or later.
    since: Option<Instant>,
    replies: Arc<Recent<String, Result<Bytes>>>,
    inventories: Arc<Recent<(), Result<Arc<cluster::Inventory>>>>,
    /// How long a task of each kind is left alone before it is first polled.
    first_pauses: Arc<Mutex<HashMap<String, Duration>>>,
}

/// A vmid on a node. Proxmox routes by the node named here, not by where the VM is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vm {
    pub node: String,
    pub vmid: i32,
}

struct Call<'a> {
    name: &'static str,
    method: Method,
    path: &'a [&'a str],
    parameters: &'a [(&'a str, &'a str)],
}

impl Call<'_> {
    fn only_reads(&self) -> bool {
        self.method == Method::GET || self.name == quorum::CALL
    }
}

impl Client {
    pub fn new(credentials: &Credentials, supervisor: Arc<dyn Supervisor>) -> std::result::Result<Self, String> {
        let builder = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(5))
            .timeout(DEADLINE)
            // Proxmox closes an idle connection after 5 s, and a write on a closing one has an unknown outcome.
            .pool_idle_timeout(Duration::from_secs(3))
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .http1_only();
        Ok(Self {
            http: credentials.apply(builder)?.build().map_err(|e| error::chain(&e))?,
            urls: credentials.urls.clone(),
            token_id: credentials.token_id.clone(),
            switches: Arc::default(),
            quorum: Arc::default(),
            supervisor,
            since: None,
            replies: Arc::default(),
            inventories: Arc::default(),
            first_pauses: Arc::default(),
        })
    }

    /// Returns the token's id if it is safe on a command line, and otherwise a placeholder.
    pub fn token_id(&self) -> &str {
        if is_plain(&self.token_id, "@!") { &self.token_id } else { "USER@REALM!TOKEN" }
    }

    /// Returns a client for surveys, which reuses replies from `since` onwards. Nothing that it reads counts as proof.
    pub fn sharing_since(&self, since: Instant) -> Self {
        Self { since: Some(since), ..self.clone() }
    }

    async fn get<T: DeserializeOwned>(
        &self,
        name: &'static str,
        path: &[&str],
        parameters: &[(&str, &str)],
    ) -> Result<T> {
        self.call(Call { name, method: Method::GET, path, parameters }).await
    }

    async fn call<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T> {
        let since = self.since.filter(|_| call.only_reads());
        let key = since.map(|_| format!("{:?}", (call.path, call.parameters))).unwrap_or_default();
        data(&self.replies.get(key, since, Box::pin(self.fetch(&call))).await?)
    }

    async fn fetch(&self, call: &Call<'_>) -> Result<Bytes> {
        self.send(call).await?.bytes().await.map_err(Error::in_transit)
    }

    async fn send(&self, call: &Call<'_>) -> Result<Response> {
        // Proxmox refuses a body on GET or DELETE.
        let has_body = matches!(call.method, Method::POST | Method::PUT);
        self.send_as(
            call,
            |request| if has_body { request.form(call.parameters) } else { request.query(call.parameters) },
        )
        .await
    }

    /// Tries one URL after another, but repeats a call only if it certainly was not sent.
    async fn send_as(&self, call: &Call<'_>, fill: impl Fn(RequestBuilder) -> RequestBuilder) -> Result<Response> {
        let started = Instant::now();
        let mut result = Err(Error::not_sent("no URL is configured"));
        for _ in &self.urls {
            let switches = self.switches.load(Relaxed);
            result = self.send_to(&self.urls[switches % self.urls.len()], call, &fill).await;
            if result.as_ref().is_err_and(Error::blames_url) {
                self.switch_url(switches);
            }
            if !result.as_ref().is_err_and(|error| error.delivery == Delivery::NotSent) {
                break;
            }
        }
        self.supervisor.called(call.name, result.as_ref().map_or_else(Error::outcome, |_| "ok"), started.elapsed());
        result
    }

    fn switch_url(&self, seen: usize) {
        if self.urls.len() > 1 {
            // Of many calls that fail on one URL, only the first moves on.
            let _ = self.switches.compare_exchange(seen, seen.wrapping_add(1), Relaxed, Relaxed);
        }
    }

    async fn send_to(
        &self,
        base: &Url,
        call: &Call<'_>,
        fill: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let mut url = base.clone();
        url.path_segments_mut().map_err(|()| Error::not_sent("the URL cannot have a path"))?.extend(call.path);
        let request = fill(self.http.request(call.method.clone(), url));
        if !call.only_reads() && !self.supervisor.may_write() {
            return Err(Error::not_sent("this controller is no longer the leader"));
        }
        let response = request.send().await.map_err(Error::in_transit)?;
        if response.status().is_success() || response.status() == StatusCode::SWITCHING_PROTOCOLS {
            Ok(response)
        } else {
            Err(Error::of_reply(response).await)
        }
    }
}

fn data<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Reply<T> {
        data: T,
    }
    let reply: Reply<T> = serde_json::from_slice(body)
        .map_err(|e| Error::unknown(format!("the reply is not what Proxmox would send: {e}")))?;
    Ok(reply.data)
}

/// Reads a number that may come as a string or a boolean, since Proxmox does not check its replies against its schema.
fn number<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Option<i64>, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::Bool(flag) => Some(flag.into()),
        Value::Number(number) => number.as_i64().or(number.as_f64().map(|float| float as i64)),
        Value::String(text) => text.trim().parse().ok(),
        _ => None,
    })
}

fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<bool, D::Error> {
    Ok(number(deserializer)?.is_some_and(|number| number != 0))
}
