//! A GitOps tool makes a deleted job again. Without an `analysisId`, that would run its sample again.

use crate::api::job::AnalysisJob;
use kube::ResourceExt;

/// The labels and annotations by which Flux, Argo CD, Helm, Fleet, Config Sync, kapp and kubectl know their objects.
const MARKS: [&str; 10] = [
    "kustomize.toolkit.fluxcd.io/name",
    "helm.toolkit.fluxcd.io/name",
    "argocd.argoproj.io/tracking-id",
    "argocd.argoproj.io/instance",
    "meta.helm.sh/release-name",
    "objectset.rio.cattle.io/hash",
    "configmanagement.gke.io/managed",
    "kapp.k14s.io/app",
    "applyset.kubernetes.io/part-of",
    // This is the only mark that Argo CD 2 leaves by default.
    "app.kubernetes.io/instance",
];

/// Returns why the job must not be deleted when its time to live is over, if there is a reason.
pub fn ttl_objection(job: &AnalysisJob) -> Option<String> {
    // No tool can tell that a job with a generated name is missing.
    let could_run_again = job.spec.analysis_id.is_none() && job.metadata.generate_name.is_none();
    job.spec.ttl_seconds_after_finished.filter(|_| could_run_again)?;
    let mark = MARKS.iter().find(|mark| job.labels().contains_key(**mark) || job.annotations().contains_key(**mark))?;
    Some(format!(
        "ttlSecondsAfterFinished is not applied: by {mark}, a GitOps tool manages this job and would run it again; \
         remove the job from Git, and give new ones an analysisId"
    ))
}
