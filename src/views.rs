//! Answers to questions about pools and jobs, shared by the command line and the web view. Nothing here renders.

pub mod account;
pub mod actions;
pub mod archive;
pub mod changes;
pub mod fleet;
pub mod history;
pub mod hold_request;
pub mod manifest;
pub mod network;
pub mod observed;
pub mod outputs;
pub mod refusal;
pub mod report;
pub mod runs;
pub mod screens;
pub mod search;
pub mod sizing;
pub mod submission;
pub mod timeline;
pub mod usable;
pub mod why;

use anyhow::{Context, Result};

/// Returns the pool of this name, or an error that lists the pools that exist.
pub fn find_pool<'a, P>(pools: &'a [P], name_of: impl Fn(&P) -> String, name: &str) -> Result<&'a P> {
    pools.iter().find(|pool| name_of(pool) == name).with_context(|| {
        match pools.iter().map(&name_of).collect::<Vec<_>>() {
            names if names.is_empty() => format!("there is no pool \"{name}\", nor any other; apply a VmPool first"),
            names => format!("there is no pool \"{name}\"; the pools are {}", names.join(", ")),
        }
    })
}
