//! Finding runs through the access API, by whatever a user knows of them.

use super::outputs::evidence;
use crate::kubernetes::access::Access;
use crate::model::run::Run;
use crate::store::runs::RunFilter;
use anyhow::{Result, bail, ensure};

/// A shorter start of a hash is too likely to be another sample's.
const SHORTEST_HASH: usize = 8;

/// Returns the latest runs, in one namespace or in all, of the job, the `analysisId` or the sample that `key` names.
pub async fn named(access: &Access, namespace: Option<&str>, key: &str) -> Result<Vec<Run>> {
    let is_hash = key.len() >= SHORTEST_HASH && key.chars().all(|c| c.is_ascii_hexdigit());
    let filter = RunFilter {
        sample: is_hash.then(|| key.into()),
        analysis: key.parse().ok(),
        job: Some(key.into()),
        ..RunFilter::default()
    };
    matching(access, namespace, &filter).await
}

pub async fn matching(access: &Access, namespace: Option<&str>, filter: &RunFilter) -> Result<Vec<Run>> {
    let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    access.list(&format!("{scope}/runs"), filter).await
}

/// Which of a sample's or an analysis's runs is meant. A job's name always stands for its latest run.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Latest,
    /// The latest that has finished with outputs, since one that never got a VM must not hide a result.
    Result,
}

/// Picks the run that a user who gave `key` is shown.
pub fn choose<'a>(runs: &'a [Run], key: &str, wanted: Wanted) -> Result<Option<&'a Run>> {
    let Some(latest) = runs.first() else { return Ok(None) };
    let is_elsewhere = |run: &Run| run.namespace != latest.namespace;
    ensure!(!runs.iter().any(is_elsewhere), "more than one namespace has runs of {key}; choose one with -n");
    let is_by_hash = |run: &Run| run.sha256().is_some_and(|sha256| sha256.starts_with(&key.to_lowercase()));
    ensure!(
        runs.iter().all(|run| !is_by_hash(run) || run.sha256() == latest.sha256()),
        "more than one sample's SHA-256 begins with {key}; give more of it"
    );
    let is_wanted =
        |run: &&Run| run.job == key || (wanted == Wanted::Result && run.is_finished() && !evidence(run).is_empty());
    match runs.iter().find(is_wanted).unwrap_or(latest) {
        Run { erased: Some(erased), .. } => bail!("its sample was {erased}, with all that its runs had stored"),
        run => Ok(Some(run)),
    }
}
