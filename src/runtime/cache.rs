//! The objects of one kind, by uid. One that cannot be parsed is kept as its error, and stops no other.

use crate::api::{job::AnalysisJob, pool::VmPool};
use crate::kubernetes::{WATCH_SECONDS, uid};
use crate::sync::lock;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::core::DeserializeGuard;
use kube::{Api, Resource, ResourceExt};
use kube_runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::SetOnce;
use uuid::Uuid;

const RETRY: Duration = Duration::from_secs(1);

pub type Object<K> = Arc<DeserializeGuard<K>>;

pub trait Kind: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static> Kind for K {}

/// All that a leader watches.
pub struct Objects {
    pub pools: Cache<VmPool>,
    pub jobs: Cache<AnalysisJob>,
    pub namespaces: Cache<Namespace>,
}

impl Default for Objects {
    fn default() -> Self {
        Self { pools: Cache::new(), jobs: Cache::new(), namespaces: Cache::new() }
    }
}

pub struct Cache<K> {
    objects: Mutex<HashMap<Uuid, Object<K>>>,
    listed: SetOnce<()>,
    /// When the watch last failed or was last listing.
    broken_at: Mutex<Option<Instant>>,
}

impl<K: Kind> Cache<K> {
    pub fn new() -> Self {
        Self { objects: Mutex::default(), listed: SetOnce::new(), broken_at: Mutex::default() }
    }

    pub fn get(&self, uid: Uuid) -> Option<Object<K>> {
        lock(&self.objects).get(&uid).cloned()
    }

    pub fn all(&self) -> Vec<(Uuid, Object<K>)> {
        lock(&self.objects).iter().map(|(uid, object)| (*uid, object.clone())).collect()
    }

    pub fn is_listed(&self) -> bool {
        self.listed.initialized()
    }

    pub async fn listed(&self) {
        self.listed.wait().await;
    }

    /// A watch that works again does not say so, so this waits for a retry to pass without an error.
    pub fn is_watching(&self) -> bool {
        self.is_listed() && lock(&self.broken_at).is_none_or(|at| at.elapsed() > RETRY * 2)
    }

    /// Takes in the reply to a write, so that the next reconcile sees it. True if it also brought news.
    pub fn written(&self, object: DeserializeGuard<K>) -> bool {
        let mut objects = lock(&self.objects);
        // The object may have been deleted since.
        let known = uid(&object).and_then(|uid| objects.get_mut(&uid));
        known.is_some_and(|known| replace(known, slim(object)))
    }

    /// Keeps the cache up to date for ever, and reports the objects that appear, change or go.
    pub async fn follow(&self, api: Api<DeserializeGuard<K>>, changed: impl Fn(Vec<(Uuid, Object<K>)>)) {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        let mut events = watcher::watcher(api, config).boxed();
        let mut listing = HashMap::new();
        while let Some(event) = events.next().await {
            if !matches!(event, Ok(Event::Apply(_) | Event::Delete(_))) {
                *lock(&self.broken_at) = Some(Instant::now());
            }
            match event {
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(object)) => listing.extend(uid(&object).map(|uid| (uid, slim(object)))),
                Ok(Event::InitDone) => {
                    let mut concerned = std::mem::replace(&mut *lock(&self.objects), listing.clone());
                    concerned.extend(std::mem::take(&mut listing));
                    changed(concerned.into_iter().collect());
                    let _ = self.listed.set(());
                }
                Ok(Event::Apply(object)) => {
                    let Some(uid) = uid(&object) else { continue };
                    let (object, mut news) = (slim(object), true);
                    let mut objects = lock(&self.objects);
                    objects
                        .entry(uid)
                        .and_modify(|known| news = replace(known, object.clone()))
                        .or_insert(object.clone());
                    drop(objects);
                    if news {
                        changed(vec![(uid, object)]);
                    }
                }
                Ok(Event::Delete(object)) => {
                    let gone = uid(&object).and_then(|uid| lock(&self.objects).remove_entry(&uid));
                    changed(gone.into_iter().collect());
                }
                Err(error) => {
                    tracing::warn!("cannot watch {}: {error}", K::plural(&()));
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }
}

/// Rises with each write to an object, and across the objects of a kind.
pub fn version(object: &impl Resource) -> i64 {
    object.meta().resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or_default()
}

/// Keeps the later of the two. True if that changed more than the status.
fn replace<K: Kind>(known: &mut Object<K>, object: Object<K>) -> bool {
    if version(&*object) < version(&**known) {
        return false;
    }
    let (old, new) = (known.meta(), object.meta());
    let news = (old.generation, &old.annotations, &old.labels, &old.finalizers, known.0.is_ok())
        != (new.generation, &new.annotations, &new.labels, &new.finalizers, object.0.is_ok());
    *known = object;
    news
}

/// These two would more than double the memory that an object takes.
fn slim<K: Kind>(mut object: DeserializeGuard<K>) -> Object<K> {
    object.meta_mut().managed_fields = None;
    if object.meta().annotations.is_some() {
        object.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    Arc::new(object)
}
