//! `adoptions/NAMESPACE`. It is outside the namespace, so that no right within one lets a tenant take another's files.

use super::{Access, Answer, Refusal, name, parse, unavailable};
use crate::store::namespaces::Inheritance;
use axum::Json;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Options {
    dry_run: Option<String>,
}

pub async fn adopt(
    State(access): State<Access>,
    Path(namespace): Path<String>,
    query: RawQuery,
) -> Answer<Json<Inheritance>> {
    let Options { dry_run } = parse(&query)?;
    let adopted = access.namespaces.adopt(name(&namespace)?, dry_run.is_some()).await.map_err(unavailable)?;
    adopted.map(Json).ok_or(Refusal(StatusCode::CONFLICT, crate::namespaces::absent(&namespace)))
}
