//! What a person can do to a job as it stands.

use super::fleet::live_leases;
use super::hold_request;
use crate::api::job::{AnalysisJob, Phase, finish_annotation};
use crate::kubernetes::{annotate, user_name};
use crate::model::files::STREAMS;
use crate::model::{disks, finish};
use anyhow::Result;
use kube::{Api, ResourceExt};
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

impl Action {
    /// Says what the action would do to the job as it stands.
    pub fn effect(&self, job: &AnalysisJob) -> Vec<String> {
        let general = match self {
            Self::Stop { .. } => {
                "The stage ends now, and its outputs are read and kept. Of the later stages, only those that read its disks still run. The job then fails."
            }
            Self::Cancel { .. } => {
                "The job fails, and the VMs that it is using are destroyed. A VM that is held already stays."
            }
            Self::Hold { stage } if disks::is_read(stage, &job.spec.stages) => hold_request::ONLY_ITS_DISKS,
            Self::Hold { .. } => {
                "When its stage ends or is stopped, the VM is kept for this long, unplugged and paused, if its pool can still spare it."
            }
            Self::Retime { .. } => "The held VM is destroyed this long from now, even if that is sooner than before.",
            Self::Release { .. } => "The held VM is destroyed, with all that is in it.",
        };
        let losses = losses_by_cancel(job).into_iter().filter(|_| matches!(self, Self::Cancel { .. }));
        [general.into()].into_iter().chain(losses.map(|loss| format!("{loss}. A stop would keep that."))).collect()
    }
}

/// Stops or releases the job, in the user's name. `request` is the value of the stage's `finish` annotation.
pub async fn end(kube: &kube::Client, job: &AnalysisJob, stage: &str, request: &str) -> Result<AnalysisJob> {
    let (key, author_key, user) = (finish_annotation(stage), finish::author_annotation(request), user_name(kube).await);
    let annotations =
        Vec::from_iter([(&*key, request)].into_iter().chain(user.as_deref().map(|user| (&*author_key, user))));
    annotate(&Api::namespaced(kube.clone(), &job.namespace().unwrap_or_default()), job, &annotations).await
}

/// Says what a cancel would lose and a stop would keep.
pub fn losses_by_cancel(job: &AnalysisJob) -> Vec<String> {
    let unread = unread_outputs(job).join(", ");
    let unread = (!unread.is_empty()).then(|| format!("the evidence in its VM would be lost ({unread})"));
    let running = live_leases(job).into_iter().filter(|lease| lease.state == "running");
    let holds = running.filter_map(|lease| {
        hold_request::awaited(job, job.spec.stages.iter().find(|stage| stage.name == lease.stage)?)?;
        Some(format!("VM {} would be destroyed, although it is to be held", lease.vmid?))
    });
    unread.into_iter().chain(holds).collect()
}

/// Returns the outputs and the disks, as `STAGE/NAME`, that only the job's VMs have, and that a cancel would lose.
fn unread_outputs(job: &AnalysisJob) -> Vec<String> {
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
