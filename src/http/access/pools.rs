//! `usablepools` tells a namespace's users what they need to know of its pools, since they may have no right to read those.

use super::{Access, Answer, group_version, name, unavailable};
use crate::api::pool::VmPool;
use crate::kubernetes::{list, uid};
use crate::store::slot_states::SlotState;
use crate::views::usable::UsablePool;
use axum::Json;
use axum::extract::{Path, State};
use kube::Api;
use serde_json::{Value, json};
use std::collections::HashSet;
use uuid::Uuid;

pub async fn usable(State(access): State<Access>, Path(namespace): Path<String>) -> Answer<Json<Value>> {
    name(&namespace)?;
    // This is read first, since the controller stores a spec before it reports that in the status.
    let up_to_date = up_to_date(&access).await.map_err(unavailable)?;
    let (pools, mut items) = (access.reader.pools_in_service().await?, Vec::new());
    for pool in pools.iter().filter(|pool| pool.namespaces.as_ref().is_none_or(|allowed| allowed.contains(&namespace)))
    {
        let runs = if pool.recipe.holds.is_some() { access.reader.slot_runs(&pool.name).await? } else { Vec::new() };
        let count = |state| runs.iter().filter(|run| run.state == state).map(|run| run.count).sum::<i32>();
        let mut item = json!(UsablePool {
            pool: pool.name.clone(),
            templates: if up_to_date.contains(&pool.uid) { pool.templates() } else { Vec::new() },
            holds: pool.recipe.holds,
            held: count(SlotState::Held),
            slots: pool.range().size() - count(SlotState::Blocked),
        });
        item["metadata"] = json!({"name": pool.name, "namespace": namespace});
        items.push(item);
    }
    Ok(Json(json!({"apiVersion": group_version(), "kind": "UsablePoolList", "metadata": {}, "items": items})))
}

/// Returns the pools whose latest spec is in force. The stored templates of any other may be those that it had before,
/// by which `submit --once` would replay a result that is due to be made again.
async fn up_to_date(access: &Access) -> anyhow::Result<HashSet<Uuid>> {
    let pools = list::<VmPool>(Api::all(access.kube.clone()), Default::default()).await?;
    Ok(pools.iter().filter(|pool| pool.is_observed()).filter_map(uid).collect())
}
