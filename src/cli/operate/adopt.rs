//! `sandpool adopt` gives a namespace the files, history and replay records of earlier namespaces of its name.

use crate::cli::shared::options::{Cluster, DatabaseUrl, object_name};
use crate::cli::shared::terminal::{Output, counted, plain};
use crate::kubernetes::code;
use crate::namespaces::{Namespaces, absent};
use crate::store::namespaces::Inheritance;
use anyhow::{Context, Result, bail};
use hyper::Method;

/// Give a namespace the files, history and replay records of earlier namespaces of its name
#[derive(clap::Args)]
#[command(after_help = "For administrators, as after a move to a new cluster. It cannot be undone.

Examples:
  sandpool adopt lab --dry-run
  sandpool adopt lab")]
pub struct Arguments {
    /// The namespace as it is now
    #[arg(value_name = "NAMESPACE")]
    heir: String,
    /// Only show what it would get
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    database: DatabaseUrl,
}

pub async fn run(Arguments { heir, dry_run, output, database }: Arguments, cluster: Cluster) -> Result<()> {
    let (name, (kube, access)) = (object_name(&heir, &["namespace/", "ns/"])?, cluster.connect_with_access().await?);
    let adopted: Inheritance = match database.open()? {
        Some(database) => {
            // Opening a reader fails at once, and with the cause, if the database is the wrong one.
            database.reader().await?;
            let adopted = Namespaces::new(kube, database.bindings()).adopt(name, dry_run).await?;
            adopted.with_context(|| absent(name))?
        }
        None => match access
            .ask(Method::POST, &format!("/adoptions/{name}"), &[("dryRun", dry_run.then_some("All"))])
            .await
        {
            Err(error) if code(&error) == Some(403) => return Err(error.context("ask an administrator of the cluster")),
            Err(error) if code(&error) == Some(404) => {
                return Err(error.context("give --database-url, or install the access API"));
            }
            Err(error) if code(&error) == Some(409) => bail!(absent(name)),
            adopted => adopted?,
        },
    };
    let Inheritance { files, leases, analyses } = adopted;
    let gets = if dry_run { "would get" } else { "now has" };
    let what =
        format!("{}, {} and {}", counted(files, "file"), counted(leases, "lease"), counted(analyses, "analysisId"));
    let text = match adopted == Inheritance::default() {
        true => format!("No earlier namespace \"{name}\" has left anything to adopt."),
        false => format!("Namespace \"{name}\" {gets} {what} from earlier ones of its name."),
    };
    output.print(&adopted, || vec![plain(text)])
}
