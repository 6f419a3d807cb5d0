//! Turns at writing to the file store, each of which takes up to 15 MiB of memory.
//!
//! A slow sender must hold up neither evidence nor another namespace. So evidence has turns of its own, and nobody
//! waits for a turn that a sender can keep: an upload that finds none free is received into a temporary file first.

use crate::bucket::{self, Chunks, Error};
use crate::sync::{Turn, lock};
use futures::TryStreamExt;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio_util::io::ReaderStream;

/// This bounds the room that one namespace takes in the temporary folder.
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

    /// Also returns where the content is to be read from now.
    pub async fn of_user(&self, namespace: &str, chunks: Chunks, limit: u64) -> Result<(Turn, Chunks), Error> {
        let share = Turn::at(&self.share_of(namespace)).await;
        if let Ok(streamed) = self.streamed.clone().try_acquire_owned() {
            return Ok((share.with(streamed), chunks));
        }
        let chunks = spool(chunks, limit).await?;
        Ok((share.and_at(&self.spooled).await, chunks))
    }

    fn share_of(&self, namespace: &str) -> Arc<Semaphore> {
        let mut namespaces = lock(&self.namespaces);
        namespaces.retain(|_, share| Arc::strong_count(share) > 1);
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
