//! Reading the history of leases through the access API.

use super::fleet::LiveLease;
use crate::kubernetes::{access::Access, code};
use crate::store::history::{Filter, Record};
use anyhow::Result;
use hyper::Method;
use kube::core::ListMeta;
use serde::Deserialize;
use serde_json::json;

/// Returns the latest `limit` records that match the filter.
pub async fn records(access: &Access, filter: &Filter, limit: usize) -> Result<Vec<Record>> {
    #[derive(Deserialize)]
    struct Page {
        metadata: ListMeta,
        items: Vec<Record>,
    }
    let scope = filter.namespace.as_ref().map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    let (mut records, mut query) = (Vec::new(), json!(filter));
    query.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    while records.len() < limit {
        query["limit"] = json!((limit - records.len()).min(1000));
        let page: Page = match access.ask(Method::GET, &format!("{scope}/leaserecords"), &query).await {
            Err(error) if code(&error) == Some(403) => {
                return Err(error.context("name a namespace that you may read, with -n"));
            }
            Err(error) if code(&error) == Some(404) => {
                return Err(error.context("give --database-url, or install the access API"));
            }
            page => page?,
        };
        records.extend(page.items);
        let Some(next) = page.metadata.continue_.filter(|token| !token.is_empty()) else { break };
        query["continue"] = next.into();
    }
    Ok(records)
}

/// Returns the live leases that were taken through SQL. They are in no namespace, so a view of one namespace has none.
/// The list is also empty if the access API is absent or forbidden, since callers can do without these leases.
pub async fn leases_through_sql(access: &Access, namespace: Option<&str>, pool: Option<&str>) -> Vec<LiveLease> {
    let filter = Filter { pool: pool.map(Into::into), live: true, ..Filter::default() };
    let live = if namespace.is_some() { Ok(Vec::new()) } else { records(access, &filter, usize::MAX).await };
    live.into_iter().flatten().filter_map(LiveLease::through_sql).collect()
}
