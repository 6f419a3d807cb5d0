//! `sandpool cp` copies a file into a job's VM, or out of it.

use super::calls::{Outcome, Vm, Whom};
use crate::api::is_name;
use crate::cli::shared::options::Cluster;
use crate::model::live::{Action, Call, FaultKind};
use anyhow::{Context, Result, bail, ensure};
use std::path::Path;

/// Copy a file into a job's VM, or out of it
#[derive(clap::Args)]
#[command(
    after_help = "One side is JOB:PATH, where a relative path begins at the pool's guest.workDir. A file in the guest is replaced,
but one on this machine never is. It needs the role sandpool-exec.

Examples:
  sandpool cp rules.yar by-worker:/tmp/
  sandpool cp by-worker:/tmp/log.txt ."
)]
pub struct Arguments {
    /// A file, or JOB:PATH
    source: String,
    /// A file or a folder, or JOB:PATH
    target: String,
    #[command(flatten)]
    whom: Whom,
}

fn remote(text: &str) -> Option<(&str, &str)> {
    text.split_once(':').filter(|(job, _)| is_name(job))
}

pub async fn run(Arguments { source, target, whom }: Arguments, cluster: Cluster) -> Result<()> {
    match (remote(&source), remote(&target)) {
        (None, Some((job, path))) => copy_in(source.as_ref(), &Vm::of(&cluster, job, whom).await?, path).await,
        (Some((job, path)), None) => copy_out(&Vm::of(&cluster, job, whom).await?, path, target.as_ref()).await,
        _ => bail!("exactly one side must be JOB:PATH; write ./ before a local name that has a colon"),
    }
}

async fn copy_in(source: &Path, vm: &Vm, path: &str) -> Result<()> {
    ensure!(!source.is_dir(), "{} is a folder; pack it with tar, and copy that", source.display());
    let unreadable = || format!("cannot read {}", source.display());
    ensure!(source.metadata().with_context(unreadable)?.is_file(), "{} is not a regular file", source.display());
    std::fs::File::open(source).with_context(unreadable)?;
    let name = source.file_name().unwrap_or_default().to_string_lossy();
    let write = async |path: String| anyhow::Ok(vm.call(Call::new(Action::Write(path)), Some(source)).await?.end);
    let end = match path.is_empty() || path.ends_with(['/', '\\']) {
        true => write(format!("{path}{name}")).await?,
        false => match write(path.into()).await? {
            Err(fault) if fault.kind == FaultKind::IsAFolder => write(format!("{path}/{name}")).await?,
            end => end,
        },
    };
    Ok(end.map(drop)?)
}

async fn copy_out(vm: &Vm, path: &str, target: &Path) -> Result<()> {
    let name = path.rsplit(['/', '\\']).next().filter(|name| !["", ".", ".."].contains(name));
    let name = name.with_context(|| format!("\"{path}\" is a folder; pack it with tar in the guest, and copy that"))?;
    let is_folder = target.is_dir() || target.to_string_lossy().ends_with('/');
    let target = if is_folder { target.join(name) } else { target.into() };
    ensure!(
        target.symlink_metadata().is_err(),
        "{} is there already; move it away, or choose another name",
        target.display()
    );
    let folder = target.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref());
    ensure!(folder.is_dir(), "there is no folder {}; make it first", folder.display());
    let unwritable = || format!("cannot write {}", target.display());
    let mut part = tempfile::NamedTempFile::new_in(folder).with_context(unwritable)?;
    let Outcome { end, mut stdout, .. } = vm.call(Call::new(Action::Read(path.into())), None).await?;
    end?;
    std::io::copy(&mut stdout, &mut part).with_context(unwritable)?;
    part.persist_noclobber(&target).with_context(unwritable).map(drop)
}
