//! A leader's writes to Kubernetes: status and Events.

use super::cache::Kind;
use super::leadership::WriteDeadline;
use crate::api::{job::AnalysisJob, pool::VmPool};
use crate::kubernetes::{call, code};
use crate::model::reasons::Reason;
use crate::proxmox::Supervisor;
use crate::store::pools::Pool;
use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, Patch};
use kube::core::DeserializeGuard;
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde_json::json;
use std::sync::Arc;
use uuid::Uuid;

#[derive(Clone)]
pub struct Reporter {
    pub kube: kube::Client,
    pub write_deadline: Arc<WriteDeadline>,
}

impl Reporter {
    pub fn may_write(&self) -> Result<()> {
        ensure!(self.write_deadline.may_write(), "this controller is no longer the leader");
        Ok(())
    }

    pub fn pool_api(&self) -> Api<DeserializeGuard<VmPool>> {
        Api::all(self.kube.clone())
    }

    pub fn job_api(&self, namespace: &str) -> Api<DeserializeGuard<AnalysisJob>> {
        Api::namespaced(self.kube.clone(), namespace)
    }

    /// Replaces an object's status. Returns the object as written, or `None` if it is gone.
    pub async fn write_status<K: Kind>(
        &self,
        api: Api<DeserializeGuard<K>>,
        object: &DeserializeGuard<K>,
        status: &impl Serialize,
    ) -> Result<Option<DeserializeGuard<K>>> {
        self.may_write()?;
        // Without the test, the patch would land on a later object of the same name.
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": object.meta().uid},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::Json::<()>(serde_json::from_value(patch)?);
        match call(api.patch_status(&object.name_any(), &Default::default(), &patch)).await {
            Err(error) if code(&error) == Some(404) => Ok(None),
            written => written.map(Some),
        }
    }

    pub fn warn_of_pool(&self, pool: &Pool, reason: impl Reason, note: &str) {
        let meta = ObjectMeta { name: Some(pool.name.clone()), uid: Some(pool.uid.to_string()), ..Default::default() };
        self.warn::<VmPool>(&meta, reason.name(), note);
    }

    /// Logs what needs attention, and posts it as an Event.
    pub fn warn<K: Kind>(&self, about: &ObjectMeta, reason: &str, note: &str) {
        tracing::warn!(kind = %K::kind(&()), namespace = about.namespace, name = about.name, reason, "{note}");
        self.post::<K>("Warning", about, reason, note);
    }

    /// Logs what is only worth a record, and posts it as an Event.
    pub fn tell<K: Kind>(&self, about: &ObjectMeta, reason: &str, note: &str) {
        tracing::info!(kind = %K::kind(&()), namespace = about.namespace, name = about.name, reason, "{note}");
        self.post::<K>("Normal", about, reason, note);
    }

    /// Posts an Event in the background. A failure is only logged, since nothing depends on an Event.
    fn post<K: Kind>(&self, event_type: &str, about: &ObjectMeta, reason: &str, note: &str) {
        let regarding = ObjectReference {
            api_version: Some(K::api_version(&()).into()),
            kind: Some(K::kind(&()).into()),
            name: about.name.clone(),
            namespace: about.namespace.clone(),
            uid: about.uid.clone(),
            ..Default::default()
        };
        let event = Event {
            metadata: ObjectMeta { name: Some(format!("sandpool.{}", Uuid::new_v4())), ..Default::default() },
            event_time: Some(MicroTime(jiff::Timestamp::now())),
            type_: Some(event_type.into()),
            action: Some("Reconcile".into()),
            reason: Some(reason.into()),
            note: Some(note[..note.floor_char_boundary(1024)].into()),
            regarding: Some(regarding),
            reporting_controller: Some("sandpool.dev/controller".into()),
            reporting_instance: Some("leader".into()),
            ..Default::default()
        };
        // The Events of a cluster-scoped object live in `default`.
        let events = Api::namespaced(self.kube.clone(), about.namespace.as_deref().unwrap_or("default"));
        if self.write_deadline.may_write() {
            tokio::spawn(async move {
                if let Err(error) = call(events.create(&Default::default(), &event)).await {
                    tracing::debug!("cannot post an Event: {error}");
                }
            });
        }
    }
}
