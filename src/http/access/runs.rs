//! `runs`, which outlive their jobs, and `erasures/SHA256`, which takes a sample out of them.

use super::{Access, Answer, bad_request, caller, group_version, parse, unavailable};
use crate::api::job::AnalysisJob;
use crate::kubernetes;
use crate::model::digest::is_sha256;
use crate::model::run::Run;
use crate::store::erasures::Traces;
use crate::store::runs::RunFilter;
use axum::Json;
use axum::extract::{Path, RawQuery, State};
use axum::http::HeaderMap;
use kube::Api;
use kube::api::ListParams;
use serde_json::{Value, json};
use std::collections::BTreeSet;

const MOST_RUNS: i64 = 200;

type SamplePath = Path<(String, String)>;

/// A namespace in the path overrides one in the query.
pub async fn list(State(access): State<Access>, path: Option<Path<String>>, query: RawQuery) -> Answer<Json<Value>> {
    let mut filter: RunFilter = parse(&query)?;
    filter.namespace = path.map(|Path(namespace)| namespace).or(filter.namespace);
    if let Some(namespace) = &filter.namespace {
        access.namespace(namespace).await?;
    }
    let item = |run: Run| {
        let mut item = json!(run);
        item["metadata"] = json!({"name": run.job, "namespace": run.namespace, "creationTimestamp": run.start_time});
        item
    };
    let items = Value::from_iter(access.reader.runs(&filter, MOST_RUNS).await?.into_iter().map(item));
    Ok(Json(json!({"apiVersion": group_version(), "kind": "RunList", "metadata": {}, "items": items})))
}

async fn sample<'a>(access: &Access, Path((namespace, sha256)): &'a SamplePath) -> Answer<(&'a str, &'a str)> {
    match is_sha256(sha256) {
        true => Ok((access.namespace(namespace).await?, sha256)),
        false => Err(bad_request("a sample is erased by its whole SHA-256, as 64 digits of lower-case hex")),
    }
}

pub async fn traces(State(access): State<Access>, path: SamplePath) -> Answer<Json<Traces>> {
    let (namespace, sha256) = sample(&access, &path).await?;
    Ok(Json(find_traces(&access, namespace, sha256).await?))
}

pub async fn erase(
    State(access): State<Access>,
    path: SamplePath,
    query: RawQuery,
    headers: HeaderMap,
) -> Answer<Json<Traces>> {
    let (namespace, sha256) = sample(&access, &path).await?;
    if !super::is_dry_run(&query)? {
        access.external_writer.request_erasure(namespace, sha256, &caller(&headers)).await?;
    }
    Ok(Json(find_traces(&access, namespace, sha256).await?))
}

async fn find_traces(access: &Access, namespace: &str, sha256: &str) -> Answer<Traces> {
    let mut traces = access.reader.traces(namespace, sha256).await?;
    // After a restore, the store can have a file that the database does not know.
    traces.stored = traces.stored || access.file_store.size(namespace, sha256).await.is_ok();
    // A job that has yet to be queued has no run, but it has the sample's name, so it must not pass for nothing.
    if traces.runs == 0 && !traces.stored && !traces.pending {
        traces.runs = count_jobs(access, namespace, sha256).await.map_err(unavailable)?;
    }
    Ok(traces)
}

/// The API server does the selecting, since a list of a large namespace takes longer than a client waits.
async fn count_jobs(access: &Access, namespace: &str, sha256: &str) -> anyhow::Result<usize> {
    let mut count = 0;
    for spelling in BTreeSet::from([sha256.to_lowercase(), sha256.to_uppercase()]) {
        let of_sample = ListParams::default().fields(&format!("spec.sample.sha256={spelling}"));
        let jobs = kubernetes::list::<AnalysisJob>(Api::namespaced(access.kube.clone(), namespace), of_sample).await?;
        count += jobs.iter().filter(|job| job.metadata.deletion_timestamp.is_none()).count();
    }
    Ok(count)
}
