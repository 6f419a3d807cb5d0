//! The files that go into a stage and come out of it. Doc comments here are what `kubectl explain` prints.

use super::{DNS_LABEL, SHA256};
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub const DEFAULT_MAX_BYTES: u64 = 64 << 20;

#[skip_serializing_none]
#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[x_kube(
    validation = Rule::new("(has(self.sample) && self.sample ? 1 : 0) + (has(self.sha256) ? 1 : 0) + (has(self.text) ? 1 : 0) + (has(self.from) ? 1 : 0) == 1")
        .message("an input needs exactly one of sample, sha256, text and from"),
    validation = Rule::new("has(self.name) || (has(self.sample) && self.sample)").message("an input other than the sample needs a name")
)]
pub struct Input {
    /// Its file name in the guest. The sample's default is its own name, made safe.
    #[schemars(length(max = 64), regex(pattern = "^[A-Za-z0-9_]([A-Za-z0-9._-]*[A-Za-z0-9_-])?$"))]
    pub name: Option<String>,
    /// The job's sample, which must have a `sha256` and have been uploaded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sample: bool,
    /// A file that has been uploaded to this namespace.
    #[schemars(length(max = 64), regex(pattern = SHA256))]
    pub sha256: Option<String>,
    /// The file's content, up to 64 KiB.
    #[schemars(length(max = 65_536))]
    pub text: Option<String>,
    /// An output of an earlier stage, as `stage/output`. If that was optional and is missing, so is this.
    #[schemars(length(max = 127), regex(pattern = "^[-a-z0-9]+/[-a-z0-9]+$"))]
    pub from: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct OutputFile {
    /// A DNS label, unique within the stage. `stdout`, `stderr` and `screenshots` are taken.
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    pub name: String,
    /// Where it is in the guest: absolute, or relative to the pool's `guest.workDir`. A pattern, with `*`, `?` or `[…]`, gives a tar archive of what matches.
    #[schemars(length(min = 1, max = 1024))]
    pub path: String,
    /// The path is a folder, to be packed as a tar archive.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub archive: bool,
    /// The stage does not fail for want of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    /// A longer file is cut, and marked as `truncated`. Default: 64 MiB. The store's own limit also applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_bytes: Option<i64>,
}

/// A file from a guest that may run malware.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct File {
    /// The output's name.
    pub name: String,
    /// Of what is stored.
    pub sha256: String,
    /// Of what is stored.
    pub bytes: i64,
    /// It is not whole. It was cut at its limit, unless `incomplete` gives another cause.
    pub truncated: bool,
    /// What it lacks, or may lack, and why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<String>,
}

impl File {
    pub(crate) fn state(&self) -> &'static str {
        match (self.truncated, &self.incomplete) {
            (false, _) => "whole",
            (true, None) => "cut",
            (true, Some(_)) => "incomplete",
        }
    }

    pub fn marked_incomplete(self, why: Option<String>) -> Self {
        Self { truncated: self.truncated || why.is_some(), incomplete: why.or(self.incomplete), ..self }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct MissingFile {
    /// The output's name.
    pub name: String,
    /// Why it could not be had.
    pub message: String,
}
