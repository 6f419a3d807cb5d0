//! The `AnalysisProfile` resource. Doc comments here are what `kubectl explain` prints.

use super::job::Stage;
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// A job's spec without its identity and its sample.
#[skip_serializing_none]
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "sandpool.dev",
    version = "v1alpha1",
    kind = "AnalysisProfile",
    namespaced,
    shortname = "ap",
    category = "sandpool",
    doc = "A way to analyse files. Clients copy it into an AnalysisJob. The files that it names stay in the store.",
    printcolumn(name = "Description", type_ = "string", json_path = ".spec.description"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    validation = Rule::new("has(self.queueTimeoutSeconds) || !self.stages.exists(s, s.keep)")
        .message("required when a stage has keep, since jobs that hold one VM and wait for another can block each other")
        .field_path(".queueTimeoutSeconds")
)]
#[serde(rename_all = "camelCase")]
pub struct AnalysisProfileSpec {
    /// What it is for.
    #[schemars(length(max = 1024))]
    pub description: Option<String>,
    /// As in an AnalysisJob.
    #[schemars(range(min = -1000, max = 1000))]
    pub priority: Option<i32>,
    /// As in an AnalysisJob.
    #[schemars(range(min = 0, max = 1000))]
    pub backoff_limit: Option<i32>,
    /// As in an AnalysisJob.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub queue_timeout_seconds: Option<i32>,
    /// As in an AnalysisJob.
    #[schemars(range(min = 0, max = i32::MAX))]
    pub ttl_seconds_after_finished: Option<i32>,
    /// Run in order, each on a fresh VM.
    #[schemars(length(min = 1, max = 16))]
    #[x_kube(validation = Rule::new("self.all(a, self.exists_one(b, b.name == a.name))").message("stage names must be unique"))]
    pub stages: Vec<Stage>,
}
