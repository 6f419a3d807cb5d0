//! `usablepools` tells a namespace's users what they need to know of its pools, since they may have no right to read those.

use super::{Access, Answer, group_version, name};
use crate::store::slot_states::SlotState;
use crate::views::usable::UsablePool;
use axum::Json;
use axum::extract::{Path, State};
use serde_json::{Value, json};

pub async fn usable(State(access): State<Access>, Path(namespace): Path<String>) -> Answer<Json<Value>> {
    name(&namespace)?;
    let (pools, mut items) = (access.reader.pools_in_service().await?, Vec::new());
    for pool in pools.iter().filter(|pool| pool.namespaces.as_ref().is_none_or(|allowed| allowed.contains(&namespace)))
    {
        let runs = if pool.recipe.holds.is_some() { access.reader.slot_runs(&pool.name).await? } else { Vec::new() };
        let count = |state| runs.iter().filter(|run| run.state == state).map(|run| run.count).sum::<i32>();
        let mut item = json!(UsablePool {
            pool: pool.name.clone(),
            templates: pool.templates(),
            holds: pool.recipe.holds,
            held: count(SlotState::Held),
            slots: pool.range().size() - count(SlotState::Blocked),
        });
        item["metadata"] = json!({"name": pool.name, "namespace": namespace});
        items.push(item);
    }
    Ok(Json(json!({"apiVersion": group_version(), "kind": "UsablePoolList", "metadata": {}, "items": items})))
}
