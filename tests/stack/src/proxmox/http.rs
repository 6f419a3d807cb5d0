//! pveproxy's part: limits, authentication, forwarding, and the faults that strike in transit.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use axum::extract::connect_info::Connected;
use axum::http::{HeaderValue, header, request::Parts};
use axum::response::Response;

use super::faults::{Call, Fault, Moment, Verdict};
use super::reply::{Failure, Reply, render};
use super::routes::Request;
use super::settings::pause;
use super::state::Cluster;
use super::{TOKEN_ID, TOKEN_SECRET};

const REQUESTS_PER_CONNECTION: u32 = 100;
const FORWARD_TIMEOUT: Duration = Duration::from_secs(30);
const BROKEN_PIPE_DELAY: Duration = Duration::from_secs(5);

/// Counts a connection's requests.
#[derive(Clone, Default)]
pub struct Connection(Arc<AtomicU32>);

impl Connected<SocketAddr> for Connection {
    fn connect_info(_: SocketAddr) -> Self {
        Self::default()
    }
}

/// A request as it arrived.
pub struct Asked {
    pub call: Call,
    pub vmid: Option<u32>,
    pub head: Parts,
    pub body: axum::body::Bytes,
}

pub async fn serve(
    cluster: Cluster,
    node: String,
    connection: Connection,
    request: axum::extract::Request,
) -> Response {
    let (mut head, body) = request.into_parts();
    let upgrade = head
        .extensions
        .remove::<hyper::upgrade::OnUpgrade>()
        .map(|connection| (cluster.clone(), head.headers.clone(), connection));
    let Ok(body) = axum::body::to_bytes(body, 1 << 30).await else {
        return render(Err(Failure::Cut), false);
    };
    let terse = cluster.state().settings.reason_phrase_only;
    // The request runs in a task of its own, because hyper drops this future when the client goes away.
    let reply = tokio::spawn(async move { observe(&cluster, &node, &head, &body).await });
    let reply = reply.await.unwrap_or(Err(Failure::Cut));
    if let (Some((cluster, headers, connection)), Some(vmid)) =
        (upgrade, reply.as_ref().ok().and_then(|vmid| vmid.as_u64()))
    {
        return super::display::upgrade(cluster, vmid as u32, &headers, connection);
    }
    let mut response = render(reply, terse);
    let served = connection.0.fetch_add(1, Ordering::Relaxed) + 1;
    if response.status().as_u16() >= 400 || served >= REQUESTS_PER_CONNECTION {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn observe(cluster: &Cluster, node: &str, head: &Parts, body: &axum::body::Bytes) -> Reply {
    let request = Request::parse(cluster, node, head, body);
    let (call, vmid) = request.as_ref().map_or((Call::Other, None), |r| (r.call, r.subject));
    let checkpoint = |moment| {
        let observer = {
            let state = cluster.state();
            state.reachable(node).then(|| state.observer.clone()).ok_or(Failure::Cut)?
        };
        match observer.map(|observer| observer(call, vmid, moment)) {
            Some(Verdict::Drop) => Err(Failure::Cut),
            _ => Ok(()),
        }
    };
    *cluster.state().calls.entry(call).or_default() += 1;
    if let Some(transcript) = &mut cluster.state().transcript {
        transcript.push(Asked { call, vmid, head: head.clone(), body: body.clone() });
    }
    checkpoint(Moment::Before)?;
    let reply = match admit(cluster, head, body).await.and(request) {
        Ok(request) => forward_with_faults(cluster, request).await,
        Err(failure) => Err(failure),
    };
    checkpoint(Moment::After)?;
    reply
}

async fn admit(cluster: &Cluster, head: &Parts, body: &[u8]) -> Result<(), Failure> {
    if head.headers.contains_key(header::TRANSFER_ENCODING) {
        return Err(Failure::Http(501, "chunked transfer encoding not supported".into()));
    }
    let expected = format!("PVEAPIToken={TOKEN_ID}={TOKEN_SECRET}");
    if head.headers.get(header::AUTHORIZATION).is_none_or(|given| *given != expected) {
        let delay = cluster.state().settings.auth_delay;
        pause(delay).await;
        return Err(Failure::Http(401, "Authentication failed!".into()));
    }
    let old_server = cluster.state().settings.reason_phrase_only;
    if !head.uri.path().ends_with("/upload") && body.len() > if old_server { 64 << 10 } else { 512 << 10 } {
        return Err(Failure::Http(501, "for data too large".into()));
    }
    Ok(())
}

async fn forward_with_faults(cluster: &Cluster, mut request: Request) -> Reply {
    while cluster.state().faults.hanging.contains(&(request.call, request.node.clone())) {
        pause(Duration::from_millis(50)).await;
    }
    let fault = {
        let mut state = cluster.state();
        if state.settings.refused_calls.contains(&request.call) {
            state.faults.push(request.call, request.subject, Fault::Refuse(503, "Service Unavailable".into()), 1);
        } else if request.is_for_agent() && fastrand::f64() < state.settings.agent_loss {
            state.faults.push(request.call, request.subject, Fault::LoseReply, 1);
        }
        state.faults.take(request.call, request.subject, false)
    };
    request.faulted = fault.is_some();
    let action = forward(cluster.clone(), request);
    match fault {
        Some(Fault::LoseRequest) => Err(Failure::timed_out()),
        Some(Fault::Refuse(status, message)) => Err(Failure::Api(status, message)),
        Some(Fault::RunLate(delay)) => {
            tokio::spawn(async move {
                pause(delay).await;
                action.await
            });
            Err(Failure::timed_out())
        }
        Some(Fault::LoseReply) => {
            let _lost = action.await;
            Err(Failure::timed_out())
        }
        Some(Fault::DropConnection) => {
            let _lost = action.await;
            Err(Failure::Cut)
        }
        _ => action.await,
    }
}

/// Passes the request to the node in its path, and there to a pvedaemon worker if it needs one.
async fn forward(cluster: Cluster, request: Request) -> Reply {
    let for_agent = usize::from(request.is_for_agent());
    let workers = {
        let mut state = cluster.state();
        state.authorize(&request)?;
        let name = &request.node;
        let node = state.nodes.get_mut(name).ok_or_else(|| {
            format!(
                "hostname lookup '{name}' failed - failed to get address info for: {name}: \
                 Name or service not known"
            )
        })?;
        if !node.up {
            return Err(Failure::Http(595, "No route to host".into()));
        }
        node.agent_calls.raise(for_agent);
        node.workers.clone()
    };
    if !request.needs_worker() {
        return run_at_pace(&cluster, &request).await;
    }
    // The proxy may give up waiting, but the worker goes on.
    let work = tokio::spawn(async move {
        let _worker = workers.acquire().await;
        let began = Instant::now();
        let reply = run_at_pace(&cluster, &request).await;
        let mut state = cluster.state();
        *state.worker_time.entry(request.call).or_default() += began.elapsed();
        state.node(&request.node).agent_calls.lower(for_agent);
        reply
    });
    let done = tokio::time::timeout(FORWARD_TIMEOUT, work).await;
    match done.map_err(|_| Failure::timed_out())?.unwrap_or(Err(Failure::Cut)) {
        // The worker puts an error in its reason phrase, and cannot write a character above U+00FF there.
        Err(Failure::Api(_, message)) if message.chars().any(|c| c > '\u{ff}') => {
            pause(BROKEN_PIPE_DELAY).await;
            Err(Failure::Http(596, "Broken pipe".into()))
        }
        reply => reply,
    }
}

async fn run_at_pace(cluster: &Cluster, request: &Request) -> Reply {
    let (began, is_paced) = (Instant::now(), cluster.state().settings.recorded_pace);
    let reply = request.run(cluster).await;
    if is_paced {
        pause(super::pace::recorded(request.call, &reply).saturating_sub(began.elapsed())).await;
    }
    reply
}
