//! The resources and their conditions. No I/O.

#![expect(clippy::duplicated_attributes, reason = "it takes two printer columns of one type for a mistake")]

pub mod conditions;
pub mod containment;
pub mod detonation;
pub mod files;
pub mod job;
pub mod network;
pub mod pool;
pub mod profile;
pub mod sharing;

use kube::CustomResourceExt;
use serde_json::{Value, json};

pub(crate) const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
pub(crate) const DNS_NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

const BRIDGE: &str = "^[A-Za-z0-9][-A-Za-z0-9_.]*$";
const SHA256: &str = "^[0-9a-fA-F]{64}$";

/// Where the access API is.
pub const ACCESS: &str = "/apis/access.sandpool.dev/v1alpha1";
/// In its answer to a HEAD of a file.
pub(crate) const MAX_FILE_BYTES_HEADER: &str = "sandpool-max-file-bytes";

pub(crate) fn is_name(text: &str) -> bool {
    static NAME: std::sync::LazyLock<Option<regex::Regex>> =
        std::sync::LazyLock::new(|| regex::Regex::new(DNS_NAME).ok());
    text.len() <= 253 && NAME.as_ref().is_some_and(|name| name.is_match(text))
}

/// The CustomResourceDefinitions.
pub fn crds() -> [Value; 3] {
    [pool::VmPool::crd(), job::AnalysisJob::crd(), profile::AnalysisProfile::crd()].map(|crd| {
        let mut crd = json!(crd);
        let fields = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"];
        for immutable in ["/spec/properties/sample", "/spec/properties/stages"] {
            fields.pointer_mut(immutable).into_iter().for_each(drop_nulls);
        }
        // Flux takes an object with no status for a healthy one.
        if let Some(status) = fields.get_mut("status") {
            status["default"] = json!({"observedGeneration": -1});
        }
        crd
    })
}

/// Has the API server drop a null. To Kubernetes 1.30, an object that holds one differs from itself, and so an
/// immutable one would refuse every write to its job.
fn drop_nulls(schema: &mut Value) {
    if let Some(keys) = schema.as_object_mut() {
        keys.retain(|key, _| key != "nullable");
        keys.values_mut().for_each(drop_nulls);
    }
}

/// What the API server fills in before the controller has seen an object.
fn never_observed() -> i64 {
    -1
}

/// A default for serde, which takes only functions.
fn number<const N: i32>() -> i32 {
    N
}
