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
    /// The guest's clock when the ticket was written.
    #[serde(default)]
    pub clock: GuestClock,
}

/// What a guest says of its own time. Either part is absent if the guest cannot tell.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct GuestClock {
    /// The seconds since 1970.
    pub time: Option<f64>,
    /// A text that changes whenever the guest boots.
    pub boot: Option<String>,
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

    pub fn separator(&self) -> &'static str {
        if self.folder.starts_with('/') { "/" } else { "\\" }
    }

    pub fn path(&self, relative: &str) -> String {
        let separator = self.separator();
        format!("{}{separator}{}", self.folder.trim_end_matches(separator), relative.replace('/', separator))
    }

    /// Returns the folder for the scripts' own files. Each lease has its own, in case the template was made from a used VM.
    pub fn state_folder(&self, lease: Uuid) -> String {
        self.path(&format!(".sandpool/{}", lease.simple()))
    }
}
