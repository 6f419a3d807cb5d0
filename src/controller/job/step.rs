//! What the planners and the steps of all phases share.

use crate::api::files::File;
use crate::api::job::{AnalysisJob, Output, Stage};
use crate::model::identity::storable;
use crate::model::reasons::Wait;
use crate::runtime::queue::Next;
use crate::store::phases::{Ending, HandOver, Outcome, Rows, StageRow};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The stage that a job has reached: its spec, and its row, which is the last of the job's rows.
#[derive(Clone, Copy, Debug)]
pub struct Current<'a> {
    pub job: &'a AnalysisJob,
    pub spec: &'a Stage,
    pub rows: &'a [StageRow],
    pub row: &'a StageRow,
}

/// What a planner decides. `Step` is what only its own phase can do.
#[derive(Debug)]
pub enum Plan<Step> {
    Take(Step),
    End(Ending),
    /// Give the stage its job's priority and this deferral.
    Requeue(Option<Wait>),
    /// Write the status, and then plan again.
    Report,
    /// Write the status, and then sleep until woken, or for at most this long.
    Wait(Option<Duration>),
}

/// What the loop does once a step has been taken.
pub enum AfterStep {
    /// Plan again at once, from these rows.
    Replan(Rows),
    /// Read the rows again, and then plan.
    Reread,
    /// Write the status, and then sleep until woken, or for at most this long.
    Wait(Option<Duration>),
    /// Write the status from these rows, and try again after this long.
    Retry(Rows, Duration),
}

/// How a command ended. A stage's row holds this as JSON, so a field that is added needs a default.
#[derive(Serialize, Deserialize, Default)]
pub struct CommandResult {
    pub exit_code: Option<i64>,
    pub signal: Option<i64>,
    pub output: Option<Output>,
    /// The SHA-256 of all of stdout and of stderr, if a script saw them to their end.
    #[serde(default)]
    pub hashes: [Option<String>; 2],
    #[serde(default)]
    pub still_open: [bool; 2],
}

impl<'a> Current<'a> {
    pub fn of(job: &'a AnalysisJob, rows: &'a [StageRow]) -> Option<Self> {
        let row = rows.last()?;
        Some(Self { job, spec: job.spec.stages.get(row.position)?, rows, row })
    }

    /// A stage's hand-over as the job's status shows it. The status is a second record, which survives a restore.
    pub fn shown_hand_over(self, position: usize) -> Option<HandOver> {
        let shown = self.job.status.as_ref()?.stages.get(position)?;
        Some(HandOver {
            at: shown.start_time.as_ref()?.0,
            vmid: shown.vmid,
            node: shown.node.as_deref().map(storable),
            addresses: shown.addresses.iter().map(|address| (storable(&address.ip), storable(&address.mac))).collect(),
            ..HandOver::default()
        })
    }

    pub fn is_hand_over_shown(self) -> bool {
        self.shown_hand_over(self.row.position).is_some()
    }
}

impl<Step> Plan<Step> {
    pub fn map<Other>(self, wrap: impl FnOnce(Step) -> Other) -> Plan<Other> {
        match self {
            Self::Take(step) => Plan::Take(wrap(step)),
            Self::End(ending) => Plan::End(ending),
            Self::Requeue(deferral) => Plan::Requeue(deferral),
            Self::Report => Plan::Report,
            Self::Wait(pause) => Plan::Wait(pause),
        }
    }
}

impl From<Next> for AfterStep {
    fn from(next: Next) -> Self {
        if let Next::After(pause) = next { Self::Wait(Some(pause)) } else { Self::Reread }
    }
}

pub fn success(stage: &Stage, outcome: Outcome) -> Ending {
    Ending { keep: stage.keep && outcome == Outcome::Succeeded, ..Ending::of(outcome) }
}

/// The stored outputs of the earlier stage of this name.
pub fn files_of(rows: &[StageRow], stage: &str) -> Vec<File> {
    let ended = rows.iter().find(|row| row.name == stage).and_then(StageRow::ended);
    ended.map(|ended| ended.outputs.files.clone()).unwrap_or_default()
}
