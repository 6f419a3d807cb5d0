//! Where in a guest sandpool's scripts work.

use crate::api::pool::{GuestSettings, Shell};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct WorkFolder {
    pub shell: Shell,
    pub folder: String,
}

/// The right to run one prepared command, once. It is stored with the stage, so that a change to the pool does not
/// strand a command that is running.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Ticket {
    pub place: WorkFolder,
    pub state: String,
    pub number: Uuid,
}

impl WorkFolder {
    /// Returns a pool's work folder, or `None` if the pool has no shell.
    pub fn of(guest: &GuestSettings) -> Option<Self> {
        let shell = guest.shell?;
        let default = match shell {
            Shell::Posix => "/var/tmp/sandpool",
            Shell::PowerShell => r"C:\sandpool",
        };
        Some(Self { shell, folder: guest.work_dir.clone().unwrap_or(default.into()) })
    }

    pub fn path(&self, relative: &str) -> String {
        let separator = if self.folder.starts_with('/') { "/" } else { "\\" };
        format!("{}{separator}{}", self.folder.trim_end_matches(separator), relative.replace('/', separator))
    }

    /// Returns the folder for the scripts' own files. Each lease has its own, in case the template was made from a used VM.
    pub fn state_folder(&self, lease: Uuid) -> String {
        self.path(&format!(".sandpool/{}", lease.simple()))
    }
}
