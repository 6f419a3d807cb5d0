//! A cache of the objects of one kind, by uid. One that cannot be parsed is cached as its error, and stops no other.

use crate::kubernetes::{WATCH_SECONDS, uid};
use crate::sync::lock;
use futures::StreamExt;
use kube::core::DeserializeGuard;
use kube::{Api, Resource, ResourceExt};
use kube_runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;
use std::collections::hash_map::{Entry, HashMap};
use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::SetOnce;
use uuid::Uuid;

const RETRY: Duration = Duration::from_secs(1);
/// The size of a listing's page. It is small, since a page is in memory several times and a job can have a megabyte.
const PAGE: u32 = 50;

pub type Object<K> = Arc<DeserializeGuard<K>>;

pub trait Kind: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static> Kind for K {}

/// The form in which a cache has an object.
pub trait Form<K>: Clone {
    fn of(object: Object<K>) -> Self;
    fn object(&self) -> Option<Object<K>>;
    fn version(&self) -> i64;
}

impl<K: Kind> Form<K> for Object<K> {
    fn of(object: Self) -> Self {
        object
    }

    fn object(&self) -> Option<Self> {
        Some(self.clone())
    }

    fn version(&self) -> i64 {
        version(&**self)
    }
}

pub struct Cache<K, F = Object<K>> {
    objects: Mutex<HashMap<Uuid, F>>,
    listed: SetOnce<()>,
    /// The time at which the watch last failed or finished listing. It is `None` during a listing, which can take long.
    begun_at: Mutex<Option<Instant>>,
    kind: PhantomData<K>,
}

impl<K, F> Default for Cache<K, F> {
    fn default() -> Self {
        Self { objects: Mutex::default(), listed: SetOnce::new(), begun_at: Mutex::default(), kind: PhantomData }
    }
}

impl<K: Kind, F: Form<K>> Cache<K, F> {
    pub fn get(&self, uid: Uuid) -> Option<Object<K>> {
        lock(&self.objects).get(&uid)?.object()
    }

    pub fn cached(&self, uid: Uuid) -> Option<F> {
        lock(&self.objects).get(&uid).cloned()
    }

    pub fn all(&self) -> Vec<(Uuid, F)> {
        lock(&self.objects).iter().map(|(uid, object)| (*uid, object.clone())).collect()
    }

    pub fn is_listed(&self) -> bool {
        self.listed.initialized()
    }

    pub async fn listed(&self) {
        self.listed.wait().await;
    }

    /// Returns whether the watch works. A watch that recovers does not say so, so a retry must pass without an error.
    pub fn is_watching(&self) -> bool {
        self.is_watching_at(Instant::now())
    }

    fn is_watching_at(&self, now: Instant) -> bool {
        self.is_listed() && lock(&self.begun_at).is_some_and(|at| now > at + RETRY * 2)
    }

    /// Takes in the reply to a write, so that the next pass sees it. Returns whether more than the status has changed.
    pub fn written(&self, object: DeserializeGuard<K>) -> bool {
        let mut objects = lock(&self.objects);
        // The object may have been deleted since.
        let known = uid(&object).and_then(|uid| objects.get_mut(&uid));
        known.is_some_and(|known| replace(known, slim(object)))
    }

    /// Keeps the cache up to date for ever, and reports the objects that appear, change or go.
    pub async fn follow(&self, api: Api<DeserializeGuard<K>>, changed: impl Fn(Vec<(Uuid, F)>)) {
        let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE);
        let mut events = watcher::watcher(api, config).boxed();
        let mut listing = HashMap::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init | Event::InitApply(_)) => *lock(&self.begun_at) = None,
                Ok(Event::InitDone) | Err(_) => *lock(&self.begun_at) = Some(Instant::now()),
                Ok(Event::Apply(_) | Event::Delete(_)) => {}
            }
            match event {
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(object)) => listing.extend(uid(&object).map(|uid| (uid, F::of(slim(object))))),
                Ok(Event::InitDone) => {
                    let mut concerned = std::mem::replace(&mut *lock(&self.objects), listing.clone());
                    concerned.extend(std::mem::take(&mut listing));
                    changed(concerned.into_iter().collect());
                    let _ = self.listed.set(());
                }
                Ok(Event::Apply(object)) => {
                    if let Some(news) = self.apply(slim(object)) {
                        changed(vec![news]);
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

    /// Caches an object from the watch. Returns the object if it is new, or if more than its status has changed.
    fn apply(&self, object: Object<K>) -> Option<(Uuid, F)> {
        let uid = uid(&*object)?;
        match lock(&self.objects).entry(uid) {
            Entry::Occupied(mut known) => replace(known.get_mut(), object).then(|| (uid, known.get().clone())),
            Entry::Vacant(place) => Some((uid, place.insert(F::of(object)).clone())),
        }
    }
}

/// Returns an object's resource version, which rises with each write and across the objects of a kind.
pub fn version(object: &impl Resource) -> i64 {
    object.meta().resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or_default()
}

/// Replaces `known` if `object` is newer. Returns whether that changed more than the status.
fn replace<K: Kind>(known: &mut impl Form<K>, object: Object<K>) -> bool {
    if version(&*object) <= known.version() {
        return false;
    }
    let is_alike = |known: Object<K>| {
        let (old, new) = (known.meta(), object.meta());
        (old.generation, &old.annotations, &old.labels, &old.finalizers, known.0.is_ok())
            == (new.generation, &new.annotations, &new.labels, &new.finalizers, object.0.is_ok())
    };
    let is_news = !known.object().is_some_and(is_alike);
    *known = Form::of(object);
    is_news
}

/// Drops the managed fields and the last applied configuration, which would more than double an object's memory.
fn slim<K: Kind>(mut object: DeserializeGuard<K>) -> Object<K> {
    object.meta_mut().managed_fields = None;
    if object.meta().annotations.is_some() {
        object.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    Arc::new(object)
}

#[cfg(test)]
mod tests {
    use super::*;
    use axum::body::Body;
    use axum::http::Response;
    use k8s_openapi::api::core::v1::Namespace;
    use tokio::sync::Notify;

    #[tokio::test]
    async fn a_cache_that_lists_again_is_not_watching_however_long_that_takes() {
        let mut replies = [
            r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#,
            concat!(r#"{"type": "ERROR", "object": {"code": 410, "reason": "Expired", "message": "too old"}}"#, "\n"),
        ]
        .into_iter();
        let (cache, asked_again) = (Cache::<Namespace>::default(), Arc::new(Notify::new()));
        let signal = asked_again.clone();
        let server = tower::service_fn(move |_| {
            let (reply, signal) = (replies.next(), signal.clone());
            async move {
                let Some(reply) = reply else {
                    signal.notify_one();
                    return std::future::pending().await;
                };
                Ok::<_, std::convert::Infallible>(Response::new(Body::from(reply)))
            }
        });
        tokio::select! {
            () = cache.follow(Api::all(kube::Client::new(server, "default")), drop) => {}
            () = asked_again.notified() => {}
        }
        assert!(cache.is_listed() && !cache.is_watching_at(Instant::now() + Duration::from_secs(60)));
    }
}
