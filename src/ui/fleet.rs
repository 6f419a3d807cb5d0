//! The pools, their history and their sizes.

use super::{Answer, Shared, name, parsed};
use crate::store::slot_states::SlotRun;
use crate::views::fleet::{Summary, missing_pools};
use axum::Json;
use axum::extract::{Path, Query};
use hyper::Method;
use serde_json::{Value, json};

type QueryPairs = Query<Vec<(String, String)>>;

pub async fn pools(ui: Shared) -> Answer<Json<Value>> {
    let pools = ui.pools().await?;
    let describe = async |pool: Summary| {
        let slots = ui.access.ask::<Vec<SlotRun>>(Method::GET, &format!("/vmpools/{}/slots", pool.name), &()).await;
        let slots = slots.unwrap_or_else(|_| pool.slots_by_count());
        let entitlements = pool.status.namespaces.iter().map(|used| {
            let entitlement = pool.shares.as_ref()?.entitlement(&used.name);
            Some(json!({"max": entitlement.max, "weight": entitlement.weight}))
        });
        json!({"summary": pool, "problems": pool.problems(), "slots": slots, "terms": Vec::from_iter(entitlements)})
    };
    let described = futures::future::join_all(pools.iter().map(Summary::of).map(describe)).await;
    let missing = missing_pools(parsed(&ui.known_jobs().unwrap_or_default()), &pools);
    Ok(Json(json!({"pools": described, "missingPools": missing})))
}

pub async fn history(ui: Shared, Query(query): QueryPairs) -> Answer<Json<Value>> {
    let scope = ui.namespace().await?.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    Ok(Json(ui.access.ask(Method::GET, &format!("{scope}/leaserecords"), &query).await?))
}

pub async fn sizing(ui: Shared, Path(pool): Path<String>, Query(query): QueryPairs) -> Answer<Json<Value>> {
    Ok(Json(ui.access.ask(Method::GET, &format!("/vmpools/{}/sizing", name(&pool)?), &query).await?))
}
