//! Files through the access API, and through the same API server to a server that does nothing with them.

use anyhow::{Result, ensure};
use axum::body::{Body, Bytes};
use axum::routing::get;
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use futures::TryStreamExt;
use hyper::{Method, Request};
use stack::proxmox::without_http2;
use stack::{ACCESS, Identity, until};
use tokio::task::JoinSet;

use crate::Args;
use crate::report::{Report, Target, percentile};
use crate::rig::{Rig, mib_a_second, random_bytes, timed};

const DISCARD: &str = "/apis/discard.test/v1alpha1";

/// One file, at one path of the API server.
#[derive(Clone)]
struct File {
    kube: kube::Client,
    path: String,
    content: Bytes,
}

impl File {
    fn at(rig: &Rig, api: &str, content: &Bytes) -> Self {
        let path = format!("{api}/namespaces/default/files/{}/proxy", stack::sha256(content));
        Self { kube: rig.stack.kube.clone(), path, content: content.clone() }
    }

    async fn transfer(&self, method: &Method) -> Result<()> {
        let sent = if method == Method::PUT { self.content.clone() } else { Bytes::new() };
        let expected = self.content.len() - sent.len();
        let response = self.kube.send(Request::builder().method(method).uri(&self.path).body(sent.into())?).await?;
        let (status, received) = (response.status(), count(Body::new(response.into_body())).await?);
        ensure!(status.is_success() && received == expected, "{method} {}: {status}, {received} bytes", self.path);
        Ok(())
    }
}

async fn count(body: Body) -> Result<usize> {
    Ok(body.into_data_stream().try_fold(0, async |bytes, chunk| Ok(bytes + chunk.len())).await?)
}

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let (rig, content) = (Rig::start(args).await, Bytes::from(random_bytes(args.size(256 << 20, 1 << 20))));
    let files = [ACCESS, DISCARD].map(|api| File::at(&rig, api, &content));
    let _server = discard(&rig, content.clone()).await?;
    for (what, method, least) in [("Upload", Method::PUT, 0.6), ("Download", Method::GET, 0.7)] {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..args.size(7, 1) {
            for (file, times) in files.iter().zip(&mut times) {
                let (millis, moved) = timed(file.transfer(&method)).await;
                times.push(moved.map(|()| millis)?);
            }
        }
        let [ours, floor] = times.map(|times| mib_a_second(content.len(), percentile(&times, 50)));
        report.add(
            &format!("{what} of {} MiB", content.len() >> 20),
            "MiB/s",
            ours,
            floor,
            Target::AtLeastTimes(least),
        );
    }
    Ok(())
}

/// Starts two uploads and two downloads. Each repeats as fast as it can, until the result is dropped or it fails.
pub async fn without_end(rig: &Rig, bytes: usize) -> Result<JoinSet<Result<()>>> {
    let mut transfers = JoinSet::new();
    for method in [Method::PUT, Method::PUT, Method::GET, Method::GET] {
        let file = File::at(rig, ACCESS, &random_bytes(bytes).into());
        file.transfer(&Method::PUT).await?;
        transfers.spawn(async move {
            loop {
                file.transfer(&method).await?;
            }
        });
    }
    Ok(transfers)
}

/// Starts an API that serves `content` from memory and discards uploads. It runs until the result is dropped.
async fn discard(rig: &Rig, content: Bytes) -> Result<JoinSet<std::io::Result<()>>> {
    let (addr, identity) = (rig.stack.free_addr(), Identity::issue_for(&["discard.sandpool.svc"])?);
    let tls = without_http2(&RustlsConfig::from_pem(identity.certificate.into(), identity.key.into()).await?);
    let file = get(content).put(async |body: Body| drop(count(body).await));
    let routes = axum::Router::new().route(DISCARD, get("{}")).route(&format!("{DISCARD}/{{*file}}"), file);
    let mut server = JoinSet::new();
    let acceptor = RustlsAcceptor::new(tls).acceptor(NoDelayAcceptor);
    server.spawn(axum_server::bind(addr).acceptor(acceptor).serve(routes.into_make_service()));
    rig.stack.register_api("discard.test", "discard", addr, Some(&identity.ca)).await;
    until("the discarding API", async || rig.get(DISCARD).await.ok()).await;
    Ok(server)
}
