//! The file store. Each namespace's files have their content in a bucket, and their catalogue in the database.
//!
//! A file's row is written before its content and removed after it, so no content is ever forgotten.

mod right_of_way;
mod uploads;

use crate::bucket::{self, Bucket, Chunks};
use crate::store;
use crate::store::files::{Catalogue, Write};
use crate::store::phases::StageRow;
use crate::sync::Turn;
use right_of_way::RightOfWay;
use std::ops::Range;
use std::sync::Arc;
use uploads::Uploads;
use uuid::Uuid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the controller has no file store; set the chart's files.s3 or files.volume, or --files-url")]
    NotConfigured,
    #[error("the file is being removed; try again in a moment")]
    BeingRemoved,
    #[error("the file was erased while it was being sent, and has not been stored")]
    Erased,
    #[error(transparent)]
    Store(#[from] bucket::Error),
    #[error(transparent)]
    Database(#[from] store::Error),
}

#[derive(Clone)]
pub struct FileStore {
    pub bucket: Option<Bucket>,
    pub max_bytes: u64,
    pub right_of_way: RightOfWay,
    catalogue: Catalogue,
    uploads: Arc<Uploads>,
}

impl FileStore {
    pub fn new(bucket: Option<Bucket>, catalogue: Catalogue, max_bytes: u64) -> Self {
        Self { bucket, max_bytes, right_of_way: RightOfWay::default(), catalogue, uploads: Arc::default() }
    }

    fn bucket(&self) -> Result<&Bucket, Error> {
        self.bucket.as_ref().ok_or(Error::NotConfigured)
    }

    /// Stores a user's file, which may come at any pace.
    pub async fn upload(&self, namespace: &str, sha256: &str, chunks: Chunks) -> Result<u64, Error> {
        self.bucket()?;
        // The write begins before it waits for a turn, so that an erasure in that time takes it back too.
        let write = self.begin_write(namespace, sha256, None).await?;
        let (turn, chunks) = self.uploads.of_user(namespace, chunks, self.max_bytes).await?;
        self.put(namespace, sha256, write, chunks, turn).await
    }

    /// Stores content that the controller has at hand, such as a stage's output.
    pub async fn put_evidence(&self, of: &StageRow, sha256: &str, chunks: Chunks) -> Result<u64, Error> {
        self.bucket()?;
        let turn = self.uploads.of_evidence().await;
        let write = self.begin_write(&of.namespace, sha256, Some(of.job_uid)).await?;
        match self.put(&of.namespace, sha256, write, chunks, turn).await {
            Err(Error::Erased) => Err(Error::BeingRemoved),
            stored => stored,
        }
    }

    pub async fn put_bytes(&self, of: &StageRow, content: Vec<u8>) -> Result<String, Error> {
        let sha256 = crate::model::digest::sha256(&content);
        self.put_evidence(of, &sha256, Box::pin(futures::stream::iter([Ok(content.into())]))).await?;
        Ok(sha256)
    }

    async fn begin_write(&self, namespace: &str, sha256: &str, job: Option<Uuid>) -> Result<Write, Error> {
        self.catalogue.begin_write(namespace, sha256, job).await?.ok_or(Error::BeingRemoved)
    }

    async fn put(&self, namespace: &str, sha256: &str, write: Write, chunks: Chunks, turn: Turn) -> Result<u64, Error> {
        let (this, namespace, sha256) = (self.clone(), namespace.to_owned(), sha256.to_owned());
        // The write has a task of its own, so that it cleans up after itself even if the caller goes away.
        let put = tokio::spawn(async move {
            let (bucket, _turn) = (this.bucket()?, turn);
            let bytes = match bucket.put(&namespace, &sha256, chunks, this.max_bytes).await {
                Err(bucket::Error::Missing) => return Err(Error::Erased),
                written => written?,
            };
            if this.catalogue.end_write(&namespace, &sha256, write, bytes).await? {
                return Ok(bytes);
            }
            this.erase(&namespace, &sha256).await?;
            Err(Error::Erased)
        });
        put.await.map_err(|error| bucket::Error::Unavailable(error.to_string()))?
    }

    /// Returns a file's size. One that is erased, or is an earlier namespace's of the same name, counts as missing. Every read begins here.
    pub async fn size(&self, namespace: &str, sha256: &str) -> Result<u64, Error> {
        let bytes = self.bucket()?.size(namespace, sha256).await?;
        if self.catalogue.is_hidden(namespace, sha256).await? {
            return Err(bucket::Error::Missing.into());
        }
        Ok(bytes)
    }

    /// Returns the size of a file that someone is about to use, and protects the file from removal for another day.
    pub async fn reserve(&self, namespace: &str, sha256: &str) -> Result<u64, Error> {
        self.bucket()?;
        // The catalogue is asked first, since a bucket may cache the absence of a file that is about to be uploaded.
        if !self.catalogue.has(namespace, sha256).await? {
            return Err(bucket::Error::Missing.into());
        }
        let bytes = self.size(namespace, sha256).await?;
        self.catalogue.touch(namespace, sha256).await?.then_some(bytes).ok_or(bucket::Error::Missing.into())
    }

    pub async fn read(&self, namespace: &str, sha256: &str, range: Range<u64>) -> Result<Chunks, Error> {
        Ok(self.bucket()?.read(namespace, sha256, range).await?)
    }

    /// Deletes the content of a file that the catalogue has marked as erased.
    pub async fn erase(&self, namespace: &str, sha256: &str) -> Result<(), Error> {
        if let Some(bucket) = &self.bucket {
            bucket.erase(namespace, sha256).await?;
        }
        Ok(self.catalogue.erased(namespace, sha256).await?)
    }

    /// Removes a file that is unused, or whose content has turned out to be gone or corrupt.
    pub async fn remove(&self, namespace: &str, sha256: &str) -> Result<(), Error> {
        self.bucket()?.delete(namespace, sha256).await?;
        Ok(self.catalogue.forget(namespace, sha256).await?)
    }
}
