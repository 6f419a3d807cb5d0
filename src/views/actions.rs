//! What a person can do to a job as it stands.

use super::fleet::live_leases;
use crate::api::job::{AnalysisJob, Phase};
use crate::model::disks;
use crate::model::files::STREAMS;
use serde::{Deserialize, Serialize};

/// Something to do to a job. Each action names the stage that the user was shown.
#[derive(Serialize, Deserialize, Debug, PartialEq)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Action {
    /// Fail the job, and destroy the VMs that it is using.
    Cancel {
        stage: String,
    },
    /// End the stage now, read its outputs, and start no later one but those that read its disks.
    Stop {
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

/// Returns the actions that apply to the job in its present state.
pub fn open_to(job: &AnalysisJob) -> Vec<Action> {
    let held = live_leases(job).into_iter().filter(|lease| lease.held_until.is_some());
    let on_holds =
        held.flat_map(|lease| [Action::Retime { stage: lease.stage.clone() }, Action::Release { stage: lease.stage }]);
    let current = job.status.as_ref().and_then(|status| status.stage.clone()).filter(|_| !job.is_finished());
    let is_running = job.status.as_ref().is_some_and(|status| status.phase == Some(Phase::Running));
    let on_current = current.into_iter().flat_map(|stage| {
        let stop = is_running.then(|| Action::Stop { stage: stage.clone() });
        [Some(Action::Hold { stage: stage.clone() }), stop, Some(Action::Cancel { stage })]
    });
    on_holds.chain(on_current.flatten()).collect()
}

/// Returns the outputs and the disks, as `STAGE/NAME`, that only the job's VMs have, and that a cancel would lose.
pub fn unread_outputs(job: &AnalysisJob) -> Vec<String> {
    let mut unread = Vec::new();
    for (stage, shown) in job.spec.stages.iter().zip(job.status.iter().flat_map(|status| &status.stages)) {
        let is_running = shown.phase == Some(Phase::Running);
        let names = stage.all_outputs().map(|output| &*output.name).chain(stage.exec.iter().flat_map(|_| STREAMS));
        let outputs = names.filter(|name| is_running && shown.files.iter().all(|file| file.name != *name));
        let disks = ((is_running || shown.stopped) && disks::is_read(&stage.name, &job.spec.stages)).then_some("disks");
        unread.extend(outputs.chain(disks).filter(|_| !job.is_finished()).map(|name| format!("{}/{name}", stage.name)));
    }
    unread
}
