//! Starting a sample, what is seen of it, and its disks. Doc comments here are what `kubectl explain` prints.

use super::DNS_LABEL;
use super::conditions::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Detonate {
    /// The guest is watched for this long after the sample's start, whatever the sample does.
    #[schemars(range(min = 0, max = i32::MAX))]
    pub seconds: i32,
    /// The program and its arguments, which no shell interprets. `$(SAMPLE)` becomes the sample's path. Default: the sample is opened as the guest's system would open it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 1024)))]
    pub command: Vec<String>,
    /// Commands to run first, in order. The sample is started only if each exits with 0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub before: Vec<Words>,
    /// Commands to run when the watch has ended, in order, if the guest still answers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub after: Vec<Words>,
}

/// A program and its arguments, which no shell interprets.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Words(#[schemars(length(min = 1, max = 64), inner(length(max = 1024)))] pub Vec<String>);

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Disks {
    /// The name of an earlier stage.
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    pub from: String,
}

#[skip_serializing_none]
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Observation {
    /// `Started`, `Exited`, `Restarted`, `PoweredOff`, `AgentSilent` or `DiskFull`.
    #[serde(rename = "type")]
    pub what: Observed,
    /// When it was seen, which can be some seconds after it happened.
    pub time: Time,
    /// For `Exited`, the exit code. A POSIX shell gives 128 plus the number of a signal.
    pub exit_code: Option<i64>,
    /// What qualifies it. `Started` has a message only if the guest did not confirm the start.
    pub message: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum Observed {
    Started,
    Exited,
    Restarted,
    PoweredOff,
    AgentSilent,
    DiskFull,
}

impl Observed {
    pub(crate) const ALL: [Self; 6] =
        [Self::Started, Self::Exited, Self::Restarted, Self::PoweredOff, Self::AgentSilent, Self::DiskFull];
}
