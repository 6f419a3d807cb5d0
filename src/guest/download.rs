//! A file on its way out of a guest, a piece at a time. No size or hash that the guest gives is believed: each is checked or capped.

use super::calls::Purpose;
use super::compressed::Compressed;
use super::snapshot::{PIECE, Snapshot, not_as_said};
use super::{Guest, GuestError};
use crate::api::files::OutputFile;
use crate::model::digest::Digest;
use crate::model::work_folder::WorkFolder;
use crate::proxmox::Delivery;
use crate::sync::Turn;
use std::time::Duration;

/// The size that Proxmox VE 8 reads, since it cannot be asked for less.
const WHOLE: usize = 16 << 20;
/// Each read has a fixed cost of 0.1 to 0.3 s, so a guest that is quick is asked for this much at a time.
const LONG_PIECE: usize = 4 * PIECE;
/// A guest is quick if it has sent its last piece in this time for each MiB.
const QUICK: Duration = Duration::from_millis(1250);

pub struct Download<'a> {
    output: &'a OutputFile,
    limit: u64,
    /// In a pool with no shell there is no copy, and the file itself is read.
    copy: Option<GuestCopy<'a>>,
    /// What has come from the guest, and whether more is to come.
    received: Digest,
    has_more_to_read: bool,
    /// What has yet to be decompressed.
    compressed: Option<Compressed>,
    delivered: u64,
    pub truncated: bool,
    /// What the output lacks, other than what its limit cut off.
    pub gap: Option<String>,
}

struct GuestCopy<'a> {
    work: &'a WorkFolder,
    folder: String,
    said: Snapshot,
    /// The pid of the script that hashes it meanwhile.
    hashing: Option<i64>,
    is_guest_quick: bool,
}

impl<'a> Download<'a> {
    fn new(output: &'a OutputFile, limit: u64, copy: Option<GuestCopy<'a>>) -> Self {
        let said = copy.as_ref().map(|copy| &copy.said);
        let has_more_to_read = said.is_none_or(|said| said.bytes > 0);
        let compressed = said.filter(|said| said.is_compressed).map(|_| Compressed::Arriving(None));
        let complaints = said.and_then(|said| said.complaints.as_ref());
        let gap = complaints.map(|complaints| format!("not all of it could be read: {complaints}"));
        Self {
            output,
            limit,
            copy,
            received: Digest::default(),
            has_more_to_read,
            compressed,
            delivered: 0,
            truncated: false,
            gap,
        }
    }

    pub fn has_more(&self) -> bool {
        !self.truncated && (self.has_more_to_read || self.compressed.is_some())
    }

    /// Whether the output has turned out to take more than one read, and has some of them left.
    pub fn is_long(&self) -> bool {
        self.received.bytes > 0 && self.has_more_to_read
    }

    /// Adds what has just been read, if anything has, and returns the next piece of the output.
    async fn decompress(&mut self, read: Vec<u8>) -> Result<Vec<u8>, GuestError> {
        let Some(compressed) = self.compressed.take() else { return Ok(read) };
        let (piece, rest) = compressed.advance(read, !self.has_more_to_read).await?;
        self.compressed = rest;
        Ok(piece)
    }

    fn within_limit(&mut self, mut piece: Vec<u8>) -> Vec<u8> {
        let room = usize::try_from(self.limit - self.delivered).unwrap_or(usize::MAX);
        self.truncated |= piece.len() > room;
        piece.truncate(room);
        self.delivered += piece.len() as u64;
        piece
    }
}

/// Proxmox VE 8 takes no offset.
fn refuses_offsets(error: &GuestError) -> bool {
    matches!(error, GuestError::Proxmox(error) if error.delivery == Delivery::Refused(400))
}

impl Guest<'_> {
    /// Begins to download an output. With a shell, a script first copies it. The caller sets the time limit on the guest's clock.
    pub async fn open<'a>(
        &self,
        work: Option<&'a WorkFolder>,
        output: &'a OutputFile,
        limit: u64,
    ) -> Result<Download<'a>, GuestError> {
        match work {
            Some(work) => self.open_copy(work, output, limit, false).await,
            None => Ok(Download::new(output, limit, None)),
        }
    }

    async fn open_copy<'a>(
        &self,
        work: &'a WorkFolder,
        output: &'a OutputFile,
        limit: u64,
        cut: bool,
    ) -> Result<Download<'a>, GuestError> {
        let (folder, said) = self.snapshot(work, output, limit, cut).await?;
        if cut && !said.is_in_pieces() {
            return Err(not_as_said());
        }
        Ok(Download::new(output, limit, Some(GuestCopy { work, folder, said, hashing: None, is_guest_quick: false })))
    }

    /// Returns the next piece of the output, which may be empty.
    pub async fn next_piece(&self, download: &mut Download<'_>) -> Result<Vec<u8>, GuestError> {
        let read = match &mut download.copy {
            _ if !download.has_more_to_read => Vec::new(),
            None => self.read_original(download).await?,
            Some(copy) => match self.read_copy(copy, &mut download.received).await {
                Err(error) if refuses_offsets(&error) && !copy.said.is_in_pieces() && download.received.bytes == 0 => {
                    *download = self.open_copy(copy.work, download.output, download.limit, true).await?;
                    return Ok(Vec::new());
                }
                read => {
                    download.has_more_to_read = download.received.bytes < copy.said.bytes;
                    read?
                }
            },
        };
        let piece = download.decompress(read).await?;
        Ok(download.within_limit(piece))
    }

    /// Reads the next piece of a copy. After the last, it checks all that has been received against the guest's hash.
    async fn read_copy(&self, copy: &mut GuestCopy<'_>, received: &mut Digest) -> Result<Vec<u8>, GuestError> {
        let (number, offset) = match copy.said.is_in_pieces() {
            true => (received.bytes / PIECE as u64, None),
            false => (0, Some(received.bytes)),
        };
        let path = format!("{}{}{number}", copy.folder, copy.work.separator());
        let ((length, _room), spent) = (self.next_length(copy), self.clock.spent());
        let (piece, _) = self.read(&path, offset, length).await?;
        if piece.len() as u64 != (copy.said.bytes - received.bytes).min(length as u64) {
            return Err(not_as_said());
        }
        copy.is_guest_quick = self.clock.spent() - spent < QUICK * (length / PIECE) as u32;
        received.update(&piece);
        if !copy.said.is_in_pieces() && copy.hashing.is_none() {
            copy.hashing = Some(self.begin_hash(&path).await?);
        }
        if received.bytes < copy.said.bytes {
            return Ok(piece);
        }
        let sha256 = match copy.hashing {
            Some(pid) => Some(self.finish_hash(&path, pid).await?),
            None => copy.said.sha256.clone(),
        };
        if sha256 == Some(received.sha256()) { Ok(piece) } else { Err(not_as_said()) }
    }

    /// Chooses how much of a copy to read next. A long read comes with its share of memory, which lasts until it is dropped.
    fn next_length(&self, copy: &GuestCopy<'_>) -> (usize, Option<Turn>) {
        let may_be_long = copy.is_guest_quick && !copy.said.is_in_pieces();
        let room = may_be_long.then(|| self.budget.room_for_a_long_read()).flatten();
        (if room.is_some() { LONG_PIECE } else { PIECE }, room)
    }

    async fn read_original(&self, download: &mut Download<'_>) -> Result<Vec<u8>, GuestError> {
        let (path, offset) = (&download.output.path, download.received.bytes);
        let (piece, has_more) = match self.read(path, Some(offset), PIECE).await {
            // The start is all that can be had.
            Err(error) if refuses_offsets(&error) && offset == 0 => {
                let (start, is_longer) = self.read(path, None, WHOLE).await?;
                download.truncated = is_longer;
                if is_longer && download.limit > WHOLE as u64 {
                    download.gap =
                        Some("Proxmox VE 8 gives only the first 16 MiB; set the pool's spec.guest.shell".into());
                }
                (start, false)
            }
            read => read?,
        };
        if has_more && piece.len() != PIECE {
            return Err(GuestError::Failed("it is not a regular file, or the agent is at fault".into()));
        }
        download.received.update(&piece);
        download.has_more_to_read = has_more;
        Ok(piece)
    }

    async fn read(&self, path: &str, offset: Option<u64>, limit: usize) -> Result<(Vec<u8>, bool), GuestError> {
        self.ask(Purpose::Read, || self.client.read_file(self.own, path, offset, limit)).await
    }
}
