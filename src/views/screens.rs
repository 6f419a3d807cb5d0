//! The VMs that a job has had, and whether each can still be seen.

use super::fleet::live_leases;
use crate::api::job::{AnalysisJob, StageStatus};
use crate::model::run::Run;
use serde::Serialize;

#[derive(Serialize)]
pub struct Screen {
    pub stage: String,
    pub vmid: i32,
    /// `running`, `kept`, `held`, `stopped` or `gone`.
    pub state: &'static str,
    pub remark: String,
}

pub fn of(job: &AnalysisJob) -> Vec<Screen> {
    let leases = live_leases(job);
    let status = job.status.clone().unwrap_or_default();
    let screen = |(shown, is_kept): (&StageStatus, bool)| {
        let (stage, vmid) = (shown.name.clone(), shown.vmid.filter(|_| !shown.replayed)?);
        let lease = leases.iter().find(|lease| lease.stage == stage && lease.vmid == Some(vmid));
        let state = if shown.stopped { "stopped" } else { lease.map_or("gone", |lease| lease.state) };
        let remark = match state {
            "held" => "The VM is held: it is unplugged, and paused until a console is opened. That is recorded.".into(),
            "stopped" => {
                format!("Stage {stage} ended{}, and VM {vmid} is stopped so that its disks can be read.", at(shown))
            }
            "gone" if is_kept => {
                let time = status.completion_time.as_ref().map(|time| format!(" at {:.0}", time.0));
                format!("The job ended{}, and VM {vmid} is gone.", time.unwrap_or_default())
            }
            "gone" => format!("Stage {stage} ended{}, and VM {vmid} is gone.", at(shown)),
            _ => "Opening the console is recorded.".into(),
        };
        Some(Screen { stage, vmid, state, remark })
    };
    let kept = job.spec.stages.iter().map(|stage| stage.keep);
    status.stages.iter().zip(kept).filter_map(screen).collect()
}

pub fn of_deleted(run: &Run) -> Vec<Screen> {
    let screen = |shown: &StageStatus| {
        let remark = format!("The job has been deleted, and VM {} goes with it.", shown.vmid?);
        Some(Screen { stage: shown.name.clone(), vmid: shown.vmid?, state: "gone", remark })
    };
    run.shown_stages().filter_map(screen).collect()
}

fn at(shown: &StageStatus) -> String {
    let reason = shown.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    shown.completion_time.as_ref().map(|time| format!(" at {:.0}{reason}", time.0)).unwrap_or_default()
}
