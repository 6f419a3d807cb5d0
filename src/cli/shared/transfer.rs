//! Uploads and downloads through the access API, with progress, resumption and checked hashes.

use crate::api::files::File;
use crate::cli::shared::terminal::{note, printable};
use crate::kubernetes::access::Access;
use crate::kubernetes::{code, lacks_right};
use crate::model::digest::{Digest, is_sha256, sha256};
use crate::model::timing::backoff;
use anyhow::{Context, Result, anyhow, ensure};
use axum::body::Body;
use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::BodyExt;
use hyper::{Method, StatusCode, header};
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

/// How often a transfer is retried. With the pauses between them, the retries outlast a controller's restart.
const MAX_RETRIES: u32 = 10;
const BUFFER_BYTES: usize = 256 << 10;

/// A file on this machine, as it was when it was read.
#[derive(Clone)]
pub struct LocalFile {
    pub path: PathBuf,
    pub name: String,
    pub sha256: String,
    pub bytes: u64,
    /// The content of a file that is on no disk. Its path is then only what it is called in messages.
    content: Option<Bytes>,
}

impl LocalFile {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            if path.is_dir() {
                path.read_dir()?;
            }
            ensure!(path.metadata()?.is_file(), "it is not a regular file");
            Ok(Digest::read(BufReader::with_capacity(BUFFER_BYTES, std::fs::File::open(path)?))?)
        };
        let digest = read().with_context(|| format!("cannot read {}", path.display()))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(Self { path: path.into(), name, sha256: digest.sha256(), bytes: digest.bytes, content: None })
    }

    pub fn in_memory(label: &Path, content: Vec<u8>) -> Self {
        let name = label.to_string_lossy().rsplit(['/', '\\']).next().unwrap_or_default().into();
        Self {
            path: label.into(),
            name,
            sha256: sha256(&content),
            bytes: content.len() as u64,
            content: Some(content.into()),
        }
    }

    async fn open(&self) -> std::io::Result<Box<dyn AsyncRead + Send + Unpin>> {
        Ok(match &self.content {
            Some(content) => Box::new(std::io::Cursor::new(content.clone())),
            None => Box::new(tokio::fs::File::open(&self.path).await?),
        })
    }
}

/// Returns the files that are named, and the regular files in the folders that are named. Links within a folder are
/// passed over, since a folder of samples may have come from an attacker.
/// A folder that cannot be listed is itself returned, so that it fails as an unreadable file would.
pub fn find(paths: &[PathBuf]) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in paths {
        let Ok(entries) = path.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>) else {
            files.push(path.clone());
            continue;
        };
        let plain = entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir()));
        let mut within: Vec<PathBuf> = plain.map(|entry| entry.path()).collect();
        within.sort();
        files.extend(find(&within));
    }
    files
}

/// Does `work` for each file, and reports each failure at once. A fault in the installation or the user's rights would
/// fail every file, so the rest are not tried after one. The call itself fails only if it has no other result to show.
pub async fn for_each<P: AsRef<Path>, T>(
    paths: &[P],
    mut work: impl AsyncFnMut(&P) -> Result<T>,
) -> Result<Vec<Result<T>>> {
    ensure!(!paths.is_empty(), "there are no files there");
    let mut results = Vec::new();
    for path in paths {
        let error = match work(path).await {
            Ok(done) => {
                results.push(Ok(done));
                continue;
            }
            Err(error) => error,
        };
        let affects_all = lacks_right(&error) || error.is::<GaveUp>() || matches!(code(&error), Some(401 | 404 | 501));
        if paths.len() == 1 || affects_all && results.iter().all(Result::is_err) {
            return Err(error);
        }
        note(&format!("{error:#}"));
        results.push(Err(error));
        if affects_all {
            break;
        }
    }
    for path in &paths[results.len()..] {
        note(&format!("{} was not tried", path.as_ref().display()));
        results.push(Err(anyhow!("it was not tried, after that failure")));
    }
    Ok(results)
}

fn progress_bar(name: &str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:30!} [{bar:30}] {bytes}/{total_bytes} {bytes_per_sec}");
    let bar = ProgressBar::new(bytes).with_message(printable(name)).with_finish(indicatif::ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("#> "))
}

/// A failure that no retry can mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Permanent(String);

/// Marks a failure to reach the file store that is not going to pass soon.
#[derive(Debug, thiserror::Error)]
#[error("giving up")]
struct GaveUp;

async fn with_retries<T>(access: &Access, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut failures = 0;
    loop {
        match attempt().await {
            Err(error) if !error.is::<Permanent>() && matches!(code(&error), None | Some(429 | 500 | 502..)) => {
                if failures == MAX_RETRIES || !access.has_answered() {
                    return Err(error.context(GaveUp));
                }
                if failures == 0 {
                    note(&format!("Trying again: {error:#}"));
                }
                tokio::time::sleep(backoff(failures, Duration::from_secs(3))).await;
                failures += 1;
            }
            done => return done,
        }
    }
}

/// Uploads a file unless the file store has it already. Returns whether the file had to be sent.
pub async fn upload(access: &Access, file: &LocalFile) -> Result<bool> {
    let request = |method| Access::file_request(method, &access.namespace, &file.sha256);
    let attempt = async || {
        let known = access.exchange(request(Method::HEAD).body(Body::empty())?).await?;
        match (known.status(), Access::max_file_bytes(&known)) {
            (StatusCode::OK, _) => return Ok(false),
            (StatusCode::NOT_FOUND, Some(limit)) if file.bytes > limit => {
                return Err(Permanent(crate::bucket::Error::TooLarge(limit).to_string()).into());
            }
            (StatusCode::NOT_FOUND, Some(_)) => {}
            // The answer to a HEAD has no body, so a GET is needed to learn the reason.
            (status, _) => {
                let refusal = access.send(request(Method::GET).body(Body::empty())?).await.err();
                return Err(refusal
                    .filter(|error| code(error) == Some(status.as_u16()))
                    .unwrap_or(anyhow!("the access API answered {status}")));
            }
        }
        let bar = progress_bar(&file.name, file.bytes);
        let content = ReaderStream::with_capacity(file.open().await?, BUFFER_BYTES);
        let body = Body::from_stream(content.inspect_ok(move |chunk| bar.inc(chunk.len() as u64)));
        access.send(request(Method::PUT).header(header::CONTENT_LENGTH, file.bytes).body(body)?).await?;
        Ok(true)
    };
    with_retries(access, attempt).await.with_context(|| format!("cannot upload {}", file.path.display()))
}

/// Downloads `file` into `target`, resuming after what `target` has already. If the hash then proves wrong, the
/// whole file is fetched again.
pub async fn download(access: &Access, namespace: &str, file: &File, target: &mut std::fs::File) -> Result<()> {
    ensure!(is_sha256(&file.sha256), "the job's status has no valid hash for it");
    let (bytes, bar) = (file.bytes.unsigned_abs(), progress_bar(&file.name, file.bytes.unsigned_abs()));
    let local = |error: std::io::Error| Permanent(format!("cannot write it: {error}"));
    let attempt = async || {
        target.rewind().map_err(local)?;
        let mut digest = Digest::read(BufReader::with_capacity(BUFFER_BYTES, &*target)).map_err(local)?;
        let is_resumed = digest.bytes > 0;
        if digest.bytes < bytes {
            let rest = Access::file_request(Method::GET, namespace, &file.sha256)
                .header(header::RANGE, format!("bytes={}-{}", digest.bytes, bytes - 1));
            let mut chunks = access.send(rest.body(Body::empty())?).await?.into_body().into_data_stream();
            while let Some(chunk) = chunks.try_next().await? {
                target.write_all(&chunk).map_err(local)?;
                digest.update(&chunk);
                bar.set_position(digest.bytes);
            }
        }
        if digest.sha256() == file.sha256 {
            return Ok(());
        }
        target.set_len(0).map_err(local)?;
        let why = "what the store sent has another hash than the job's status";
        Err(if is_resumed { anyhow!(why) } else { Permanent(why.into()).into() })
    };
    with_retries(access, attempt).await
}
