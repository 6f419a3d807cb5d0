//! The webhook that decides what one object alone cannot: that pools keep out of each other's way.

use crate::api::pool::{VmPool, VmPoolSpec};
use crate::kubernetes::{call, uid};
use crate::model::lints;
use crate::model::ranges::Claim;
use crate::store::reservations::{Admissions, Reservation};
use anyhow::{Context, Result};
use axum::extract::State;
use axum::{Json, Router, routing::post};
use kube::api::{ApiResource, DynamicObject};
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use kube::{Api, ResourceExt};
use serde::Deserialize;
use std::time::Duration;

#[derive(Clone)]
pub struct Webhook {
    pub kube: kube::Client,
    pub admissions: Admissions,
}

impl Webhook {
    pub fn routes(self) -> Router {
        Router::new().route("/validate/vmpool", post(validate)).with_state(self)
    }

    /// Returns every fault of the request. If there is none, the pool's range is reserved until the API server stores it.
    async fn faults(&self, request: &AdmissionRequest<DynamicObject>) -> Result<Vec<String>> {
        let Some(object) = &request.object else { return Ok(Vec::new()) };
        let claim = match claim_of(object) {
            Ok(claim) => claim,
            Err(error) => return Ok(vec![format!("spec: {error}")]),
        };
        // An unchanged claim needs no check, so a pool can be paused or scaled while the database is down.
        let old = request.old_object.as_ref().and_then(|old| claim_of(old).ok());
        if old.as_ref() == Some(&claim) {
            return Ok(Vec::new());
        }

        // Reservations are read first: one that is dropped later belongs to a pool that the list then has.
        let mut admission = self.admissions.begin().await?;
        let pending = admission.pending::<Claim>().await?;
        let pools = Api::<DynamicObject>::all_with(self.kube.clone(), &ApiResource::erase::<VmPool>(&()));
        // PostgreSQL ends a transaction that is idle for 5 s, and with it the lock.
        let live = tokio::time::timeout(Duration::from_secs(4), call(pools.list(&Default::default()))).await;
        let live = live.context("listing the pools took too long")??.items;

        let stored: Vec<_> = live.iter().filter_map(|pool| Some((uid(pool)?, pool.metadata.generation?))).collect();
        let superseded =
            |r: &Reservation<Claim>| stored.iter().any(|&(uid, at)| uid == r.pool_uid && at >= r.generation);
        let staying = live.iter().filter(|pool| pool.metadata.deletion_timestamp.is_none());
        let mut others: Vec<Claim> = staying.filter_map(|pool| claim_of(pool).ok()).collect();
        // A taken name gets no reservation, which would outlast the API server's answer of "already exists".
        let name_taken = request.old_object.is_none() && others.iter().any(|other| other.pool == claim.pool);
        others.extend(pending.into_iter().filter(|r| !superseded(r)).map(|r| r.claim));
        others.retain(|other| other.pool != claim.pool);

        let faults = claim.faults(old.map(|old| old.range), &others);
        if faults.is_empty() && !request.dry_run && !name_taken {
            let pool_uid = uid(object).context("the pool has no uid")?;
            let generation = object.metadata.generation.unwrap_or(1);
            admission.reserve(&Reservation { pool_uid, generation, claim }, &stored).await?;
        }
        Ok(faults)
    }
}

fn claim_of(pool: &DynamicObject) -> serde_json::Result<Claim> {
    Ok(Claim::of(&pool.name_any(), &VmPoolSpec::deserialize(&pool.data["spec"])?))
}

async fn validate(
    State(webhook): State<Webhook>,
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let Ok::<AdmissionRequest<_>, _>(request) = review.try_into() else {
        return Json(AdmissionResponse::invalid("no request").into_review());
    };
    let mut response = AdmissionResponse::from(&request);
    let spec = request.object.as_ref().and_then(|pool| VmPoolSpec::deserialize(&pool.data["spec"]).ok());
    response.warnings = spec.map(|spec| lints::of_pool(&request.name, &spec));
    let response = match webhook.faults(&request).await {
        Ok(faults) if faults.is_empty() => response,
        Ok(faults) => response.deny(faults.join("; ")),
        Err(error) => {
            tracing::warn!(pool = request.name, "cannot check a pool's range: {error:#}");
            response.deny(format!("sandpool cannot check the range just now; try again ({error:#})"))
        }
    };
    Json(response.into_review())
}
