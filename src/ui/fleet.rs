//! The pools, their history and their sizes.

use super::{Answer, Shared, name, parsed, refused};
use crate::store::history::Filter;
use crate::store::slot_states::SlotRun;
use crate::views::fleet::{Summary, missing_pools, stale_warning};
use crate::views::sizing::{Advice, Question};
use axum::Json;
use axum::extract::{Path, Query};
use hyper::Method;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

const LEASES_PER_PAGE: usize = 50;

pub async fn pools(ui: Shared) -> Answer<Json<Value>> {
    let (pools, stale) = (ui.pools().await?, ui.access.staleness().await);
    let describe = async |pool: Summary| {
        let path = format!("/vmpools/{}/slots", pool.name);
        let slots =
            if stale.is_none() { ui.access.ask::<Vec<SlotRun>>(Method::GET, &path, &()).await.ok() } else { None };
        let entitlements = pool.status.namespaces.iter().map(|used| {
            let entitlement = pool.shares.as_ref()?.entitlement(&used.name);
            Some(json!({"max": entitlement.max, "weight": entitlement.weight}))
        });
        json!({
            "summary": pool,
            "size": pool.slots(),
            "state": if stale.is_some() { Some("Stale") } else { pool.state() },
            // Advice that rests on old figures would send the reader the wrong way.
            "problems": if stale.is_some() { Vec::new() } else { pool.problems() },
            "slots": slots.unwrap_or_else(|| pool.slots_by_count()),
            "terms": Vec::from_iter(entitlements),
        })
    };
    let described = futures::future::join_all(pools.iter().map(Summary::of).map(describe)).await;
    let jobs = ui.known_jobs().unwrap_or_default();
    Ok(Json(json!({
        "pools": described,
        "missingPools": missing_pools(parsed(&jobs), &pools),
        "limit": ui.namespace().await?.map(|namespace| format!("Of jobs that are stuck, only those of namespace {namespace} are counted.")),
        "stale": stale.as_deref().map(stale_warning),
        "unseenJobs": parsed(&jobs).filter(|job| job.status.as_ref().is_none_or(|status| status.phase.is_none())).count(),
    })))
}

#[derive(Deserialize)]
pub struct Paging {
    /// The start of a minute during which the leases were live.
    at: Option<Timestamp>,
    r#continue: Option<String>,
}

pub async fn history(ui: Shared, Query(filter): Query<Filter>, Query(paging): Query<Paging>) -> Answer<Json<Value>> {
    let scope = ui.namespace().await?.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    let until = paging.at.map(|at| at.checked_add(SignedDuration::from_micros(59_999_999))).transpose();
    let until = until.map_err(|_| refused("that time is too far off"))?;
    let mut query = json!(Filter { since: paging.at, until, ..filter });
    (query["limit"], query["continue"]) = (LEASES_PER_PAGE.into(), paging.r#continue.into());
    // A query has no way to say null.
    query.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    let page: Value = ui.access.ask(Method::GET, &format!("{scope}/leaserecords"), &query).await?;
    Ok(Json(json!({"leases": page["items"], "older": page["metadata"]["continue"], "limit": ui.limit().await?})))
}

pub async fn sizing(ui: Shared, Path(pool): Path<String>, Query(question): Query<Question>) -> Answer<Json<Value>> {
    let advice: Advice = ui.access.ask(Method::GET, &format!("/vmpools/{}/sizing", name(&pool)?), &question).await?;
    let sizes = advice.predictions.iter().map(|prediction| {
        json!({"size": prediction.size, "waits": prediction.waits(), "p95WaitSeconds": prediction.p95_wait_seconds, "marks": advice.marks(prediction.size)})
    });
    Ok(Json(json!({
        "verdict": advice.verdict(),
        "meetsTarget": advice.meets_target(),
        "needs": advice.needs(),
        "caveat": advice.caveat(),
        "leases": advice.leases,
        "sizes": Value::from_iter(sizes),
        "periods": advice.periods,
        "patch": advice.patch,
        "aboutThePatch": advice.about_the_patch(),
    })))
}
