//! The file store's content: a folder or an S3 bucket. A file is at `NAMESPACE/SHA256`, whole or not at all.

mod folder;

use crate::model::digest::Digest;
use bytes::Bytes;
use futures::stream::{BoxStream, Stream, StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientConfigKey, GetOptions, GetResult, GetResultPayload, ObjectStore, ObjectStoreExt, RetryConfig,
};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

/// The deadline for each call, and for each piece of a stream.
const DEADLINE: Duration = Duration::from_secs(60);
/// The size of an upload's parts, which is the least that S3 allows. An upload has three parts in memory.
const PART_BYTES: usize = 5 << 20;
const READ_BYTES: usize = 256 << 10;

/// The advice after a 403. Without `s3:ListBucket`, Amazon S3 answers 403 for a key that is not there.
const IF_FORBIDDEN: &str = "check its key and secret, which need s3:GetObject, s3:PutObject, s3:DeleteObject, \
    s3:AbortMultipartUpload and s3:ListBucket";

pub type Chunks = BoxStream<'static, io::Result<Bytes>>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no such file; upload it with sandpool upload")]
    Missing,
    #[error("the file is larger than the limit of {0} bytes; raise --max-file-bytes, or the chart's files.maxBytes")]
    TooLarge(u64),
    #[error("the content has the SHA-256 {0}, which is not the one that names it; nothing was stored")]
    WrongHash(String),
    #[error("the upload broke off ({0}); nothing was stored")]
    BrokenOff(io::Error),
    #[error("the file store cannot be used just now: {0}")]
    Unavailable(String),
}

fn unavailable(why: impl std::fmt::Display) -> Error {
    Error::Unavailable(why.to_string())
}

async fn call<T>(request: impl Future<Output = object_store::Result<T>>) -> Result<T, Error> {
    match timeout(DEADLINE, request).await {
        Ok(Err(object_store::Error::NotFound { .. })) => Err(Error::Missing),
        Ok(Err(error @ object_store::Error::PermissionDenied { .. })) => {
            Err(unavailable(format!("{error}; {IF_FORBIDDEN}")))
        }
        Ok(answer) => answer.map_err(unavailable),
        Err(_) => Err(unavailable("it did not answer in time")),
    }
}

#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    folder: Option<PathBuf>,
}

fn path(namespace: &str, sha256: &str) -> Path {
    Path::from_iter([namespace, sha256])
}

impl Bucket {
    /// Opens the folder or bucket at `url`. S3 is configured through the usual `AWS_` variables.
    /// An error never repeats the URL, which may contain a password.
    pub fn open(url: &str) -> Result<Self, String> {
        let invalid =
            |why: &str| format!("--files-url {why}; write it as file:///var/lib/sandpool or s3://bucket/prefix");
        let url = reqwest::Url::parse(url.trim()).map_err(|_| invalid("is not a URL"))?;
        match url.scheme() {
            _ if url.password().is_some() => {
                Err(invalid("must not hold a key, which belongs in AWS_SECRET_ACCESS_KEY"))
            }
            "file" => {
                let folder = url.to_file_path().map_err(|()| invalid("names no absolute folder"))?;
                let store = LocalFileSystem::new_with_prefix(&folder).map_err(|_| {
                    format!("--files-url names {}, which is not there; create or mount it", folder.display())
                })?;
                Ok(Self { store: Arc::new(store.with_fsync(true)), folder: Some(folder) })
            }
            "s3" => {
                let bucket = AmazonS3Builder::from_env()
                    .with_bucket_name(url.host_str().ok_or_else(|| invalid("names no bucket"))?)
                    .with_retry(RetryConfig { max_retries: 3, retry_timeout: DEADLINE / 3, ..RetryConfig::default() })
                    // Some S3 servers lack the bulk delete.
                    .with_config(AmazonS3ConfigKey::DisableBulkDelete, "true")
                    // The client's timeout covers a whole download, so it must be long.
                    .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "1day");
                let bucket =
                    bucket.build().map_err(|error| format!("cannot use the bucket of --files-url: {error}"))?;
                let prefix = Path::from_url_path(url.path()).map_err(|_| invalid("has a prefix that is no path"))?;
                Ok(Self { store: Arc::new(PrefixStore::new(bucket, prefix)), folder: None })
            }
            _ => Err(invalid("has an unknown scheme")),
        }
    }

    /// Stores the chunks if they have that hash and are at most `limit` bytes. It must not be cancelled.
    /// It fails as `Missing` if the file is erased meanwhile.
    pub async fn put(&self, namespace: &str, sha256: &str, chunks: Chunks, limit: u64) -> Result<u64, Error> {
        let mut bytes = 0;
        let chunks = with_deadlines(chunks).map(move |chunk| {
            let chunk = chunk.map_err(Error::BrokenOff)?;
            bytes += chunk.len() as u64;
            if bytes > limit { Err(Error::TooLarge(limit)) } else { Ok(chunk) }
        });
        match &self.folder {
            Some(root) => folder::put(root, namespace, sha256, chunks).await,
            None => self.put_in_parts(path(namespace, sha256), sha256, chunks).await,
        }
    }

    async fn put_in_parts(
        &self,
        path: Path,
        sha256: &str,
        mut chunks: impl Stream<Item = Result<Bytes, Error>> + Unpin,
    ) -> Result<u64, Error> {
        let writer = BufWriter::with_capacity(self.store.clone(), path, PART_BYTES);
        let (mut writer, mut digest) = (writer.with_max_concurrency(2), Digest::default());
        let copy = async {
            while let Some(chunk) = chunks.try_next().await? {
                digest.update(&chunk);
                call(writer.put(chunk)).await.map_err(as_write_error)?;
            }
            if digest.sha256() == sha256 { Ok(()) } else { Err(Error::WrongHash(digest.sha256())) }
        };
        if let Err(error) = copy.await {
            let _ = call(writer.abort()).await;
            return Err(error);
        }
        timeout(DEADLINE, writer.shutdown()).await.map_err(unavailable)?.map_err(unavailable)?;
        Ok(digest.bytes)
    }

    pub async fn size(&self, namespace: &str, sha256: &str) -> Result<u64, Error> {
        if let Some(root) = &self.folder {
            let folders = [root.clone(), root.join(namespace)];
            // NFS remembers that a file was absent until its folder is opened, and another replica may have written it.
            let open = tokio::task::spawn_blocking(|| folders.map(std::fs::File::open).map(drop));
            timeout(DEADLINE, open).await.map_err(unavailable)?.map_err(unavailable)?;
        }
        Ok(call(self.store.head(&path(namespace, sha256))).await?.size)
    }

    pub async fn read(&self, namespace: &str, sha256: &str, range: Range<u64>) -> Result<Chunks, Error> {
        if range.is_empty() {
            return Ok(futures::stream::empty().boxed());
        }
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        let GetResult { payload, range, .. } = call(self.store.get_opts(&path(namespace, sha256), options)).await?;
        Ok(with_deadlines(match payload {
            GetResultPayload::Stream(chunks) => chunks.map_err(io::Error::other).boxed(),
            // The `object_store` crate would read 8 KiB at a time, each on another thread.
            GetResultPayload::File(mut file, _) => {
                file.seek(SeekFrom::Start(range.start)).map_err(unavailable)?;
                ReaderStream::with_capacity(tokio::fs::File::from(file).take(range.end - range.start), READ_BYTES)
                    .boxed()
            }
        }))
    }

    pub async fn delete(&self, namespace: &str, sha256: &str) -> Result<(), Error> {
        match call(self.store.delete(&path(namespace, sha256))).await {
            Err(Error::Missing) => Ok(()),
            deleted => deleted,
        }
    }

    /// Deletes a file and, in a folder, the parts of it too.
    pub async fn erase(&self, namespace: &str, sha256: &str) -> Result<(), Error> {
        if let Some(root) = &self.folder {
            folder::remove_parts_of(root, namespace, sha256).await?;
        }
        self.delete(namespace, sha256).await
    }

    /// Checks that the bucket can be written to, and that it reports an absent file as missing.
    pub async fn probe(&self) -> Result<(), Error> {
        match call(self.store.head(&Path::from("_absent"))).await {
            Ok(_) | Err(Error::Missing) => {}
            Err(error) => return Err(error),
        }
        call(self.store.put(&Path::from("_probe"), vec![0; 4096].into())).await.map(drop).map_err(as_write_error)
    }

    /// Removes the partial uploads that a killed process has left in a folder. S3 has lifecycle rules for that.
    pub async fn remove_parts(&self, idle_for: Duration) {
        let Some(folder) = self.folder.clone() else { return };
        let entries = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten();
        let is_stale = move |entry: &std::fs::DirEntry| {
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            entry.file_name().to_string_lossy().contains('#') && age().is_some_and(|age| age > idle_for)
        };
        let remove = move || {
            let files = entries(folder).flat_map(|namespace| entries(namespace.path()));
            files.filter(is_stale).for_each(|part| _ = std::fs::remove_file(part.path()));
        };
        let _ = timeout(DEADLINE, tokio::task::spawn_blocking(remove)).await;
    }
}

/// Corrects the error of a write, for which "not found" means that the bucket or folder is missing.
fn as_write_error(error: Error) -> Error {
    if matches!(error, Error::Missing) { unavailable("its bucket or folder does not exist") } else { error }
}

/// Makes a stream fail if any one piece takes longer than `DEADLINE`.
pub fn with_deadlines(chunks: Chunks) -> Chunks {
    let next = async |mut chunks: Chunks| {
        let chunk = timeout(DEADLINE, chunks.next()).await?;
        io::Result::Ok(Option::transpose(chunk)?.map(|chunk| (chunk, chunks)))
    };
    futures::stream::try_unfold(chunks, next).boxed()
}
