//! Turns at writing to the file store, each of which takes up to 15 MiB of memory.
//!
//! A slow sender must delay neither evidence nor another namespace. So evidence has turns of its own, and nobody
//! waits for a turn that a sender can prolong: an upload that finds none free is received into a temporary file first.

use crate::bucket::{self, Chunks, Error};
use crate::sync::{Turn, lock};
use futures::TryStreamExt;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio_util::io::ReaderStream;

/// The most uploads that one namespace may have at once. This bounds the room that it takes in the temporary folder.
const PER_NAMESPACE: usize = 4;

pub struct Uploads {
    evidence: Arc<Semaphore>,
    streamed: Arc<Semaphore>,
    spooled: Arc<Semaphore>,
    namespaces: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Default for Uploads {
    fn default() -> Self {
        let [evidence, streamed, spooled] = [3, 3, 2].map(|turns| Arc::new(Semaphore::new(turns)));
        Self { evidence, streamed, spooled, namespaces: Mutex::default() }
    }
}

impl Uploads {
    pub async fn of_evidence(&self) -> Turn {
        Turn::at(&self.evidence).await
    }

    /// Waits for a turn for a user's upload. Returns the turn and the content, which may come from a temporary file.
    pub async fn of_user(&self, namespace: &str, chunks: Chunks, limit: u64) -> Result<(Turn, Chunks), Error> {
        let turn = Turn::at(&self.semaphore_of(namespace)).await;
        if let Ok(streamed) = self.streamed.clone().try_acquire_owned() {
            return Ok((turn.with(streamed), chunks));
        }
        let chunks = spool(chunks, limit).await?;
        Ok((turn.and_at(&self.spooled).await, chunks))
    }

    fn semaphore_of(&self, namespace: &str) -> Arc<Semaphore> {
        let mut namespaces = lock(&self.namespaces);
        namespaces.retain(|_, semaphore| Arc::strong_count(semaphore) > 1);
        namespaces.entry(namespace.into()).or_insert_with(|| Arc::new(Semaphore::new(PER_NAMESPACE))).clone()
    }
}

async fn spool(chunks: Chunks, limit: u64) -> Result<Chunks, Error> {
    let local = |error| Error::Unavailable(format!("the controller cannot write to its temporary folder: {error}"));
    let mut file = tokio::fs::File::from(tempfile::tempfile().map_err(local)?);
    let (mut chunks, mut bytes) = (bucket::with_deadlines(chunks), 0);
    while let Some(chunk) = chunks.try_next().await.map_err(Error::BrokenOff)? {
        bytes += chunk.len() as u64;
        if bytes > limit {
            return Err(Error::TooLarge(limit));
        }
        file.write_all(&chunk).await.map_err(local)?;
    }
    file.flush().await.map_err(local)?;
    file.rewind().await.map_err(local)?;
    Ok(Box::pin(ReaderStream::with_capacity(file, 256 << 10)))
}
