//! What a job asks of its pools. A job that one of them cannot serve is refused before it takes any VM.

use crate::api::job::{Exec, Stage};
use serde::{Deserialize, Serialize};

/// The most bytes that Proxmox gives a program as its standard input.
const MAX_BARE_STDIN: usize = 65_536;

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Need {
    pub pool: String,
    pub feature: Feature,
    /// What to tell the job if the pool lacks it.
    pub refusal: String,
}

/// Each is stored as the name of the recipe's field that provides it.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    Workplace,
    /// No pool has it.
    Impossible,
}

pub fn needs(stages: &[Stage]) -> Vec<Need> {
    stages.iter().flat_map(|stage| [impossible_need(stage), shell_need(stage)]).flatten().collect()
}

pub fn shell_need(stage: &Stage) -> Option<Need> {
    let Stage { name, pool, .. } = stage;
    let why = beyond_bare_agent(stage.exec.as_ref()?)?;
    let refusal = format!("stage \"{name}\" {why}; set spec.guest.shell in pool \"{pool}\"");
    Some(Need { pool: pool.clone(), feature: Feature::Workplace, refusal })
}

fn beyond_bare_agent(exec: &Exec) -> Option<&'static str> {
    // Proxmox sends UTF-8 but counts characters, so its message to the agent loses its end. One byte can be spared.
    let extra_bytes: usize = exec.command.iter().map(|word| word.len() - word.chars().count()).sum();
    if extra_bytes > 1 {
        Some("has a command that is not ASCII, which Proxmox would corrupt")
    } else if exec.stdin.len() > MAX_BARE_STDIN {
        Some("has more than 65536 bytes of stdin, which Proxmox would refuse")
    } else {
        None
    }
}

fn impossible_need(stage: &Stage) -> Option<Need> {
    stage.exec.as_ref()?.command.iter().find(|word| word.contains('\0'))?;
    let name = &stage.name;
    let refusal =
        format!("stage \"{name}\" has a NUL character in its command, which no system can pass on; use stdin");
    Some(Need { pool: stage.pool.clone(), feature: Feature::Impossible, refusal })
}
