//! Files into a guest, from the disc in its drive.

use super::script::Script;
use super::{Guest, GuestError};
use crate::model::work_folder::WorkFolder;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::time::Duration;
use uuid::Uuid;

const COPY: Script = Script { posix: include_str!("scripts/copy.sh"), powershell: include_str!("scripts/copy.ps1") };
const LONGEST_COPY: Duration = Duration::from_secs(900);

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
}
