//! The access API's routes, with no cluster, file store or database behind them.

use crate::api::{ACCESS, is_name};
use crate::file_store::FileStore;
use crate::fleet::connections::Connections;
use crate::http::access::{Access, byte_range};
use crate::namespaces::Namespaces;
use crate::runtime::metrics::Metrics;
use crate::store::Database;
use axum::body::Body;
use axum::http::{Request, Response, StatusCode, header};
use headers::HeaderMapExt;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tokio::runtime::Runtime;
use tower::ServiceExt;

static SERVER: LazyLock<(Runtime, axum::Router)> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let routes = runtime.block_on(async { routes() });
    (runtime, routes.expect("the routes"))
});

fn routes() -> anyhow::Result<axum::Router> {
    let folder = std::env::current_exe()?.with_file_name("no-database");
    let database =
        Database::parse(&format!("postgres:///none?host={}", folder.display())).map_err(anyhow::Error::msg)?;
    let no_cluster = tower::service_fn(|_| std::future::ready(Err::<Response<Body>, _>("no cluster")));
    let (kube, metrics) = (kube::Client::new(no_cluster, "lab"), Arc::new(Metrics::new()));
    let namespaces = Namespaces::new(kube.clone(), database.bindings());
    let connections = Arc::new(Connections::new(kube.clone(), "lab", Duration::ZERO, metrics.clone(), Arc::default()));
    let (file_store, reader, external_writer) =
        (FileStore::new(None, database.catalogue(), 100), database.lazy_reader(), database.external_writer());
    Ok(Access { kube, file_store, namespaces, connections, budget: Arc::default(), reader, external_writer, metrics }
        .routes())
}

/// Sends one request. `line` has a method, a path and perhaps a range, with spaces between them.
pub fn request(line: &[u8]) {
    let mut words = line.trim_ascii().splitn(3, |byte| *byte == b' ');
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let head = Request::builder().method(method).uri([ACCESS.as_bytes(), path].concat());
    let Ok(request) = words.fold(head, |head, range| head.header(header::RANGE, range)).body(Body::empty()) else {
        return;
    };

    if let Some(range) = request.headers().typed_get().and_then(|asked| byte_range(&asked, 10)) {
        assert!(range.start < range.end && range.end <= 10, "{range:?}");
    }

    // Kubernetes decodes a path, splits it, and grants rights by its parts.
    let encoded = request.uri().path().replace('&', "%26").replace('+', "%2B");
    let decoded: Vec<(String, String)> =
        serde_urlencoded::from_str(&format!("path={encoded}")).expect("any text decodes");
    let authorised = &decoded[0].1;

    let (runtime, routes) = &*SERVER;
    let Ok(response) = runtime.block_on(routes.clone().oneshot(request));
    assert_ne!(response.status(), StatusCode::INTERNAL_SERVER_ERROR);
    if !response.status().is_client_error() {
        assert!(authorised.split('/').skip(1).all(is_name), "{authorised} got as far as the cluster or the database");
    }
}
