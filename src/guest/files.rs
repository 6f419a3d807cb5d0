//! Files into a guest and out of it. No size or hash that the guest gives is believed: each is checked or capped.

use super::calls::Purpose;
use super::script::Script;
use super::{Guest, GuestError};
use crate::api::files::OutputFile;
use crate::model::digest::{Digest, is_sha256};
use crate::model::text::brief;
use crate::model::work_folder::WorkFolder;
use crate::proxmox::Delivery;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::time::Duration;
use uuid::Uuid;

const COPY: Script = Script { posix: include_str!("scripts/copy.sh"), powershell: include_str!("scripts/copy.ps1") };
const SNAPSHOT: Script =
    Script { posix: include_str!("scripts/snapshot.sh"), powershell: include_str!("scripts/snapshot.ps1") };

/// The size of one read. It is small, because a read occupies one of the node's API workers.
const PIECE: usize = 1 << 20;
/// The size that Proxmox VE 8 reads, since it cannot be asked for less.
const WHOLE: usize = 16 << 20;
const LONGEST_COPY: Duration = Duration::from_secs(900);

/// What the guest says of the copy that it has made of an output.
#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub bytes: u64,
    pub sha256: String,
    /// The script's messages about what it could not copy.
    pub complaints: Option<String>,
}

enum Source {
    /// A folder with a file for each piece.
    Pieces(String, Snapshot),
    /// The file itself, in a pool with no shell.
    Path(String),
}

/// One output on its way out of a guest, a piece at a time.
pub struct Download {
    source: Source,
    limit: u64,
    received: Digest,
    pub has_more: bool,
    pub truncated: bool,
    /// What the output lacks, other than what its limit cut off.
    pub gap: Option<String>,
}

impl Download {
    fn new(source: Source, limit: u64) -> Self {
        let (has_more, complaints) = match &source {
            Source::Pieces(_, snapshot) => (snapshot.bytes > 0, snapshot.complaints.as_ref()),
            Source::Path(_) => (true, None),
        };
        let gap = complaints.map(|complaints| format!("not all of it could be read: {complaints}"));
        Self { source, limit, received: Digest::default(), has_more, truncated: false, gap }
    }

    /// Returns the part of the piece that is within the limit.
    fn take(&mut self, mut piece: Vec<u8>, has_more: bool) -> Result<Vec<u8>, GuestError> {
        let room = usize::try_from(self.limit.saturating_sub(self.received.bytes)).unwrap_or(usize::MAX);
        self.received.update(&piece);
        self.truncated |= piece.len() > room;
        self.has_more = has_more && !self.truncated;
        let fault = match &self.source {
            Source::Pieces(_, said) => {
                let is_sound = match has_more {
                    true => piece.len() == PIECE,
                    false => (self.received.bytes, &self.received.sha256()) == (said.bytes, &said.sha256),
                };
                (!is_sound).then_some("what the guest sent is not what it said it had")
            }
            Source::Path(_) => {
                (has_more && piece.len() != PIECE).then_some("it is not a regular file, or the agent is at fault")
            }
        };
        piece.truncate(room);
        fault.map_or(Ok(piece), |fault| Err(GuestError::Failed(fault.into())))
    }
}

impl Guest<'_> {
    /// Copies these files, each a name and a SHA-256, from the disc in the drive.
    pub async fn copy_from_disc(
        &self,
        work: &WorkFolder,
        lease: Uuid,
        files: &[(String, String)],
    ) -> Result<(), GuestError> {
        let list = String::from_iter(files.iter().map(|(name, sha256)| format!("{sha256}  {name}\n")));
        let command = || COPY.command(work.shell, &[("work", &work.folder), ("state", &work.state_folder(lease))]);
        self.clock.allow(LONGEST_COPY);
        self.run_script(command, BASE64_STANDARD.encode(list).as_bytes()).await.map(drop)
    }

    /// Begins to download an output. With a shell, a script first copies the file, or packs the folder or the matches.
    /// The caller sets the time limit on the guest's clock.
    pub async fn open(
        &self,
        work: Option<&WorkFolder>,
        output: &OutputFile,
        limit: u64,
    ) -> Result<Download, GuestError> {
        let Some(work) = work else { return Ok(Download::new(Source::Path(output.path.clone()), limit)) };
        // Copying one byte more than the limit tells a file that is cut from one that just fits.
        let (copied, piece, mut folder) = ((limit + 1).to_string(), PIECE.to_string(), String::new());
        let command = || {
            // Each try has a folder of its own, since an earlier one may still be writing.
            folder = work.path(&format!(".sandpool/copies/{}", jiff::Timestamp::now().as_nanosecond()));
            let archive = if output.archive { "1" } else { "" };
            let variables = [
                ("work", &*work.folder),
                ("parts", &folder),
                ("archive", archive),
                ("limit", &copied),
                ("piece", &piece),
            ];
            SNAPSHOT.command(work.shell, &variables)
        };
        let report = self.run_script(command, BASE64_STANDARD.encode(&output.path).as_bytes()).await?;
        let snapshot = read_report(&report, limit + 1).map_err(GuestError::Failed)?;
        Ok(Download::new(Source::Pieces(folder, snapshot), limit))
    }

    pub async fn next_piece(&self, download: &mut Download) -> Result<Vec<u8>, GuestError> {
        let offset = download.received.bytes;
        let (piece, has_more) = match &download.source {
            Source::Pieces(folder, snapshot) => {
                let separator = if folder.starts_with('/') { '/' } else { '\\' };
                let path = format!("{folder}{separator}{}", offset / PIECE as u64);
                (self.read(&path, None, PIECE).await?.0, offset + (PIECE as u64) < snapshot.bytes)
            }
            Source::Path(path) => match self.read(path, Some(offset), PIECE).await {
                // Proxmox VE 8 takes no offset, so the start is all that can be had.
                Err(GuestError::Proxmox(error)) if error.delivery == Delivery::Refused(400) && offset == 0 => {
                    let (start, is_longer) = self.read(path, None, WHOLE).await?;
                    download.truncated = is_longer;
                    if is_longer && download.limit > WHOLE as u64 {
                        download.gap =
                            Some("Proxmox VE 8 gives only the first 16 MiB; set the pool's spec.guest.shell".into());
                    }
                    (start, false)
                }
                read => read?,
            },
        };
        download.take(piece, has_more)
    }

    async fn read(&self, path: &str, offset: Option<u64>, limit: usize) -> Result<(Vec<u8>, bool), GuestError> {
        self.ask(Purpose::Read, || self.client.read_file(self.own, path, offset, limit)).await
    }
}

/// Reads what the snapshot script has copied, or else why it has not.
pub fn read_report(report: &[u8], limit: u64) -> Result<Snapshot, String> {
    let report = String::from_utf8_lossy(report);
    // Only the first line is the script's own. The others can have file names that the sample chose.
    let report = report.split_once("sandpool ").unwrap_or_default().1;
    let in_one_line = |text: &str| brief(&Vec::from_iter(text.trim().lines()).join("; "));
    if let Some(why) = report.strip_prefix("missing ") {
        return Err(in_one_line(why));
    }
    let snapshot = || {
        let (first, complaints) = report.strip_prefix("copied ")?.split_once('\n')?;
        let (bytes, sha256) = first.trim().split_once(' ').filter(|(_, sha256)| is_sha256(sha256))?;
        let complaints = Some(in_one_line(complaints)).filter(|complaints| !complaints.is_empty());
        Some(Snapshot { bytes: bytes.parse().ok().filter(|bytes| *bytes <= limit)?, sha256: sha256.into(), complaints })
    };
    snapshot().ok_or("the guest's account of it makes no sense".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::pool::Shell;

    #[test]
    fn a_copy_that_a_full_disk_cuts_short_is_not_reported_as_whole() {
        let folder = tempfile::tempdir().unwrap();
        let (path, parts) = (folder.path().join("path"), folder.path().join("copies/1"));
        std::fs::write(&path, BASE64_STANDARD.encode("path")).unwrap();
        std::fs::create_dir_all(&parts).unwrap();
        std::os::unix::fs::symlink("/dev/full", parts.join("whole")).unwrap();
        let [work, parts] = [folder.path(), &parts].map(|path| path.to_str().unwrap());
        let variables = [("work", work), ("parts", parts), ("archive", ""), ("limit", "1000"), ("piece", "100")];
        let command = SNAPSHOT.command(Shell::Posix, &variables);
        let mut script = std::process::Command::new(&command[0]);
        let ended = script.args(&command[1..]).env("LC_ALL", "C").stdin(std::fs::File::open(path).unwrap());
        let why = read_report(&ended.output().unwrap().stdout, 1000).unwrap_err();
        assert!(why.contains("No space left"), "{why}");
    }

    #[test]
    fn the_longest_script_fits_the_command_line_of_windows() {
        let long = "x".repeat(256);
        let command = SNAPSHOT.command(Shell::PowerShell, &[("work", &long), ("parts", &long), ("others", &long)]);
        assert!(command.join(" ").len() < 32_767);
    }

    #[test]
    fn only_a_plausible_report_is_followed() {
        let sha256 = "a".repeat(64);
        let read = |text: String| read_report(text.as_bytes(), 100);
        let snapshot = |complaints| Ok(Snapshot { bytes: 100, sha256: sha256.clone(), complaints });
        assert_eq!(read(format!("sandpool copied 100 {sha256}\r\n")), snapshot(None));
        let complaints = Some("a: denied; sandpool missing b".into());
        assert_eq!(
            read(format!("sandpool copied 100 {sha256}\na: denied\nsandpool missing b\n")),
            snapshot(complaints)
        );
        assert_eq!(read("sandpool missing \u{1b}[2Jgone\n".into()), Err(" [2Jgone".into()));
        for lie in [
            format!("sandpool copied 101 {sha256}\n"),
            format!("sandpool copied -1 {sha256}\n"),
            "sandpool copied 1 ../x\n".into(),
        ] {
            assert_eq!(read(lie), Err("the guest's account of it makes no sense".into()));
        }
    }
}
