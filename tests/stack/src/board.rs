//! The status of many jobs, from one watch, so that waiting for them puts no load on the API server.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use kube::api::{Api, DynamicObject, ResourceExt};
use kube::runtime::watcher::{self, Event};
use serde_json::Value;
use tokio::sync::watch::Sender;
use tokio::task::JoinHandle;

use crate::manifests::Manifest;
use crate::process::lock;

/// The latest status of each job in one namespace. A job that is deleted keeps its last status.
pub struct Board {
    statuses: Arc<Mutex<HashMap<String, Sender<Value>>>>,
    watch: JoinHandle<()>,
}

impl Board {
    pub fn of(jobs: Api<DynamicObject>) -> Self {
        let statuses = Arc::<Mutex<HashMap<String, Sender<Value>>>>::default();
        let (mut events, shared) = (watcher::watcher(jobs, Default::default()).boxed(), statuses.clone());
        let watch = tokio::spawn(async move {
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Apply(mut job) | Event::InitApply(mut job)) => {
                        let status = job.data["status"].take();
                        lock(&shared).entry(job.name_any()).or_default().send_replace(status);
                    }
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
                }
            }
        });
        Self { statuses, watch }
    }

    /// Returns the job's latest status, or null if the job has not been seen.
    pub fn status(&self, job: &str) -> Value {
        lock(&self.statuses).get(job).map(|status| status.borrow().clone()).unwrap_or_default()
    }

    /// Waits, with no deadline, until the job has a status that is wanted, and returns that status.
    pub async fn until(&self, job: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let mut status = lock(&self.statuses).entry(job.into()).or_default().subscribe();
        status.wait_for(wanted).await.expect("the job was forgotten while it was waited for").clone()
    }

    pub async fn finished(&self, job: &str) -> Value {
        self.until(job, |status| status.holds("Finished").is_some()).await
    }

    pub fn forget(&self, job: &str) {
        lock(&self.statuses).remove(job);
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.watch.abort();
    }
}
