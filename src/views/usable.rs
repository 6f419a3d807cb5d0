//! What a user who is bound to one namespace may know of a pool.

use crate::api::containment::Holds;
use crate::api::pool::{TemplateBuild, VmPool};
use crate::kubernetes::access::Access;
use anyhow::Result;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct UsablePool {
    pub pool: String,
    pub templates: Vec<TemplateBuild>,
    pub holds: Option<Holds>,
    pub held: i32,
    /// The slots that are in service.
    pub slots: i32,
}

impl UsablePool {
    pub fn of(pool: &VmPool) -> Self {
        let status = pool.status.clone().unwrap_or_default();
        let slots = pool.spec.vmids().size() - status.blocked;
        Self { pool: pool.name_any(), templates: status.templates, holds: pool.spec.holds, held: status.held, slots }
    }
}

pub async fn pools(access: &Access, namespace: &str) -> Result<Vec<UsablePool>> {
    access.list(&format!("/namespaces/{namespace}/usablepools"), &()).await
}
