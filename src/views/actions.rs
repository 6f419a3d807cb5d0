//! What a person can do to a job as it stands.

use super::fleet::holdings;
use crate::api::job::AnalysisJob;
use serde::{Deserialize, Serialize};

/// Each names the stage that was shown, so that a job that has moved on meanwhile is spared.
#[derive(Serialize, Deserialize, Debug, PartialEq)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Action {
    /// Fail the job, and destroy the VMs that it is using.
    Cancel {
        stage: String,
    },
    Hold {
        stage: String,
    },
    /// Give a hold a new end.
    Retime {
        stage: String,
    },
    /// End a hold.
    Release {
        stage: String,
    },
}

pub fn open_to(job: &AnalysisJob) -> Vec<Action> {
    let held = holdings(job).into_iter().filter(|lease| lease.held_until.is_some());
    let on_holds =
        held.flat_map(|lease| [Action::Retime { stage: lease.stage.clone() }, Action::Release { stage: lease.stage }]);
    let current = job.status.as_ref().and_then(|status| status.stage.clone()).filter(|_| !job.is_finished());
    let on_current =
        current.into_iter().flat_map(|stage| [Action::Hold { stage: stage.clone() }, Action::Cancel { stage }]);
    on_holds.chain(on_current).collect()
}
