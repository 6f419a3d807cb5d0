//! The resources and their conditions. No I/O.

#![expect(clippy::duplicated_attributes, reason = "it takes two printer columns of one type for a mistake")]

pub mod conditions;
pub mod job;
pub mod pool;

use kube::CustomResourceExt;
use serde_json::{Value, json};

pub(crate) const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
pub(crate) const DNS_NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

pub(crate) fn is_name(text: &str) -> bool {
    regex::Regex::new(DNS_NAME).is_ok_and(|name| name.is_match(text))
}

/// Both CustomResourceDefinitions.
pub fn crds() -> [Value; 2] {
    [pool::VmPool::crd(), job::AnalysisJob::crd()].map(|crd| {
        let mut crd = json!(crd);
        let fields = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"];
        // Flux takes an object with no status for a healthy one.
        fields["status"]["default"] = json!({"observedGeneration": -1});
        crd
    })
}

/// What the API server fills in before the controller has seen an object.
fn never_observed() -> i64 {
    -1
}

/// A default for serde, which takes only functions.
fn number<const N: i32>() -> i32 {
    N
}
