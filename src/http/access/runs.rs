//! `runs`, which outlive their jobs, and `erasures/SHA256`, which takes a sample out of them.

use super::{Access, Answer, bad_request, caller, group_version, parse, unavailable};
use crate::api::job::AnalysisJob;
use crate::kubernetes::list_where;
use crate::model::digest::is_sha256;
use crate::model::run::Run;
use crate::store::erasures::Traces;
use crate::store::runs::RunFilter;
use axum::Json;
use axum::extract::{Path, RawQuery, State};
use axum::http::HeaderMap;
use kube::Api;
use serde_json::{Value, json};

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
    let mut traces = access.reader.traces(namespace, sha256).await?;
    // After a restore, the store can have a file that the database does not know.
    traces.stored = traces.stored || access.file_store.size(namespace, sha256).await.is_ok();
    // A job that the database does not know yet has the sample's name too. The list is slow, so it is the last resort.
    if traces.runs == 0 && !traces.stored && !traces.pending {
        let is_wanted = |job: &AnalysisJob| job.is_of_sample(sha256) && job.metadata.deletion_timestamp.is_none();
        let jobs = list_where(Api::namespaced(access.kube.clone(), namespace), Default::default(), is_wanted);
        traces.runs = jobs.await.map_err(unavailable)?.len();
    }
    Ok(Json(traces))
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
    Ok(Json(access.reader.traces(namespace, sha256).await?))
}
