//! `sandpool check`

use super::manifest::{Rules, objects, read_text};
use super::terminal::{Output, Tone, counted, note};
use crate::api::job::{AnalysisJobSpec, Sample};
use crate::api::pool::VmPoolSpec;
use crate::model::needs::{self, Feature, Need};
use crate::model::ranges::Claim;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// Check pools, jobs and profiles as the cluster would, with no cluster
#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if anything would be refused. Other kinds of object are passed over.

Examples:
  sandpool check pools/ jobs/nightly.yaml
  kustomize build overlays/production | sandpool check -")]
pub struct Arguments {
    /// Files, folders (their .yaml, .yml and .json files, at any depth), or - for standard input
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
pub struct Finding {
    severity: &'static str,
    file: String,
    object: Option<String>,
    pub message: String,
}

#[derive(Default)]
pub struct Review {
    pub findings: Vec<Finding>,
    /// Each pool, with its file.
    claims: Vec<(Claim, String)>,
    specs: HashMap<String, VmPoolSpec>,
    /// What jobs ask of pools, each with its job's file and title.
    needs: Vec<(Need, String, Option<String>)>,
    jobs: usize,
    pools: usize,
}

impl Review {
    fn report(&mut self, severity: &'static str, file: &str, object: Option<String>, message: String) {
        self.findings.push(Finding { severity, file: file.into(), object, message });
    }

    pub fn add(&mut self, rules: &mut Rules, file: &str, mut object: Value) -> Result<()> {
        let [kind, name] =
            [&object["kind"], &object["metadata"]["name"]].map(|text| text.as_str().unwrap_or("?").to_owned());
        let title = || Some(format!("{kind} {name}"));
        *(if kind == "VmPool" { &mut self.pools } else { &mut self.jobs }) += 1;
        let faults = rules.apply(&mut object)?;
        let spec = &object["spec"];
        if !faults.is_empty() {
            faults.into_iter().for_each(|fault| self.report("error", file, title(), fault));
        } else if kind == "VmPool" {
            if let Some(earlier) = self.claims.iter().position(|(claim, _)| claim.pool == name) {
                let (_, other) = self.claims.remove(earlier);
                self.report("warning", file, title(), format!("replaces the pool of this name in {other}"));
            }
            let spec = VmPoolSpec::deserialize(spec)?;
            self.claims.push((Claim::of(&name, &spec), file.into()));
            self.specs.insert(name, spec);
        } else if kind == "AnalysisProfile" {
            // As a client would copy it.
            let sample = Some(Sample { sha256: Some(String::new()), name: None });
            let spec = AnalysisJobSpec { sample, ttl_seconds_after_finished: None, ..Deserialize::deserialize(spec)? };
            self.add_job(file, title(), &spec);
        } else {
            self.add_job(file, title(), &AnalysisJobSpec::deserialize(spec)?);
        }
        Ok(())
    }

    fn add_job(&mut self, file: &str, title: Option<String>, spec: &AnalysisJobSpec) {
        if spec.ttl_seconds_after_finished.is_some() && spec.analysis_id.is_none() {
            let message = "has a TTL but no analysisId, so GitOps would create it again and run the sample again; set spec.analysisId";
            self.report("warning", file, title.clone(), message.into());
        }
        self.needs.extend(needs::needs(spec, 0).into_iter().map(|need| (need, file.into(), title.clone())));
    }

    /// The rules that hold between jobs and their pools.
    fn compare_jobs(&mut self) {
        for (need, file, title) in std::mem::take(&mut self.needs) {
            match self.specs.get(&need.pool).map(|pool| need.feature.is_in(pool)) {
                _ if need.feature == Feature::Impossible => self.report("error", &file, title, need.refusal),
                Some(true) => {}
                Some(false) => self.report("error", &file, title, need.refusal),
                None => {
                    self.report("warning", &file, title, format!("{}, which is not among these files", need.refusal))
                }
            }
        }
    }

    /// The rules that hold between pools.
    pub fn compare_pools(&mut self) {
        let (claims, files): (Vec<Claim>, Vec<String>) = std::mem::take(&mut self.claims).into_iter().unzip();
        for (index, claim) in claims.iter().enumerate() {
            let mut faults = claim.faults(&[&claims[..index], &claims[index + 1..]].concat()).join("; ");
            if faults.is_empty() {
                continue;
            }
            for (other, file) in claims.iter().zip(&files).filter(|(_, file)| **file != files[index]) {
                faults =
                    faults.replace(&format!("pool \"{}\"", other.pool), &format!("pool \"{}\" in {file}", other.pool));
            }
            self.report("error", &files[index], Some(format!("VmPool {}", claim.pool)), faults);
        }
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut files = Vec::new();
    for path in &arguments.paths {
        collect(path, &mut files).with_context(|| format!("cannot read {}", path.display()))?;
    }
    let (mut review, mut rules) = (Review::default(), Rules::new());
    for path in &files {
        let file = if path == "-" { "stdin".into() } else { path.display().to_string() };
        match read_text(path).and_then(|text| objects(&text)) {
            Err(error) => review.report("error", &file, None, format!("{error:#}")),
            Ok(objects) => {
                for object in objects {
                    if rules.concern(&object) {
                        review.add(&mut rules, &file, object)?;
                    }
                }
            }
        }
    }
    review.compare_pools();
    review.compare_jobs();

    let line = |Finding { severity, file, object, message }: &Finding| {
        let object = object.as_ref().map(|object| format!("{object}: ")).unwrap_or_default();
        (if *severity == "error" { Tone::Bad } else { Tone::Warning }, format!("{file}: {severity}: {object}{message}"))
    };
    arguments.output.print(&review.findings, || review.findings.iter().map(line).collect())?;
    let errors = review.findings.iter().filter(|finding| finding.severity == "error").count();
    let checked = format!(
        "{} and {} in {}",
        counted(review.pools, "pool"),
        counted(review.jobs, "job"),
        counted(files.len(), "file")
    );
    ensure!(errors == 0, "{} among {checked}", counted(errors, "fault"));
    ensure!(review.pools + review.jobs > 0, "found {checked}; each needs apiVersion: sandpool.dev/v1alpha1 and a kind");
    note(&format!("Checked {checked}: none would be refused."));
    Ok(())
}

/// Passes over hidden entries, such as `.git`, and links to folders, which could form a loop.
fn collect(path: &Path, files: &mut Vec<PathBuf>) -> std::io::Result<()> {
    if !path.is_dir() {
        files.extend((!files.iter().any(|file| file == path)).then(|| path.into()));
        return Ok(());
    }
    let mut entries = path.read_dir()?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(|entry| entry.file_name());
    for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let path = entry.path();
        let is_manifest = ["yaml", "yml", "json"]
            .iter()
            .any(|wanted| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(wanted)));
        if entry.file_type()?.is_dir() || (is_manifest && !path.is_dir()) {
            collect(&path, files)?;
        }
    }
    Ok(())
}
