//! What a caller and the access API tell each other about work in a leased VM. docs/exec.md describes it for other clients.
//!
//! A request is one line of JSON, followed by the input. The answer is one event on each line.

use super::text::{abridged, posix_quoted};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
use std::collections::BTreeMap;
use uuid::Uuid;

/// Linux allows a program about half as much, for its arguments and its environment together.
pub const LONGEST_CALL: usize = 4 << 20;

#[skip_serializing_none]
#[derive(Serialize, Deserialize, Clone, Debug)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    /// Of all the calls with one id, at most one is carried out, and each gets its result.
    pub id: Uuid,
    #[serde(flatten)]
    pub action: Action,
    pub user: Option<String>,
    pub cwd: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub timeout_seconds: Option<u32>,
    /// The most bytes that are wanted of a file, or of each of a command's streams.
    pub max_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    Command(Vec<String>),
    /// Send this file as standard output.
    Read(String),
    /// Store the input as this file.
    Write(String),
}

#[derive(Serialize, Deserialize, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    /// A piece of the stream, in Base64.
    Stdout(String),
    Stderr(String),
    /// The last event, unless there is an error instead.
    Exit(Exit),
    Error(Fault),
}

#[derive(Serialize, Deserialize, Debug, PartialEq)]
pub struct Exit {
    pub code: i64,
    /// Whether a stream was cut at its limit.
    pub truncated: bool,
}

#[derive(Serialize, Deserialize, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    NotFound,
    IsAFolder,
    PermissionDenied,
    NoSuchUser,
    TimedOut,
    TooLarge,
    LeaseEnded,
    /// The command may have run, and how it ended cannot be known.
    ResultLost,
    /// The same call is worth another try.
    Unavailable,
    Failed,
}

impl FaultKind {
    pub fn because(self, message: impl ToString) -> Fault {
        Fault { kind: self, message: message.to_string() }
    }
}

impl Call {
    pub fn new(action: Action) -> Self {
        let (user, cwd, env, timeout_seconds, max_bytes) = Default::default();
        Self { id: Uuid::new_v4(), action, user, cwd, env, timeout_seconds, max_bytes }
    }

    /// Returns why no guest could carry out the call, if that is so.
    pub fn objection(&self) -> Option<&'static str> {
        let (_, words) = self.action.parts();
        let is_variable = |name: &String| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let mut texts = words.iter().chain(&self.user).chain(&self.cwd).chain(self.env.values());
        let objections = [
            (words.first().is_none_or(String::is_empty), "the program or the path is empty"),
            (
                texts.any(|text| text.contains('\0')),
                "a word, a path or a value has a NUL, which no program can be given",
            ),
            (
                !self.env.keys().all(is_variable),
                "a variable's name must be letters, digits and _, and not begin with a digit",
            ),
            (
                self.user.as_ref().is_some_and(|user| user.is_empty() || user.starts_with('-') || user.len() > 256),
                "that is no user's name",
            ),
            (self.timeout_seconds == Some(0), "the timeout must be a second or more"),
        ];
        objections.into_iter().find_map(|(applies, why)| applies.then_some(why))
    }

    /// Returns what history keeps of the call. The environment and the input are left out, since secrets travel in those.
    pub fn summary(&self) -> String {
        let is_plain =
            |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,".contains(c));
        let (verb, words) = self.action.parts();
        let words =
            Vec::from_iter(words.iter().map(|word| if is_plain(word) { word.clone() } else { posix_quoted(word) }));
        let user = self.user.as_ref().map(|user| format!(" as {user}")).unwrap_or_default();
        abridged(&format!("{verb}{user}: {}", words.join(" ")), 1024)
    }
}

impl Action {
    /// Returns the verb that the guest's scripts know, and the command or the path.
    pub fn parts(&self) -> (&'static str, &[String]) {
        match self {
            Self::Command(words) => ("exec", words),
            Self::Read(path) => ("read", std::slice::from_ref(path)),
            Self::Write(path) => ("write", std::slice::from_ref(path)),
        }
    }
}
