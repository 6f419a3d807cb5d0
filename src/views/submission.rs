//! Making the job that analyses a file, from a profile or from a job's spec.

use super::usable::{self, UsablePool};
use crate::api::job::{AnalysisJob, AnalysisJobSpec, Sample, Stage};
use crate::api::pool::VmPool;
use crate::api::profile::AnalysisProfile;
use crate::kubernetes::access::Access;
use crate::model::digest::sha256;
use crate::model::files::safe_name;
use crate::model::identity::work_of;
use crate::model::{lints, needs};
use anyhow::{Result, ensure};
use kube::ResourceExt;
use serde_json::json;
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

/// How long the controller is given to read the template of a pool that is new or has changed.
const TEMPLATE_WAIT: Duration = Duration::from_secs(20);

/// The label that groups the jobs of one submission.
pub const BATCH: &str = "sandpool.dev/batch";

/// A job's spec or a profile's, ready to be given a sample.
#[derive(Clone)]
pub struct JobTemplate(pub AnalysisJobSpec);

impl JobTemplate {
    pub fn of(spec: &impl serde::Serialize) -> Result<Self> {
        let spec: AnalysisJobSpec = serde_json::from_value(json!(spec))?;
        let takes_sample = spec.stages.iter().flat_map(Stage::all_inputs).any(|input| input.sample);
        ensure!(takes_sample, "no stage would get the file; give one of them inputs: [{{sample: true}}]");
        ensure!(
            spec.analysis_id.is_none(),
            "each file needs an analysisId of its own; remove it, and pass --once to have one derived"
        );
        Ok(Self(spec))
    }

    pub fn of_profile(profile: &AnalysisProfile) -> Result<Self> {
        let Self(spec) = Self::of(&profile.spec)?;
        Ok(Self(AnalysisJobSpec { profile: profile.metadata.name.clone(), ..spec }))
    }

    /// Has each stage and gateway that names one of the `old` pools use the `new` one. Two pools can be swapped.
    pub fn replace_pools(&mut self, replacements: &[(&str, &str)]) -> Result<()> {
        let used = BTreeSet::from_iter(self.0.stages.iter().flat_map(Stage::pools).map(String::as_str));
        for (old, _) in replacements {
            ensure!(used.contains(old), "no stage uses pool \"{old}\"; they use {}", Vec::from_iter(used).join(", "));
        }
        for stage in &mut self.0.stages {
            for pool in std::iter::once(&mut stage.pool).chain(stage.gateway.as_mut().map(|gateway| &mut gateway.pool))
            {
                replacements.iter().find(|(old, _)| old == pool).into_iter().for_each(|(_, new)| *pool = (*new).into());
            }
        }
        Ok(())
    }

    /// Returns the fingerprints of all the templates that a job can get. Waits for those of a pool that has just been made or changed.
    pub async fn fingerprints(&self, access: &Access) -> Result<Vec<String>> {
        let began = Instant::now();
        loop {
            match self.fingerprints_in(&usable::pools(access, &access.namespace).await?) {
                Err(_) if began.elapsed() < TEMPLATE_WAIT => sleep(Duration::from_millis(250)).await,
                fingerprints => return fingerprints,
            }
        }
    }

    fn fingerprints_in(&self, pools: &[UsablePool]) -> Result<Vec<String>> {
        let mut fingerprints = Vec::new();
        for name in self.0.stages.iter().flat_map(Stage::pools) {
            let templates =
                pools.iter().find(|listed| listed.pool == *name).map_or(&[][..], |listed| &listed.templates);
            ensure!(
                !templates.is_empty(),
                "this namespace has no pool \"{name}\" whose latest spec and template the controller has read; see sandpool status"
            );
            fingerprints.extend(templates.iter().map(|template| template.fingerprint.clone()));
        }
        Ok(fingerprints)
    }

    /// Fails if the template's jobs could never run, so that no file is uploaded in vain. Returns warnings.
    pub fn check(&self, pools: &[VmPool]) -> Result<Vec<String>> {
        for name in self.0.stages.iter().flat_map(Stage::pools) {
            super::find_pool(pools, ResourceExt::name_any, name)?;
        }
        let pool_named = |name: &str| pools.iter().find(|pool| pool.name_any() == name).map(|pool| &pool.spec);
        for need in needs::needs(&self.job("", "", "", None).spec, 0) {
            ensure!(need.is_met(pool_named) != Some(false), "{}", need.refusal);
        }
        Ok(lints::of_job(&self.0, pool_named))
    }

    /// Makes the job for one file. `once` has the templates' fingerprints. With it, the same file under the same name,
    /// analysed in the same way on the same templates, gets the same `analysisId`.
    pub fn job(&self, namespace: &str, name: &str, hash: &str, once: Option<&[String]>) -> AnalysisJob {
        let sample = Sample { sha256: Some(hash.into()), name: Some(name.into()) };
        let work = Vec::from_iter(self.0.stages.iter().map(work_of));
        let identity = sha256(json!([namespace, sample, work, once]).to_string());
        let analysis_id = Uuid::try_parse(&identity[..32]).ok().filter(|_| once.is_some());
        let mut job = AnalysisJob::new("", AnalysisJobSpec { sample: Some(sample), analysis_id, ..self.0.clone() });
        let ascii = safe_name(name).to_lowercase();
        let words: Vec<&str> =
            ascii.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let stem = if words.is_empty() { "sample".into() } else { words.join("-") };
        (job.metadata.name, job.metadata.generate_name) =
            (None, Some(format!("{}-", stem[..stem.len().min(40)].trim_end_matches('-'))));
        job
    }
}
