//! The access API's routes, over a store with one file and a database that is not there.

use crate::api::{ACCESS, is_name};
use crate::fleet::connections::Connections;
use crate::http::access::Access;
use crate::library::Library;
use crate::objects::Bucket;
use crate::runtime::metrics::Metrics;
use crate::store::Database;
use axum::body::Body;
use axum::http::{Request, Response, StatusCode, header};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tokio::runtime::Runtime;
use tower::ServiceExt;

const CONTENT: &str = "0123456789";
const SHA256: &str = "84d89877f0d4041efb6bf91a16f0248f2fd573e6af05c19f96bedb9f882f7882";

static SERVER: LazyLock<(Runtime, axum::Router)> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let routes = runtime.block_on(async { routes() });
    (runtime, routes.expect("the routes"))
});

fn routes() -> anyhow::Result<axum::Router> {
    let folder = std::env::current_exe()?.with_file_name("fuzzed-files");
    std::fs::create_dir_all(folder.join("lab"))?;
    std::fs::write(folder.join("lab").join(SHA256), CONTENT)?;
    let bucket = Bucket::open(&format!("file://{}", folder.display())).map_err(anyhow::Error::msg)?;
    let database =
        Database::parse(&format!("postgres:///none?host={}", folder.display())).map_err(anyhow::Error::msg)?;
    let no_cluster = tower::service_fn(|_| std::future::ready(Err::<Response<Body>, _>("no cluster")));
    let (kube, metrics) = (kube::Client::new(no_cluster, "lab"), Arc::new(Metrics::new()));
    let connections = Arc::new(Connections::new(kube, "lab", Duration::ZERO, metrics.clone(), Arc::default()));
    let library = Library::new(Some(bucket), database.catalogue(), 100);
    Ok(Access { library, connections, reader: database.lazy_reader(), outsider: database.outsider(), metrics }.routes())
}

/// A method, a path and perhaps a range, with spaces between them.
pub fn request(line: &[u8]) {
    let mut words = line.trim_ascii().splitn(3, |byte| *byte == b' ');
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let head = Request::builder().method(method).uri([ACCESS.as_bytes(), path].concat());
    let Ok(request) = words.fold(head, |head, range| head.header(header::RANGE, range)).body(Body::empty()) else {
        return;
    };

    // Kubernetes decodes a path, splits it, and grants rights by its parts.
    let encoded = request.uri().path().replace('&', "%26").replace('+', "%2B");
    let decoded: Vec<(String, String)> =
        serde_urlencoded::from_str(&format!("path={encoded}")).expect("any text decodes");
    let authorised = &decoded[0].1;

    let (runtime, routes) = &*SERVER;
    let Ok(response) = runtime.block_on(routes.clone().oneshot(request));
    let (head, body) = response.into_parts();
    let body = runtime.block_on(axum::body::to_bytes(body, 1 << 20)).expect("a whole body");
    assert_ne!(head.status, StatusCode::INTERNAL_SERVER_ERROR);
    if head.status.is_client_error() {
        return;
    }
    assert!(authorised.split('/').skip(1).all(is_name), "{authorised} got as far as the store or the database");
    if head.status.is_success() && authorised != ACCESS {
        assert_eq!(*authorised, format!("{ACCESS}/namespaces/lab/files/{SHA256}/proxy"));
        let start = body.first().map(|digit| usize::from(digit - b'0')).expect("some of the file");
        assert_eq!(body, CONTENT[start..start + body.len()]);
        let range = format!("bytes {start}-{}/10", start + body.len() - 1);
        assert!(head.headers.get(header::CONTENT_RANGE).map_or(body == CONTENT, |stated| *stated == range));
    }
}
