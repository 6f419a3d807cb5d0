//! Saving a job's outputs on this machine. Nothing is overwritten, and no folder gets the results of two runs.

use crate::api::files::File;
use crate::cli::shared::terminal::{counted, note};
use crate::cli::shared::transfer::{LocalFile, download};
use crate::kubernetes::access::Access;
use crate::model::files::{SCREENSHOTS, safe_name};
use crate::model::run::Run;
use crate::views::archive::Archive;
use crate::views::manifest;
use crate::views::outputs::{self, Evidence, gaps};
use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use serde_json::Value;
use std::io::{ErrorKind, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The file in each stage's folder that names the run that it came from. The Python package reads and writes it too.
const LABEL_FILE: &str = ".sandpool-run";
const CURE: &str = "move it away, or choose another --output-dir";

pub fn report_gaps(run: &Run) {
    gaps(run).iter().for_each(|gap| note(&format!("{}: {gap}", run.job)));
}

/// Returns the text that identifies the job's run. A replay has the label of the earlier run that it shows.
fn label(run: &Run) -> String {
    let began = run.shown_stages().next().and_then(|stage| Some(format!("{:.0}", stage.start_time.as_ref()?.0)));
    format!("{} {}\n", run.analysis_id.as_deref().unwrap_or_default(), began.unwrap_or_default())
}

/// Lists the stage folders within `folder`, each with its label.
fn stage_folders(folder: &Path) -> impl Iterator<Item = (PathBuf, String)> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), std::fs::read_to_string(entry.path().join(LABEL_FILE)).ok()?)))
}

/// Returns a folder in `parent` for this run alone. It is named after the sample, or the job if that name is taken.
pub fn folder_for(run: &Run, parent: &Path) -> Result<PathBuf> {
    let name = safe_name(run.sample_name().unwrap_or_default());
    std::fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
    for folder in [parent.join(name), parent.join(&run.job)] {
        match std::fs::create_dir(&folder) {
            Ok(()) => return Ok(folder),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error).with_context(|| format!("cannot create {}", folder.display())),
        }
        if !folder.is_symlink() && stage_folders(&folder).any(|(_, found)| found == label(run)) {
            return Ok(folder);
        }
    }
    anyhow::bail!("{} is there already; {CURE}", parent.join(&run.job).display())
}

/// Downloads `files` and their screenshots into `folder`, or into one zip there. Returns the paths of what is saved.
pub async fn save(
    access: &Access,
    run: &Run,
    files: &[Evidence<'_>],
    folder: &Path,
    zip: bool,
) -> Result<Vec<PathBuf>> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let namespace = &run.namespace;
    let (mut frames, mut failures) = (Vec::new(), Vec::new());
    for index in files.iter().filter(|evidence| evidence.file.name == SCREENSHOTS) {
        match frames_in(access, namespace, index.file).await {
            Ok(found) => frames.extend(found.into_iter().map(|frame| (index.stage, frame))),
            Err(error) => failures.push(format!("cannot list the frames of {}: {error:#}", index.title())),
        }
    }
    let frames = Vec::from_iter(frames.iter().map(|(stage, file)| Evidence { stage, file }));
    let files = &[files, &frames].concat();
    if zip {
        let path = folder.join(format!("{}.zip", run.job));
        ensure!(path.symlink_metadata().is_err(), "{} is there already; {CURE}", path.display());
        save_zip(access, run, files, &frames, folder, &path, &mut failures).await?;
        ensure!(failures.is_empty(), "{}; the other files are in {}", failures.join("; "), path.display());
        return Ok(vec![path]);
    }
    let label = label(run);
    if let Some((other, _)) = stage_folders(folder).find(|(_, found)| *found != label) {
        anyhow::bail!("{} has the results of another run; {CURE}", other.display());
    }
    for evidence in files {
        claim(&folder.join(evidence.stage), &label)?;
    }
    // The manifest is written first too, so that a download which is broken off says what it lacks.
    save_manifest(run, &frames, folder, &[])?;
    let mut saved = Vec::new();
    for evidence in files {
        match save_one(access, namespace, evidence.file, &folder.join(evidence.stage)).await {
            Ok(path) => saved.push(path),
            Err(error) => failures.push(format!("cannot download {}: {error:#}", evidence.title())),
        }
    }
    let manifest = save_manifest(run, &frames, folder, &saved)?;
    if !manifest.ends_with(manifest::NAME) {
        note(&format!("{} is not of this run, so the manifest is {}.", manifest::NAME, manifest.display()));
    }
    ensure!(
        failures.is_empty(),
        "{}; {} saved in {}",
        failures.join("; "),
        counted(saved.len(), "other file"),
        folder.display()
    );
    Ok(saved)
}

/// Writes the manifest, and returns its path. The only file that it replaces is an earlier manifest of the same run.
fn save_manifest(run: &Run, frames: &[Evidence], folder: &Path, saved: &[PathBuf]) -> Result<PathBuf> {
    let mut manifest = manifest::of(run, frames, |title| saved.contains(&folder.join(title)));
    let read = |path: &Path| serde_json::from_slice::<Value>(&std::fs::read(path).ok()?).ok();
    let is_usable = |path: &PathBuf| {
        path.symlink_metadata().is_err() || read(path).is_some_and(|earlier| manifest::is_same_run(&earlier, &manifest))
    };
    let paths = [folder.join(manifest::NAME), folder.join(format!("{}.{}", run.job, manifest::NAME))];
    let path = paths.iter().find(|path| is_usable(path));
    let path = path.with_context(|| format!("{} is not of this run; {CURE}", paths[1].display()))?;
    if let Some(earlier) = read(path) {
        manifest::keep_saved(&mut manifest, &earlier, |title| folder.join(title).is_file());
    }
    let mut part = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o644)).tempfile_in(folder)?;
    writeln!(part, "{manifest:#}")?;
    part.persist(path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path.clone())
}

async fn frames_in(access: &Access, namespace: &str, index: &File) -> Result<Vec<File>> {
    let mut content = tempfile::tempfile()?;
    download(access, namespace, index, &mut content).await?;
    content.rewind()?;
    outputs::frames(content)
}

/// Labels a stage's folder as this run's, unless it has other files. A link is refused, since it could lead out of
/// the user's folder.
fn claim(folder: &Path, label: &str) -> Result<()> {
    ensure!(!folder.is_symlink(), "{} is a link; remove it, or choose another --output-dir", folder.display());
    std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    if folder.read_dir()?.next().is_none() {
        // Of two commands that race for the folder, only one can create the label.
        if let Ok(mut file) = std::fs::File::create_new(folder.join(LABEL_FILE)) {
            file.write_all(label.as_bytes())?;
        }
    }
    let is_ours = std::fs::read_to_string(folder.join(LABEL_FILE)).is_ok_and(|found| found == label);
    ensure!(is_ours, "{} has files that are not of this run; {CURE}", folder.display());
    Ok(())
}

async fn save_one(access: &Access, namespace: &str, file: &File, folder: &Path) -> Result<PathBuf> {
    let (path, part) = (folder.join(&file.name), folder.join(format!("{}.part", file.name)));
    if path.symlink_metadata().is_ok() {
        ensure!(
            LocalFile::read(&path)?.sha256 == file.sha256,
            "{} has been changed since it was saved; {CURE}",
            path.display()
        );
        return Ok(path);
    }
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND | OFlags::NOFOLLOW;
    let mut target = std::fs::File::from(rustix::fs::open(&part, flags, Mode::from_raw_mode(0o644))?);
    let downloaded = download(access, namespace, file, &mut target).await;
    if downloaded.is_err() && target.metadata()?.len() == 0 {
        std::fs::remove_file(&part)?;
    }
    downloaded?;
    std::fs::rename(part, &path)?;
    Ok(path)
}

/// Saves `files` in an encrypted zip, so that none is ever on disk unencrypted under a name.
async fn save_zip(
    access: &Access,
    run: &Run,
    files: &[Evidence<'_>],
    frames: &[Evidence<'_>],
    folder: &Path,
    path: &Path,
    failures: &mut Vec<String>,
) -> Result<()> {
    let mut archive = Archive::new(tempfile::NamedTempFile::new_in(folder)?);
    for evidence in files {
        let mut content = tempfile::tempfile_in(folder)?;
        match download(access, &run.namespace, evidence.file, &mut content).await {
            Ok(()) => archive.add(evidence.title(), content)?,
            Err(error) => failures.push(format!("cannot download {}: {error:#}", evidence.title())),
        }
    }
    ensure!(!archive.is_empty() || failures.is_empty(), "{}", failures.join("; "));
    archive.finish(run, frames, failures)?.persist_noclobber(path)?;
    Ok(())
}
