//! Writing a file into a folder. Receiving it, hashing it and syncing it each have a thread, so that they overlap.

use super::{DEADLINE, Error, unavailable};
use crate::model::digest::Digest;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use tempfile::NamedTempFile;
use tokio::sync::mpsc::{Receiver, channel};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

/// How many chunks may wait for the disk. One has at most about 400 KiB.
const BACKLOG: usize = 32;
/// A sync begins after each this many bytes, so that little is left for the last one.
const SYNC_BYTES: u64 = 8 << 20;

/// The folder of the files that are being written. No namespace can have this name.
const PARTS: &str = "_parts";

fn part_prefix(namespace: &str, sha256: &str) -> String {
    format!("{namespace}.{sha256}#")
}

/// Stores the chunks under the hash that they must have, and returns their size.
pub async fn put(
    root: &Path,
    namespace: &str,
    sha256: &str,
    chunks: impl Stream<Item = Result<Bytes, Error>>,
) -> Result<u64, Error> {
    let (parts, prefix, (sender, receiver)) = (root.join(PARTS), part_prefix(namespace, sha256), channel(BACKLOG));
    let writer = spawn_blocking(move || write_part(&parts, &prefix, receiver));
    let feed = async move {
        let mut chunks = std::pin::pin!(chunks);
        while let Some(chunk) = chunks.try_next().await? {
            if timeout(DEADLINE, sender.send(chunk)).await.map_err(unavailable)?.is_err() {
                // The writer has failed, and says why.
                break;
            }
        }
        Ok(())
    };
    let (fed, written): (Result<(), Error>, _) = (feed.await, finish(writer).await);
    let (part, digest) = fed.and(written)?;
    if digest.sha256() != sha256 {
        return Err(Error::WrongHash(digest.sha256()));
    }
    let path = root.join(namespace).join(sha256);
    finish(spawn_blocking(move || publish(part, &path))).await?.then_some(digest.bytes).ok_or(Error::Missing)
}

/// Removes what has been written of a file, by an upload that is under way or by a process that was killed.
pub async fn remove_parts_of(root: &Path, namespace: &str, sha256: &str) -> Result<(), Error> {
    let (parts, prefix) = (root.join(PARTS), part_prefix(namespace, sha256));
    let remove = move || {
        make_folder(&parts)?;
        for part in parts.read_dir()? {
            let part = part?;
            if part.file_name().to_string_lossy().starts_with(&prefix) {
                excusing(ErrorKind::NotFound, fs::remove_file(part.path()))?;
            }
        }
        Ok(())
    };
    finish(spawn_blocking(remove)).await
}

fn excusing(kind: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}

/// The store's own folder is never made, since that would hide a volume that is not mounted.
fn make_folder(folder: &Path) -> io::Result<()> {
    excusing(ErrorKind::AlreadyExists, fs::create_dir(folder))
}

async fn finish<T>(work: JoinHandle<io::Result<T>>) -> Result<T, Error> {
    timeout(DEADLINE, work).await.map_err(unavailable)?.map_err(unavailable)?.map_err(unavailable)
}

/// Writes the chunks to a file that is removed unless it is published.
fn write_part(folder: &Path, prefix: &str, mut chunks: Receiver<Bytes>) -> io::Result<(NamedTempFile, Digest)> {
    make_folder(folder)?;
    let part =
        tempfile::Builder::new().prefix(prefix).permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    let (mut file, mut digest) = (part.as_file(), Digest::default());
    std::thread::scope(|scope| {
        let (ask_for_sync, asked) = std::sync::mpsc::sync_channel(1);
        let syncer = std::thread::Builder::new()
            .spawn_scoped(scope, move || asked.iter().try_for_each(|()| file.sync_data()))?;
        while let Some(chunk) = chunks.blocking_recv() {
            let before = digest.bytes;
            digest.update(&chunk);
            file.write_all(&chunk)?;
            if digest.bytes / SYNC_BYTES > before / SYNC_BYTES {
                let _ = ask_for_sync.try_send(());
            }
        }
        drop(ask_for_sync);
        // Linux reports a failure to write only to the first sync that meets it.
        syncer.join().unwrap_or_else(|_| Err(io::Error::other("a sync has panicked")))
    })?;
    Ok((part, digest))
}

/// Gives a part its name. Returns false if it has been removed.
fn publish(part: NamedTempFile, path: &Path) -> io::Result<bool> {
    part.as_file().sync_all()?;
    let folders = || path.ancestors().skip(1);
    folders().take(1).try_for_each(make_folder)?;
    // A file that is replaced is freed when it is closed, which takes long and need not delay the answer.
    let replaced = File::open(path);
    match part.persist(path) {
        Err(failure) if failure.error.kind() == ErrorKind::NotFound => return Ok(false),
        persisted => persisted?,
    };
    // The namespace's folder may be new too.
    folders().take(2).try_for_each(|folder| File::open(folder)?.sync_all())?;
    spawn_blocking(move || drop(replaced));
    Ok(true)
}
