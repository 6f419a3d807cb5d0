//! History, slots, sizing, and the release of a lease that belongs to no job.

use super::{Access, Answer, Refusal, bad_request, group_version, name, parse};
use crate::store::history::{Cursor, Filter, Record};
use crate::store::slot_states::SlotRun;
use crate::views::sizing::{self, Advice, Question};
use axum::Json;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

const LONGEST_PAGE: u32 = 1000;

#[derive(Deserialize)]
struct Paging {
    limit: Option<u32>,
    r#continue: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LeaseQuery {
    vmid: i32,
    granted_at: Timestamp,
}

/// Lists one page of history. A namespace in the path overrides one in the query.
pub async fn records(State(access): State<Access>, path: Option<Path<String>>, query: RawQuery) -> Answer<Json<Value>> {
    let (mut filter, paging): (Filter, Paging) = (parse(&query)?, parse(&query)?);
    filter.namespace = path.map(|Path(namespace)| namespace).or(filter.namespace);
    if let Some(namespace) = &filter.namespace {
        access.namespace(namespace).await?;
    }
    let limit = paging.limit.filter(|limit| *limit > 0).unwrap_or(LONGEST_PAGE).min(LONGEST_PAGE) as usize;
    let read_cursor = |token: &str| cursor(token).ok_or_else(|| bad_request("continue is not from an earlier page"));
    let before = paging.r#continue.as_deref().filter(|token| !token.is_empty()).map(read_cursor).transpose()?;
    let mut records = access.reader.history(&filter, before, limit as i64 + 1).await?;
    let has_more = records.len() > limit;
    records.truncate(limit);
    let item = |record: &Record| {
        let mut item = json!(record);
        let created = crate::api::conditions::time(record.granted_at);
        item["metadata"] = json!({"name": token(record), "namespace": record.namespace, "creationTimestamp": created});
        item
    };
    let metadata = json!({"continue": records.last().filter(|_| has_more).map(token).unwrap_or_default()});
    let items = Value::from_iter(records.iter().map(item));
    Ok(Json(json!({"apiVersion": group_version(), "kind": "LeaseRecordList", "metadata": metadata, "items": items})))
}

fn token(record: &Record) -> String {
    format!("{}-{}", record.vmid, record.granted_at.as_microsecond())
}

fn cursor(token: &str) -> Option<Cursor> {
    let (vmid, micros) = token.split_once('-')?;
    Some((Timestamp::from_microsecond(micros.parse().ok()?).ok()?, vmid.parse().ok()?))
}

pub async fn slots(State(access): State<Access>, Path(pool): Path<String>) -> Answer<Json<Vec<SlotRun>>> {
    Ok(Json(access.reader.slot_runs(name(&pool)?).await?))
}

pub async fn sizing(State(access): State<Access>, Path(pool): Path<String>, query: RawQuery) -> Answer<Json<Advice>> {
    let question: Question = parse(&query)?;
    let demand = access.reader.demand(name(&pool)?, question.since()).await?;
    let pools = access.reader.pools_in_service().await?;
    // A long history takes seconds to replay, which transfers and consoles must not wait for.
    let advice = tokio::task::spawn_blocking(move || sizing::advise(&pool, &pools, &demand, &question)).await;
    advice.map_err(bad_request)?.map(Json).map_err(|why| Refusal(StatusCode::UNPROCESSABLE_ENTITY, why.to_string()))
}

pub async fn release(State(access): State<Access>, Path(pool): Path<String>, query: RawQuery) -> Answer<Json<Value>> {
    let LeaseQuery { vmid, granted_at } = parse(&query)?;
    match access.external_writer.release(name(&pool)?, (granted_at, vmid)).await? {
        true => Ok(Json(json!({"apiVersion": "v1", "kind": "Status", "status": "Success"}))),
        false => Err(Refusal(StatusCode::CONFLICT, "that lease has ended, or is a job's".into())),
    }
}
