//! Files into a guest and out of it. No size or hash that the guest gives is believed: each is checked or capped.

use super::script::{Script, TRIES, is_lost_reply};
use super::{Guest, Unfit};
use crate::model::digest::{Digest, is_sha256};
use crate::model::workplace::Workplace;
use crate::proxmox::{self, Cause, Fate, brief};
use base64::prelude::{BASE64_STANDARD, Engine};
use std::time::Duration;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use uuid::Uuid;

const COPY: Script = Script { posix: include_str!("scripts/copy.sh"), powershell: include_str!("scripts/copy.ps1") };
const SNAPSHOT: Script =
    Script { posix: include_str!("scripts/snapshot.sh"), powershell: include_str!("scripts/snapshot.ps1") };

/// A read holds one of the node's API workers, so each is short.
const PIECE: usize = 1 << 20;
/// What Proxmox VE 8 reads, since it cannot be asked for less.
const WHOLE: usize = 16 << 20;
const LONGEST_COPY: Duration = Duration::from_secs(900);

/// Why a file could not be read.
#[derive(Debug, thiserror::Error)]
pub enum Unread {
    /// Trying again would not help.
    #[error("{0}")]
    Missing(String),
    #[error(transparent)]
    Proxmox(proxmox::Error),
    #[error("the controller cannot write to its temporary folder: {0}")]
    Spool(#[from] std::io::Error),
}

impl From<proxmox::Error> for Unread {
    fn from(error: proxmox::Error) -> Self {
        match error.cause {
            Cause::Guest | Cause::NotRunning | Cause::AgentNotConfigured => Self::Missing(error.advice()),
            _ => Self::Proxmox(error),
        }
    }
}

/// Where a file goes, up to its limit.
pub struct Sink<W> {
    pub writer: W,
    pub limit: u64,
    pub digest: Digest,
    pub truncated: bool,
}

impl<W: AsyncWrite + Unpin> Sink<W> {
    pub fn new(writer: W, limit: u64) -> Self {
        Self { writer, limit, digest: Digest::default(), truncated: false }
    }

    async fn take(&mut self, piece: &[u8]) -> std::io::Result<()> {
        let room = usize::try_from(self.limit - self.digest.bytes).unwrap_or(usize::MAX);
        let kept = &piece[..piece.len().min(room)];
        self.truncated |= kept.len() < piece.len();
        self.digest.update(kept);
        self.writer.write_all(kept).await
    }
}

impl Guest<'_> {
    /// Copies these files, each a name and a SHA-256, from the disc in the drive.
    pub async fn copy_from_disc(
        &self,
        place: &Workplace,
        lease: Uuid,
        files: &[(String, String)],
    ) -> Result<(), Unfit> {
        let list = String::from_iter(files.iter().map(|(name, sha256)| format!("{sha256}  {name}\n")));
        let command = || COPY.command(place.shell, &[("work", &place.folder), ("state", &place.state_folder(lease))]);
        self.run_script(command, BASE64_STANDARD.encode(list).as_bytes(), LONGEST_COPY).await.map(drop)
    }

    /// Has a script copy a file or pack a folder, and reads the copy. The caller sets the deadline.
    pub async fn fetch<W: AsyncWrite + Unpin>(
        &self,
        place: &Workplace,
        path: &str,
        archive: bool,
        sink: &mut Sink<W>,
    ) -> Result<(), Unread> {
        // One byte more than is kept tells a file that is cut from one that just fits.
        let (limit, mut parts) = (sink.limit + 1, String::new());
        let command = || {
            // Each try has a folder of its own, since an earlier one may still be writing.
            parts = format!(".sandpool/out.{}", Uuid::new_v4().simple());
            let sizes = [("limit", &*limit.to_string()), ("piece", &PIECE.to_string())];
            let places =
                [("work", &*place.folder), ("parts", &place.path(&parts)), ("archive", if archive { "1" } else { "" })];
            SNAPSHOT.command(place.shell, &[&places[..], &sizes].concat())
        };
        let report = match self.run_script(command, BASE64_STANDARD.encode(path).as_bytes(), Duration::MAX).await {
            Err(Unfit::Failed(why)) => return Err(Unread::Missing(why)),
            Err(Unfit::Proxmox(error)) => return Err(error.into()),
            Ok(report) => report,
        };
        let (bytes, sha256) = read_report(&report, limit).map_err(Unread::Missing)?;
        let mut whole = Digest::default();
        for number in 0..bytes.div_ceil(PIECE as u64) {
            let (piece, _) = self.read_piece(&place.path(&format!("{parts}/{number}")), None, PIECE).await?;
            whole.update(&piece);
            sink.take(&piece).await?;
        }
        match (whole.bytes, whole.sha256()) == (bytes, sha256) {
            true => Ok(()),
            false => Err(Unread::Missing("what the guest sent is not what it said it had".into())),
        }
    }

    /// Reads a file with the agent alone. The caller sets the deadline.
    pub async fn fetch_bare<W: AsyncWrite + Unpin>(&self, path: &str, sink: &mut Sink<W>) -> Result<(), Unread> {
        while !sink.truncated {
            let (piece, more) = match self.read_piece(path, Some(sink.digest.bytes), PIECE).await {
                Err(error) if error.fate == Fate::Refused(400) && sink.digest.bytes == 0 => {
                    let (start, more) = self.read_piece(path, None, WHOLE).await?;
                    sink.truncated = more;
                    (start, false)
                }
                read => read?,
            };
            sink.take(&piece).await?;
            match (more, piece.len()) {
                (false, _) => break,
                (true, PIECE) => {}
                (true, _) => return Err(Unread::Missing("it is not a regular file, or the agent is at fault".into())),
            }
        }
        Ok(())
    }

    async fn read_piece(&self, path: &str, offset: Option<u64>, limit: usize) -> proxmox::Result<(Vec<u8>, bool)> {
        let mut tries = 1;
        loop {
            let _turn = self.budget.read(&self.vm.node).await;
            self.confirm().await?;
            match self.client.read_file(self.vm, path, offset, limit).await {
                Err(error) if is_lost_reply(&error) && tries < TRIES => tries += 1,
                read => return read,
            }
        }
    }
}

/// The size and the SHA-256 of a copy, or else why there is none.
pub fn read_report(report: &[u8], limit: u64) -> Result<(u64, String), String> {
    let report = String::from_utf8_lossy(report);
    if let Some((_, why)) = report.split_once("sandpool missing ") {
        return Err(brief(why.trim()));
    }
    let copy = || {
        let mut words = report.split_once("sandpool copied ")?.1.split_whitespace();
        Some((
            words.next()?.parse().ok().filter(|bytes| *bytes <= limit)?,
            words.next().filter(|word| is_sha256(word))?.into(),
        ))
    };
    copy().ok_or("the guest's account of it makes no sense".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::pool::Shell;

    #[test]
    fn a_copy_that_a_full_disk_cuts_short_is_not_reported() {
        let folder = tempfile::tempdir().unwrap();
        let (work, path) = (folder.path().to_str().unwrap(), folder.path().join("path"));
        std::fs::write(&path, BASE64_STANDARD.encode("path")).unwrap();
        std::os::unix::fs::symlink("/dev/full", folder.path().join("whole")).unwrap();
        let variables = [("work", work), ("parts", work), ("archive", ""), ("limit", "1000"), ("piece", "100")];
        let command = SNAPSHOT.command(Shell::Posix, &variables);
        let mut script = std::process::Command::new(&command[0]);
        let ended = script.args(&command[1..]).env("LC_ALL", "C").stdin(std::fs::File::open(path).unwrap());
        let ended = ended.output().unwrap();
        assert_eq!((ended.status.code(), &ended.stdout[..]), (Some(1), &[][..]));
        assert!(String::from_utf8_lossy(&ended.stderr).contains("No space left"));
    }

    #[test]
    fn only_a_plausible_report_is_followed() {
        let hash = "a".repeat(64);
        let read = |text: String| read_report(text.as_bytes(), 100);
        assert_eq!(read(format!("sandpool copied 100 {hash}  -\r\n")), Ok((100, hash.clone())));
        assert_eq!(read("sandpool missing \u{1b}[2Jgone\n".into()), Err(" [2Jgone".into()));
        for lie in [
            format!("sandpool copied 101 {hash}"),
            format!("sandpool copied -1 {hash}"),
            "sandpool copied 1 ../x".into(),
        ] {
            assert_eq!(read(lie), Err("the guest's account of it makes no sense".into()));
        }
    }
}
