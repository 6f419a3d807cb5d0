//! Judging a set of manifests: each by its CRD, and then all together.

use crate::api::job::{AnalysisJob, AnalysisJobSpec, Sample, Stage};
use crate::api::pool::{VmPool, VmPoolSpec};
use crate::cli::shared::manifest::{Rules, objects, read_text};
use crate::cli::shared::terminal::{Line, Tone, counted};
use crate::model::ranges::Claim;
use crate::model::{lints, needs};
use anyhow::Result;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

#[derive(Serialize)]
pub struct Finding {
    severity: &'static str,
    file: String,
    object: Option<String>,
    pub message: String,
}

impl Finding {
    pub fn is_error(&self) -> bool {
        self.severity == "error"
    }

    pub fn line(&self) -> Line {
        let Self { severity, file, object, message } = self;
        let object = object.as_ref().map(|object| format!("{object}: ")).unwrap_or_default();
        (if self.is_error() { Tone::Bad } else { Tone::Warning }, format!("{file}: {severity}: {object}{message}"))
    }
}

/// The file and the object that a finding is about.
#[derive(Clone)]
struct Location {
    file: String,
    object: Option<String>,
}

impl Location {
    fn finding(&self, severity: &'static str, message: String) -> Finding {
        Finding { severity, file: self.file.clone(), object: self.object.clone(), message }
    }
}

/// An object's kind, namespace and name.
type Key = [String; 3];

/// How many objects of each kind were read, valid or not.
#[derive(Default)]
pub struct Seen {
    pub pools: usize,
    pub jobs: usize,
    pub profiles: usize,
}

impl Seen {
    pub fn is_nothing(&self) -> bool {
        self.pools + self.jobs + self.profiles == 0
    }
}

impl std::fmt::Display for Seen {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let kinds = [(self.pools, "pool"), (self.jobs, "job"), (self.profiles, "profile")];
        let counts =
            Vec::from_iter(kinds.into_iter().filter(|(count, _)| *count > 0).map(|(count, kind)| counted(count, kind)));
        match counts.split_last() {
            None => write!(f, "no pool, job or profile"),
            Some((only, [])) => write!(f, "{only}"),
            Some((last, others)) => write!(f, "{} and {last}", others.join(", ")),
        }
    }
}

#[derive(Default)]
pub struct Review {
    pub findings: Vec<Finding>,
    pub files: usize,
    pub seen: Seen,
    /// The existing objects, which manifests with the same key replace.
    earlier: HashMap<Key, Value>,
    /// The namespace of an object whose manifest names none.
    namespace: String,
    pools: Vec<(VmPool, Location)>,
    jobs: Vec<(AnalysisJob, Location)>,
    /// Each profile, as the job spec that a client would make from it.
    profiles: Vec<(AnalysisJobSpec, Location)>,
}

impl Review {
    /// Starts a review of manifests that are applied on top of these existing objects.
    pub fn after(pools: &[VmPool], jobs: &[AnalysisJob], namespace: &str) -> Self {
        let review = Self { namespace: namespace.into(), ..Self::default() };
        let objects =
            pools.iter().map(|pool| serde_json::json!(pool)).chain(jobs.iter().map(|job| serde_json::json!(job)));
        Self { earlier: objects.map(|object| (review.key(&object), object)).collect(), ..review }
    }

    fn key(&self, object: &Value) -> Key {
        let namespace =
            object["metadata"]["namespace"].as_str().filter(|_| object["kind"] != "VmPool").unwrap_or(&self.namespace);
        [object["kind"].as_str().unwrap_or("?"), namespace, object["metadata"]["name"].as_str().unwrap_or("?")]
            .map(Into::into)
    }

    pub fn read(mut self, paths: &[PathBuf]) -> Result<Self> {
        let (mut files, mut rules) = (Vec::new(), Rules::new());
        paths.iter().for_each(|path| find_manifests(path, &mut files));
        for path in &files {
            let file = if path == "-" { "stdin".into() } else { path.display().to_string() };
            let mut objects = read_text(path).and_then(|text| objects(&text)).unwrap_or_else(|error| {
                let location = Location { file: file.clone(), object: None };
                self.findings.push(location.finding("error", format!("{error:#}")));
                Vec::new()
            });
            objects.retain(|object| rules.is_ours(object));
            objects.into_iter().try_for_each(|object| self.add(&mut rules, &file, object))?;
        }
        Ok(Self { files: files.len(), ..self })
    }

    pub fn add(&mut self, rules: &mut Rules, file: &str, mut object: Value) -> Result<()> {
        let key = self.key(&object);
        let [kind, _, name] = &key;
        let location = Location { file: file.into(), object: Some(format!("{kind} {name}")) };
        match &**kind {
            "VmPool" => self.seen.pools += 1,
            "AnalysisProfile" => self.seen.profiles += 1,
            _ => self.seen.jobs += 1,
        }
        let faults = rules.apply(&mut object, self.earlier.get(&key))?;
        let spec = &object["spec"];
        if !faults.is_empty() {
            self.findings.extend(faults.into_iter().map(|fault| location.finding("error", fault)));
        } else if kind == "VmPool" {
            if let Some(earlier) = self.pools.iter().position(|(pool, _)| pool.name_any() == *name) {
                let (_, other) = self.pools.remove(earlier);
                self.findings
                    .push(location.finding("warning", format!("replaces the pool of this name in {}", other.file)));
            }
            let status = Deserialize::deserialize(&object["status"]).ok();
            self.pools.push((VmPool { status, ..VmPool::new(name, Deserialize::deserialize(spec)?) }, location));
        } else if kind == "AnalysisProfile" {
            let sample = Some(Sample { sha256: Some(String::new()), name: None });
            let spec = AnalysisJobSpec { sample, ttl_seconds_after_finished: None, ..Deserialize::deserialize(spec)? };
            self.profiles.push((spec, location));
        } else {
            let mut job = AnalysisJob::new(name, Deserialize::deserialize(spec)?);
            job.metadata.namespace = object["metadata"]["namespace"].as_str().map(Into::into);
            self.jobs.push((job, location));
        }
        Ok(())
    }

    pub fn pools(&self) -> Vec<VmPool> {
        self.pools.iter().map(|(pool, _)| pool.clone()).collect()
    }

    pub fn jobs(&self) -> Vec<AnalysisJob> {
        self.jobs.iter().map(|(job, _)| job.clone()).collect()
    }

    /// Returns the stages of all the jobs and profiles.
    pub fn stages(&self) -> Vec<&[Stage]> {
        let specs = self.jobs.iter().map(|(job, _)| &job.spec).chain(self.profiles.iter().map(|(spec, _)| spec));
        specs.map(|spec| &spec.stages[..]).collect()
    }

    /// Checks the pools against each other, such as for overlapping ranges, and lints each one.
    pub fn compare_pools(&mut self) {
        let claims = Vec::from_iter(self.pools.iter().map(|(pool, _)| Claim::of(&pool.name_any(), &pool.spec)));
        for (index, (claim, (pool, location))) in claims.iter().zip(&self.pools).enumerate() {
            let others = [&claims[..index], &claims[index + 1..]].concat();
            let mut faults = claim.faults(Some(claim.range), &others).join("; ");
            for (other, Location { file, .. }) in self.pools.iter().filter(|(_, other)| other.file != location.file) {
                let name = format!("pool \"{}\"", other.name_any());
                faults = faults.replace(&name, &format!("{name} in {file}"));
            }
            self.findings.extend((!faults.is_empty()).then(|| location.finding("error", faults)));
            let withheld = others.iter().filter(|other| claim.take_from.contains(&other.pool)).filter_map(|giver| {
                let vmids = giver.range.shared_with(claim.range)?;
                Some(format!(
                    "does not get vmids {vmids} while they are in the range of pool \"{}\"; shrink that",
                    giver.pool
                ))
            });
            let warnings = lints::of_pool(&claim.pool, &pool.spec).into_iter().chain(withheld);
            self.findings.extend(warnings.map(|warning| location.finding("warning", warning)));
        }
    }

    /// Checks the jobs and profiles against their pools, which may also be among `others`.
    pub fn compare_jobs(&mut self, others: &[VmPool]) {
        let pools = others.iter().chain(self.pools.iter().map(|(pool, _)| pool));
        let pools: HashMap<String, &VmPoolSpec> = pools.map(|pool| (pool.name_any(), &pool.spec)).collect();
        let jobs = self.jobs.iter().map(|(job, location)| (&job.spec, location));
        for (spec, location) in jobs.chain(self.profiles.iter().map(|(spec, location)| (spec, location))) {
            self.findings.extend(
                judge_job(spec, &pools).into_iter().map(|(severity, message)| location.finding(severity, message)),
            );
        }
    }
}

fn judge_job(spec: &AnalysisJobSpec, pools: &HashMap<String, &VmPoolSpec>) -> Vec<(&'static str, String)> {
    let pool_named = |name: &str| pools.get(name).copied();
    let mut findings = Vec::from_iter(lints::of_job(spec, pool_named).into_iter().map(|lint| ("warning", lint)));
    if spec.ttl_seconds_after_finished.is_some() && spec.analysis_id.is_none() {
        let message = "has a TTL but no analysisId: under GitOps it would run again, so there the TTL is not applied; set spec.analysisId";
        findings.push(("warning", message.into()));
    }
    for stage in spec
        .stages
        .iter()
        .flat_map(Stage::and_gateway)
        .filter(|stage| !pools.is_empty() && !pools.contains_key(&stage.pool))
    {
        let unknown = format!("stage \"{}\" names pool \"{}\", which is not among these", stage.name, stage.pool);
        findings.push(match lints::likely_meant(&stage.pool, pools.keys().map(String::as_str)) {
            Some(meant) => ("error", format!("{unknown}; write \"{meant}\", or include the pool's own manifest")),
            None => ("warning", format!("{unknown}; the job waits until there is one")),
        });
    }
    let unmet = needs::needs(spec, 0).into_iter().filter(|need| need.is_met(pool_named) == Some(false));
    findings.extend(unmet.map(|need| ("error", need.refusal)));
    findings
}

/// Adds the manifests under `path` to `files`, passing over hidden entries, such as `.git`, and links to folders,
/// which could form a loop.
/// A folder that cannot be listed counts as a file, so that it is reported with the others.
fn find_manifests(path: &Path, files: &mut Vec<PathBuf>) {
    let Ok(mut entries) = path.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>) else {
        return files.extend((!files.iter().any(|file| file == path)).then(|| path.into()));
    };
    entries.sort_by_key(|entry| entry.file_name());
    for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let path = entry.path();
        let is_manifest = ["yaml", "yml", "json"]
            .iter()
            .any(|wanted| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(wanted)));
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) || (is_manifest && !path.is_dir()) {
            find_manifests(&path, files);
        }
    }
}
