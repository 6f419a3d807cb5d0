//! The one way to the API server, for objects, files and screens alike. It logs in once, and again when that is due.

use super::connector::{Connector, connector};
use super::kubeconfig::Route;
use super::login::{Login, log_in};
use anyhow::{Context, Result, anyhow};
use axum::body::{Body, HttpBody};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use jiff::Timestamp;
use kube::client::ConfigExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::sync::Mutex;
use tower::{Service, ServiceBuilder};

/// The longest body that is buffered so that it can be sent again. Every Kubernetes object fits. A longer body is a
/// file, which must be streamed.
const LONGEST_REPEATED: u64 = 4 << 20;

#[derive(Clone)]
pub struct Transport {
    route: Arc<Route>,
    session: Arc<Mutex<Arc<Session>>>,
    has_answered: Arc<AtomicBool>,
}

/// A login and its connections. They belong together, since a connection goes on using the certificate it was made with.
struct Session {
    login: Login,
    http: Client<Connector, Body>,
}

impl Session {
    async fn open(route: &Route, earlier: Option<&Self>) -> Result<Self> {
        let login = log_in(&route.config.auth_info).await?;
        let http = match earlier.filter(|earlier| earlier.login.identity == login.identity) {
            Some(earlier) => earlier.http.clone(),
            None => {
                Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector(route, &login)?)
            }
        };
        Ok(Self { login, http })
    }
}

impl Transport {
    pub async fn open(route: Route) -> Result<Self> {
        let session = Arc::new(Session::open(&route, None).await?);
        Ok(Self { route: Arc::new(route), session: Arc::new(Mutex::new(session)), has_answered: Arc::default() })
    }

    pub fn namespace(&self) -> &str {
        &self.route.config.default_namespace
    }

    /// Returns whether the API server has ever answered. Until then, a failure is more likely the kubeconfig's than transient.
    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    pub fn client(&self) -> kube::Client {
        let transport = self.clone();
        let send = move |request: Request<kube::client::Body>| {
            let transport = transport.clone();
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, body.collect_bytes().await?.into());
                transport.send(request).await.map_err(|error| anyhow!("{error:#}"))
            }
        };
        kube::Client::new(tower::service_fn(send), self.namespace())
    }

    /// Sends a request. A token can be revoked before it expires, so a 401 leads to a new login, after which the request
    /// is repeated unless its body is a stream.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        let mut session = self.session.lock().await.clone();
        if session.login.expires_at.is_some_and(|at| at <= Timestamp::now()) {
            session = self.renew(session).await?;
        }
        let (head, body) = request.into_parts();
        let (copy, body) = match body.size_hint().exact().filter(|bytes| *bytes <= LONGEST_REPEATED) {
            Some(_) => body.collect().await.map(|all| all.to_bytes()).map(|all| (Some(all.clone()), all.into()))?,
            None => (None, body),
        };
        let response = self.send_in(&session, Request::from_parts(head.clone(), body)).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        let renewed = self.renew(session.clone()).await?;
        match copy.filter(|_| renewed.login != session.login) {
            Some(copy) => self.send_in(&renewed, Request::from_parts(head, copy.into())).await,
            None => Ok(response),
        }
    }

    /// Replaces a stale session, unless another caller already has. The renewal goes on even if its caller is cancelled.
    async fn renew(&self, stale: Arc<Session>) -> Result<Arc<Session>> {
        let Self { route, session, .. } = self.clone();
        let renewal = tokio::spawn(async move {
            let mut current = session.lock().await;
            if Arc::ptr_eq(&current, &stale) {
                *current = Arc::new(Session::open(&route, Some(&stale)).await?);
            }
            Ok(current.clone())
        });
        renewal.await?
    }

    async fn send_in(&self, session: &Session, request: Request<Body>) -> Result<Response<Incoming>> {
        let server = self.route.config.cluster_url.host().unwrap_or_default();
        let response = self.start(session, request)?.await.map_err(|error| {
            let why = format!("{server}: {:#}", anyhow!(error));
            let cure = "; check the kubeconfig's certificate-authority and tls-server-name";
            anyhow!("{why}{}", if why.contains("invalid peer certificate") { cure } else { "" })
        })?;
        self.has_answered.store(true, Ordering::Relaxed);
        Ok(response)
    }

    fn start(&self, session: &Session, mut request: Request<Body>) -> Result<ResponseFuture> {
        if let Some(authorization) = &session.login.authorization {
            let mut value = HeaderValue::try_from(authorization).context("the kubeconfig's token has a line break")?;
            value.set_sensitive(true);
            request.headers_mut().insert(AUTHORIZATION, value);
        }
        let config = &self.route.config;
        let layers = ServiceBuilder::new().layer(config.base_uri_layer()).layer(config.extra_headers_layer()?);
        // None of these services ever has to be waited for, so `poll_ready` is not called.
        Ok(layers.service(&session.http).call(request))
    }
}
