//! The copy that a guest makes of an output, so that the output holds still while it is read.

use super::script::Script;
use super::{Guest, GuestError};
use crate::api::files::OutputFile;
use crate::api::pool::Shell;
use crate::model::digest::is_sha256;
use crate::model::text::brief;
use crate::model::work_folder::WorkFolder;
use base64::prelude::{BASE64_STANDARD, Engine};

const SNAPSHOT: Script =
    Script { posix: include_str!("scripts/snapshot.sh"), powershell: include_str!("scripts/snapshot.ps1") };
/// PowerShell hashes as it copies, and so never needs this.
const HASH: Script = Script { posix: include_str!("scripts/hash.sh"), powershell: "" };

/// The size of an ordinary read. It is small, because a read occupies one of the node's API workers.
pub const PIECE: usize = 1 << 20;

/// What the guest says of the copy that it has made of an output.
#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub bytes: u64,
    /// There is none if the copy is to be hashed while it is read.
    pub sha256: Option<String>,
    pub is_compressed: bool,
    /// The script's messages about what it could not copy.
    pub complaints: Option<String>,
}

impl Snapshot {
    /// A copy that has its hash is a file for each piece. Any other is one file, named like a first piece.
    pub fn is_in_pieces(&self) -> bool {
        self.sha256.is_some()
    }
}

pub(super) fn not_as_said() -> GuestError {
    GuestError::Failed("what the guest sent is not what it said it had".into())
}

impl Guest<'_> {
    /// Copies a file, or packs a folder or a pattern's matches. Returns the copy's folder, and what the guest says of it.
    /// `cut` asks for a file for each piece, however long the copy is.
    pub(super) async fn snapshot(
        &self,
        work: &WorkFolder,
        output: &OutputFile,
        limit: u64,
        cut: bool,
    ) -> Result<(String, Snapshot), GuestError> {
        // Copying one byte more than the limit tells a file that is cut from one that just fits.
        let (copied, piece, mut folder) = ((limit + 1).to_string(), PIECE.to_string(), String::new());
        let [archive, cut] = [output.archive, cut].map(|is_set| if is_set { "1" } else { "" });
        let command = || {
            // Each try has a folder of its own, since an earlier one may still be writing.
            folder = work.path(&format!(".sandpool/copies/{}", jiff::Timestamp::now().as_nanosecond()));
            let variables = [
                ("work", &*work.folder),
                ("parts", &folder),
                ("archive", archive),
                ("limit", &copied),
                ("piece", &piece),
                ("cut", cut),
            ];
            SNAPSHOT.command(work.shell, &variables)
        };
        let report = self.run_script(command, BASE64_STANDARD.encode(&output.path).as_bytes()).await?;
        Ok((folder, read_report(&report, limit + 1).map_err(GuestError::Failed)?))
    }

    /// Has the guest begin to hash a copy, and returns the pid of that.
    pub(super) async fn begin_hash(&self, copy: &str) -> Result<i64, GuestError> {
        self.send_script(&mut || HASH.command(Shell::Posix, &[("copy", copy)]), &[]).await
    }

    pub(super) async fn finish_hash(&self, copy: &str, pid: i64) -> Result<String, GuestError> {
        let printed = self.finish_script(pid, || HASH.command(Shell::Posix, &[("copy", copy)]), &[]).await?;
        Ok(String::from_utf8_lossy(&printed).chars().take(64).collect())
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
        let (first, is_compressed) =
            first.trim().strip_suffix(" zstd").map_or((first.trim(), false), |rest| (rest, true));
        let (bytes, sha256) = first.split_once(' ').filter(|(_, sha256)| is_sha256(sha256) || *sha256 == "later")?;
        let sha256 = is_sha256(sha256).then(|| sha256.into());
        let complaints = Some(in_one_line(complaints)).filter(|complaints| !complaints.is_empty());
        Some(Snapshot { bytes: bytes.parse().ok().filter(|bytes| *bytes <= limit)?, sha256, is_compressed, complaints })
    };
    snapshot().ok_or("the guest's account of it makes no sense".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_a_full_disk_cuts_short_is_not_reported_as_whole() {
        let folder = tempfile::tempdir().unwrap();
        let (path, parts) = (folder.path().join("path"), folder.path().join("copies/1"));
        std::fs::write(&path, BASE64_STANDARD.encode("path")).unwrap();
        std::fs::create_dir_all(&parts).unwrap();
        std::os::unix::fs::symlink("/dev/full", parts.join("whole")).unwrap();
        let [work, parts] = [folder.path(), &parts].map(|path| path.to_str().unwrap());
        let variables =
            [("work", work), ("parts", parts), ("archive", ""), ("limit", "1000"), ("piece", "100"), ("cut", "")];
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
        let snapshot =
            |complaints| Ok(Snapshot { bytes: 100, sha256: Some(sha256.clone()), is_compressed: false, complaints });
        assert_eq!(read(format!("sandpool copied 100 {sha256}\r\n")), snapshot(None));
        let complaints = Some("a: denied; sandpool missing b".into());
        assert_eq!(
            read(format!("sandpool copied 100 {sha256}\na: denied\nsandpool missing b\n")),
            snapshot(complaints)
        );
        let unhashed = Snapshot { bytes: 7, sha256: None, is_compressed: true, complaints: None };
        assert_eq!(read("sandpool copied 7 later zstd\n".into()), Ok(unhashed));
        assert_eq!(read("sandpool missing \u{1b}[2Jgone\n".into()), Err(" [2Jgone".into()));
        for lie in [
            format!("sandpool copied 101 {sha256}\n"),
            format!("sandpool copied -1 {sha256}\n"),
            "sandpool copied 1 ../x\n".into(),
            "sandpool copied 1 later xz\n".into(),
        ] {
            assert_eq!(read(lie), Err("the guest's account of it makes no sense".into()));
        }
    }
}
