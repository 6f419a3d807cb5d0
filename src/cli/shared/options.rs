//! The flags that commands share, and the reading of what they select.

use super::terminal::note;
use crate::api::job::AnalysisJob;
use crate::api::pool::VmPool;
use crate::kubernetes::access::Access;
pub use crate::kubernetes::list;
use crate::kubernetes::transport::Transport;
use crate::kubernetes::{code, kubeconfig};
use crate::model::run::Run;
use crate::store::Database;
use crate::views::runs::{self, Wanted};
use anyhow::{Context, Result, ensure};
use jiff::{Span, SpanRelativeTo, Timestamp, civil, tz::TimeZone};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use std::path::PathBuf;
use std::time::Duration;

/// A job's name may have a prefix for its kind, as `kubectl get -o name` prints it.
const JOB_PREFIXES: [&str; 3] = ["analysisjob.sandpool.dev/", "analysisjob/", "aj/"];

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub struct Cluster {
    /// The namespace [default: the context's]
    #[arg(long, short, global = true)]
    pub namespace: Option<String>,
    /// Look for jobs in every namespace
    #[arg(long, short = 'A', global = true)]
    pub all_namespaces: bool,
    /// The kubeconfig's context to use
    #[arg(long, global = true, env = "SANDPOOL_CONTEXT")]
    context: Option<String>,
    /// The kubeconfig to use [default: $KUBECONFIG, then ~/.kube/config]
    #[arg(long, global = true, env = "SANDPOOL_KUBECONFIG")]
    kubeconfig: Option<PathBuf>,
}

impl Cluster {
    /// Connects to Kubernetes. The client's default namespace is the one that the flags or the context select.
    pub async fn connect(&self) -> Result<Client> {
        Ok(self.transport().await?.client())
    }

    pub async fn connect_with_access(&self) -> Result<(Client, Access)> {
        let transport = self.transport().await?;
        ensure!(crate::api::is_name(transport.namespace()), "that namespace is not a name that Kubernetes allows");
        Ok((transport.client(), Access::new(transport)))
    }

    async fn transport(&self) -> Result<Transport> {
        let mut route = kubeconfig::find(self.kubeconfig.as_deref(), self.context.as_deref()).await?;
        route.config.default_namespace = self.namespace.clone().unwrap_or(route.config.default_namespace);
        Transport::open(route).await
    }

    /// Returns the namespace to which -n narrows a question about the whole fleet, or `None` for every namespace.
    pub fn only_namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| !self.all_namespaces)
    }

    /// Lists the jobs of every namespace, since a pool's jobs can be anywhere, unless -n names one.
    pub async fn jobs_of_pools(&self, kube: &Client) -> Result<Vec<AnalysisJob>> {
        let api = if self.only_namespace().is_some() { Api::default_namespaced } else { Api::all };
        let jobs = list(api(kube.clone()), ListParams::default()).await;
        jobs.map_err(|error| {
            if code(&error) == Some(403) { error.context("name a namespace that you may read, with -n") } else { error }
        })
    }

    /// Lists as many jobs as the user may see, which may be none.
    pub async fn visible_jobs(&self, kube: &Client) -> Vec<AnalysisJob> {
        match self.jobs_of_pools(kube).await {
            Ok(jobs) => jobs,
            Err(_) => list(Api::default_namespaced(kube.clone()), ListParams::default()).await.unwrap_or_default(),
        }
    }

    pub async fn job(&self, kube: &Client, name: &str) -> Result<AnalysisJob> {
        let name = object_name(name, &JOB_PREFIXES)?;
        self.job_if_any(kube, name).await?.with_context(|| self.has_no(kube, &format!("job \"{name}\"")))
    }

    /// Finds the run of a job. If there is no such job, `key` is looked up in history, also as an `analysisId` or a sample's hash.
    pub async fn run(&self, kube: &Client, access: &Access, key: &str, wanted: Wanted) -> Result<Run> {
        let key = key.trim().to_lowercase();
        let key = object_name(&key, &JOB_PREFIXES)?;
        if let Some(job) = self.job_if_any(kube, key).await? {
            return Ok(Run::of(&job));
        }
        let absent = || self.has_no(kube, &format!("job \"{key}\", nor a run of such a job, SHA-256 or analysisId"));
        let namespace = Some(kube.default_namespace()).filter(|_| !self.all_namespaces);
        let found = runs::named(access, namespace, key).await;
        let found =
            found.with_context(|| self.has_no(kube, &format!("job \"{key}\"")) + ". History cannot be searched")?;
        let run = runs::choose(&found, key, wanted)?.with_context(absent)?;
        let others =
            if found.len() > 1 { format!(", one of {}; see sandpool history", found.len()) } else { String::new() };
        note(&format!(
            "This is the run of job {} from {:.0}{others}.",
            run.job,
            run.start_time.as_ref().map(|time| time.0).unwrap_or_default()
        ));
        Ok(run.clone())
    }

    pub async fn job_if_any(&self, kube: &Client, name: &str) -> Result<Option<AnalysisJob>> {
        let name = object_name(name, &JOB_PREFIXES)?;
        let api = if self.all_namespaces { Api::all } else { Api::default_namespaced };
        let mut found: Vec<AnalysisJob> =
            list(api(kube.clone()), ListParams::default().fields(&format!("metadata.name={name}"))).await?;
        let namespaces = Vec::from_iter(found.iter().filter_map(ResourceExt::namespace)).join(", ");
        ensure!(found.len() <= 1, "the namespaces {namespaces} each have a job \"{name}\"; choose one with -n");
        Ok(found.pop())
    }

    fn has_no(&self, kube: &Client, what: &str) -> String {
        match self.all_namespaces {
            true => format!("no namespace has a {what}"),
            false => format!("namespace \"{}\" has no {what}; try -n or -A", kube.default_namespace()),
        }
    }
}

/// Strips one of `prefixes`, such as `vmpool/`, and checks that the rest is a valid Kubernetes name.
pub fn object_name<'a>(text: &'a str, prefixes: &[&str]) -> Result<&'a str> {
    let name = prefixes.iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text);
    ensure!(
        crate::api::is_name(name),
        "\"{name}\" is not a name that Kubernetes allows: lower-case letters, digits, - and ."
    );
    Ok(name)
}

pub async fn pools(kube: &Client) -> Result<Vec<VmPool>> {
    list(Api::all(kube.clone()), ListParams::default()).await
}

pub fn pool_name(text: &str) -> Result<&str> {
    object_name(text, &["vmpool.sandpool.dev/", "vmpool/", "vmp/"])
}

pub fn find_pool<'a>(pools: &'a [VmPool], name: &str) -> Result<&'a VmPool> {
    crate::views::find_pool(pools, ResourceExt::name_any, pool_name(name)?)
}

#[derive(clap::Args)]
pub struct DatabaseUrl {
    /// A direct or session-pooled PostgreSQL connection; DATABASE_URL also works
    #[arg(long, env = "SANDPOOL_DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
}

impl DatabaseUrl {
    pub fn open(self) -> Result<Option<Database>> {
        let url = self.database_url.or(std::env::var("DATABASE_URL").ok());
        url.map(|url| Database::parse(&url).map_err(anyhow::Error::msg)).transpose()
    }
}

/// Parses a duration such as `90s`, `1h30m` or `7d`. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let span = text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    let duration = text.parse().map(Duration::from_secs).ok().or(span.ok().and_then(|span| span.try_into().ok()));
    duration
        .filter(|duration| duration.as_secs() <= i32::MAX as u64)
        .ok_or("write a duration such as 90s, 15m, 2h or 7d".into())
}

/// Parses a time with its offset, a local time, or a duration before now.
pub fn moment(text: &str) -> Result<Timestamp, String> {
    let local = || {
        text.parse::<civil::DateTime>().ok().map(|time| TimeZone::system().to_ambiguous_timestamp(time).unambiguous())
    };
    // A bare number is refused, since it could be seconds ago, a date or a Unix time.
    let ago = || duration(text.trim_end_matches(" ago")).ok().filter(|_| text.parse::<u64>().is_err());
    match (text.parse(), local(), ago()) {
        (Ok(time), ..) | (_, Some(Ok(time)), _) => Ok(time),
        (_, Some(Err(_)), _) => Err("the clocks changed at that local time; add its offset, such as +01:00".into()),
        (.., Some(ago)) => Timestamp::now().checked_sub(ago).map_err(|error| error.to_string()),
        _ => Err("write a time such as 2026-03-01T14:05:00Z or \"2026-03-01 14:05\" (local), or a duration such as 2h"
            .into()),
    }
}
