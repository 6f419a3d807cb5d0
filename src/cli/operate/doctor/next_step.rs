//! The next step on the way from a new installation to a first report.

use super::Findings;
use crate::api::pool::VmPool;
use crate::api::profile::AnalysisProfile;
use crate::kubernetes::call;
use crate::views::submission::JobTemplate;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};

const EXAMPLE: &str = "examples/profiles.yaml";

/// How far an installation has come.
pub enum Progress {
    /// There is no pool, and no Secret for one to use.
    NoToken,
    NoPool,
    NoFileStore,
    /// No profile has pools that can run it.
    NoProfile,
    Ready {
        namespace: String,
        profile: String,
    },
    /// The user may not look at what decides this.
    Unknown,
}

/// What `doctor` has found of an installation. A part is `None` if the user may not look at it.
pub struct Installation<'a> {
    pub namespace: Option<&'a str>,
    pub has_file_store: Option<bool>,
    pub pools: &'a [VmPool],
    pub profiles: Option<&'a [AnalysisProfile]>,
}

impl Installation<'_> {
    pub async fn progress(&self, kube: &kube::Client) -> Progress {
        if self.pools.is_empty() {
            let secrets = Api::<Secret>::namespaced(kube.clone(), self.namespace.unwrap_or(kube.default_namespace()));
            let is_absent = matches!(call(secrets.get_metadata_opt("proxmox")).await, Ok(None));
            return if is_absent { Progress::NoToken } else { Progress::NoPool };
        }
        let can_run = |profile: &&AnalysisProfile| {
            JobTemplate::of(&profile.spec).and_then(|template| template.check(self.pools)).is_ok()
        };
        match (self.has_file_store, self.profiles) {
            (Some(false), _) => Progress::NoFileStore,
            (_, Some(profiles)) => profiles.iter().find(can_run).map_or(Progress::NoProfile, |profile| {
                Progress::Ready { namespace: profile.namespace().unwrap_or_default(), profile: profile.name_any() }
            }),
            (_, None) => Progress::Unknown,
        }
    }
}

impl Progress {
    pub fn add_next_step(&self, findings: &mut Findings) {
        let step = match self {
            _ if findings.faults() > 0 => "mend the first fault above, and run sandpool doctor again".into(),
            Self::NoToken => format!(
                "import the tools image, run what sandpool grants {EXAMPLE} prints, and put that token in the Secret \"proxmox\"; docs/tutorial.md has the commands"
            ),
            Self::NoPool => format!("kubectl apply -f {EXAMPLE}"),
            Self::NoFileStore => {
                "to analyse files, upgrade the chart with --reset-then-reuse-values --set files.bundled.enabled=true,api.enabled=true; docs/install.md has other stores".into()
            }
            Self::NoProfile => format!("to analyse files, apply a profile and pools that can run it, such as {EXAMPLE}"),
            Self::Ready { namespace, profile } => format!("sandpool -n {namespace} submit FILE --profile {profile} --wait"),
            Self::Unknown => "sandpool submit FILE --profile NAME --wait; kubectl get analysisprofiles lists the names".into(),
        };
        findings.add("next", "step", step);
    }
}
