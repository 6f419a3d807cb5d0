//! A cache of answers that many tasks ask for at about the same time, and that only one of them fetches.

use super::lock;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// An answer that nobody has asked for in this long is dropped.
const MAX_IDLE: Duration = Duration::from_secs(7200);

/// An answer, and when its fetching began.
type Entry<V> = Arc<tokio::sync::Mutex<Option<(Instant, V)>>>;

pub struct Recent<K, V>(Mutex<HashMap<K, (Instant, Entry<V>)>>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Recent<K, V> {
    /// Returns an answer whose fetch began at `since` or later. With no `since`, it is fetched for this caller alone.
    pub async fn get(&self, key: K, since: Option<Instant>, fetch: impl Future<Output = V>) -> V {
        let Some(since) = since else { return fetch.await };
        let entry = self.entry(key);
        let mut known = entry.lock().await;
        match known.as_ref().filter(|(at, _)| *at >= since) {
            Some((_, answer)) => answer.clone(),
            None => known.insert((Instant::now(), fetch.await)).1.clone(),
        }
    }

    fn entry(&self, key: K) -> Entry<V> {
        let mut entries = lock(&self.0);
        if !entries.contains_key(&key) {
            entries.retain(|_, (used_at, _)| used_at.elapsed() < MAX_IDLE);
        }
        let (used_at, entry) = entries.entry(key).or_insert_with(|| (Instant::now(), Entry::default()));
        *used_at = Instant::now();
        entry.clone()
    }
}
