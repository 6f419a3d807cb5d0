//! What a person can do to a job as it stands.

use super::fleet::holdings;
use super::holding;
use crate::api::job::AnalysisJob;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Each names the stage that was shown, so that a job that has moved on meanwhile is spared.
#[derive(Serialize, Deserialize, Debug, PartialEq)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Action {
    /// Fail the job, and destroy its VMs.
    Cancel {
        stage: String,
    },
    /// Delete a job that waits.
    Withdraw {
        stage: String,
    },
    Hold {
        stage: String,
    },
    /// End a hold.
    Release {
        stage: String,
    },
}

pub fn open_to(job: &AnalysisJob) -> Vec<Action> {
    let (held, in_use): (Vec<_>, Vec<_>) = holdings(job).into_iter().partition(|lease| lease.held_until.is_some());
    let stage = job.status.as_ref().and_then(|status| status.stage.clone()).unwrap_or_default();
    let end = if in_use.is_empty() { Action::Withdraw { stage } } else { Action::Cancel { stage } };
    let hold =
        holding::request(job, None, Duration::ZERO).map(|request| Action::Hold { stage: request.stage.name.clone() });
    let releases = held.into_iter().map(|lease| Action::Release { stage: lease.stage });
    hold.into_iter().chain(releases).chain((!job.is_finished()).then_some(end)).collect()
}
