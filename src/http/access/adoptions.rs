//! `adoptions/NAMESPACE`. It is outside the namespace, so that no right within one lets a tenant take another's files.

use super::{Access, Answer, Refusal, is_dry_run, name, unavailable};
use crate::store::namespaces::Inheritance;
use axum::Json;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;

pub async fn adopt(
    State(access): State<Access>,
    Path(namespace): Path<String>,
    query: RawQuery,
) -> Answer<Json<Inheritance>> {
    let adopted = access.namespaces.adopt(name(&namespace)?, is_dry_run(&query)?).await.map_err(unavailable)?;
    adopted.map(Json).ok_or(Refusal(StatusCode::CONFLICT, crate::namespaces::absent(&namespace)))
}
