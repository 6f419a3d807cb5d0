//! What the loops share during one term of leadership, and how they wake each other.

use super::cache::{Cache, Kind};
use super::connections::Connections;
use super::leadership::Mandate;
use super::queue::Queue;
use super::{Controller, lock};
use crate::api::{job::AnalysisJob, pool::VmPool};
use crate::fleet::budget::Budget;
use crate::fleet::health::Health;
use crate::kubernetes::{call, code};
use crate::proxmox::Supervisor;
use crate::store::slots::Discard;
use crate::store::{Ended, Store, leader::Term, pools::Pool};
use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Namespace, ObjectReference};
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, Patch};
use kube::core::DeserializeGuard;
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde_json::json;
use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use uuid::Uuid;

pub struct Context {
    pub controller: Controller,
    pub installation: Uuid,
    pub store: Store,
    pub proxmox: Connections,
    pub budget: Budget,
    pub health: Health,
    mandate: Arc<Mandate>,
    pub pools: Cache<VmPool>,
    pub jobs: Cache<AnalysisJob>,
    pub namespaces: Cache<Namespace>,
    pub pool_queue: Queue<Uuid>,
    pub survey_queue: Queue<Uuid>,
    pub job_queue: Queue<Uuid>,
    pub vm_queue: Queue<i32>,
    /// Whether the API server answered the last probe.
    pub api_answers: AtomicBool,
    /// Settled slots that the driver is to compare with Proxmox all the same.
    suspects: Mutex<HashSet<i32>>,
}

impl Context {
    pub fn new(controller: Controller, term: Term, mandate: Arc<Mandate>) -> Self {
        let resync = controller.resync;
        Self {
            installation: term.installation,
            store: controller.database.leader_store(term),
            proxmox: Connections::new(&controller, mandate.clone()),
            budget: Budget::default(),
            health: Health::new(resync),
            mandate,
            pools: Cache::new(),
            jobs: Cache::new(),
            namespaces: Cache::new(),
            pool_queue: Queue::new(resync),
            survey_queue: Queue::new(resync),
            job_queue: Queue::new(resync),
            vm_queue: Queue::new(resync * 3),
            api_answers: AtomicBool::new(true),
            suspects: Mutex::default(),
            controller,
        }
    }

    /// Serves a pool's queue as far as its slots go, or until the job that asks has had its turn.
    pub async fn grant(&self, pool: &str, asking: Option<Uuid>) -> Result<()> {
        while let Some(grant) = self.store.grant(pool).await? {
            if let Some(vmid) = grant.vmid.filter(|_| !grant.warm) {
                self.vm_queue.wake(vmid);
            }
            if asking == Some(grant.job_uid) {
                break;
            }
            self.job_queue.wake(grant.job_uid);
        }
        Ok(())
    }

    pub fn wake_pool_named(&self, name: &str) {
        let named = self.pools.all().into_iter().filter(|(_, pool)| pool.meta().name.as_deref() == Some(name));
        named.for_each(|(uid, _)| self.pool_queue.wake(uid));
    }

    pub fn wake_pools(&self) {
        self.pools.all().into_iter().for_each(|(uid, _)| self.pool_queue.wake(uid));
    }

    pub fn leases_ended(&self, leases: impl IntoIterator<Item = Ended>) {
        for Ended { pool_uid, pool, vmid, job_uid, reason } in leases {
            tracing::debug!(pool, vmid, reason, "lease ended");
            if self.pools.get(pool_uid).is_some_and(|known| known.name_any() == pool) {
                self.controller.metrics.lease_ended(&pool, &reason);
            }
            self.vm_queue.wake(vmid);
            self.pool_queue.wake(pool_uid);
            job_uid.into_iter().for_each(|uid| self.job_queue.wake(uid));
        }
    }

    /// Gives up on the VM with this token, and tells everyone whom that concerns.
    pub async fn discard(&self, pool: &Pool, vmid: i32, token: Option<Uuid>, why: &Discard) -> Result<()> {
        if why.spends {
            self.store.back_off(pool.uid, &why.message).await?;
        }
        self.leases_ended(self.store.discard(vmid, token, why).await?);
        match why.blocks.or(why.adopts.as_ref().map(|_| "LeakedVm")) {
            Some(reason) => self.warn_of_pool(pool, reason, &why.message),
            None => tracing::info!(pool = pool.name, vmid, "giving up on a VM: {}", why.message),
        }
        self.pool_queue.wake(pool.uid);
        Ok(())
    }

    pub fn suspect(&self, vmid: i32) {
        lock(&self.suspects).insert(vmid);
        self.vm_queue.wake(vmid);
    }

    pub fn take_suspicion(&self, vmid: i32) -> bool {
        lock(&self.suspects).remove(&vmid)
    }

    pub fn may_write(&self) -> Result<()> {
        ensure!(self.mandate.may_write(), "this controller is no longer the leader");
        Ok(())
    }

    pub fn pool_api(&self) -> Api<DeserializeGuard<VmPool>> {
        Api::all(self.controller.kube.clone())
    }

    pub fn job_api(&self, namespace: &str) -> Api<DeserializeGuard<AnalysisJob>> {
        Api::namespaced(self.controller.kube.clone(), namespace)
    }

    /// Returns the object as written, or nothing if it is gone.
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

    pub fn warn_of_pool(&self, pool: &Pool, reason: &str, note: &str) {
        let meta = ObjectMeta { name: Some(pool.name.clone()), uid: Some(pool.uid.to_string()), ..Default::default() };
        self.warn::<VmPool>(&meta, reason, note);
    }

    /// Logs what needs attention, and posts it as an Event if it can: nothing depends on one.
    pub fn warn<K: Kind>(&self, about: &ObjectMeta, reason: &str, note: &str) {
        let name = about.name.as_deref().unwrap_or_default();
        tracing::warn!(kind = %K::kind(&()), namespace = about.namespace, name, reason, "{note}");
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
            type_: Some("Warning".into()),
            action: Some("Reconcile".into()),
            reason: Some(reason.into()),
            note: Some(note[..note.floor_char_boundary(1024)].into()),
            regarding: Some(regarding),
            reporting_controller: Some("sandpool.dev/controller".into()),
            reporting_instance: Some("leader".into()),
            ..Default::default()
        };
        // The Events of a cluster-scoped object live in `default`.
        let events = Api::namespaced(self.controller.kube.clone(), about.namespace.as_deref().unwrap_or("default"));
        if self.mandate.may_write() {
            tokio::spawn(async move {
                if let Err(error) = call(events.create(&Default::default(), &event)).await {
                    tracing::debug!("cannot post an Event: {error}");
                }
            });
        }
    }
}
