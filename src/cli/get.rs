//! `sandpool get`

use super::options::Cluster;
use super::terminal::{Output, note, table};
use super::transfer::download;
use crate::api::files::File;
use crate::api::is_name;
use crate::api::job::AnalysisJob;
use crate::kubernetes::access::Access;
use crate::model::files::SCREENSHOTS;
use crate::model::frames::{Index, MOST_FRAMES};
use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use kube::ResourceExt;
use rustix::fs::{Mode, OFlags};
use serde::Serialize;
use std::io::Seek;
use std::path::{Path, PathBuf};
use zip::unstable::write::FileOptionsExt;
use zip::write::SimpleFileOptions;

/// No secret: it only keeps scanners and careless clicks away.
const PASSWORD: &[u8] = b"infected";

/// List or download a job's outputs
#[derive(clap::Args)]
#[command(
    after_help = "The files come from a guest that ran malware. They are saved as DIR/STAGE/NAME, never unpacked and never executable.

Examples:
  sandpool get invoice-exe
  sandpool get invoice-exe static/report
  sandpool get invoice-exe --output-dir out/
  sandpool get invoice-exe --zip"
)]
pub struct Arguments {
    /// The job's name
    job: String,
    /// An output to download: its name, or STAGE/NAME
    #[arg(value_name = "OUTPUT")]
    wanted: Option<String>,
    /// Download into this folder [default: the current one, if OUTPUT or --zip is given]
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Save one JOB.zip instead, with the password "infected"
    #[arg(long)]
    zip: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize, Clone, Copy)]
pub struct Evidence<'a> {
    stage: &'a str,
    #[serde(flatten)]
    file: &'a File,
}

impl Evidence<'_> {
    fn title(&self) -> String {
        format!("{}/{}", self.stage, self.file.name)
    }
}

/// Names become paths, so one that is no plain word is left out, whoever wrote it into the status.
pub fn evidence(job: &AnalysisJob) -> Vec<Evidence<'_>> {
    let stages = job.status.iter().flat_map(|status| &status.stages);
    let files = stages.flat_map(|stage| stage.files.iter().map(|file| Evidence { stage: &stage.name, file }));
    files.filter(|evidence| is_name(evidence.stage) && is_name(&evidence.file.name)).collect()
}

pub fn tell_of_gaps(job: &AnalysisJob) {
    for stage in job.status.iter().flat_map(|status| &status.stages) {
        let missing = stage.missing_files.iter().map(|file| (&file.name, format!("is missing: {}", file.message)));
        let cut =
            stage.files.iter().filter(|file| file.truncated).map(|file| (&file.name, "was cut at its limit".into()));
        missing.chain(cut).for_each(|(name, gap)| note(&format!("{}: {}/{name} {gap}", job.name_any(), stage.name)));
    }
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let job = cluster.job(&kube, &arguments.job).await?;
    let mut files = evidence(&job);
    tell_of_gaps(&job);
    if !job.is_finished() {
        note(&format!("{} has not finished, so more may come.", job.name_any()));
    }
    if let Some(wanted) = &arguments.wanted {
        let titles: Vec<String> = files.iter().map(Evidence::title).collect();
        files.retain(|evidence| evidence.title() == *wanted || evidence.file.name == *wanted);
        match (files.len(), titles.is_empty()) {
            (0, true) => bail!("the job has no outputs"),
            (0, false) => bail!("the job has no output \"{wanted}\"; it has {}", titles.join(", ")),
            _ => {}
        }
    }
    let here = (arguments.zip || arguments.wanted.is_some()).then(|| PathBuf::from("."));
    if let Some(folder) = arguments.output_dir.or(here) {
        let saved = save(&access, &job, &files, &folder, arguments.zip).await?;
        saved.iter().for_each(|path| note(&format!("Saved {}", path.display())));
    }
    let row = |evidence: &Evidence| {
        [evidence.title(), HumanBytes(evidence.file.bytes.unsigned_abs()).to_string(), evidence.file.sha256.clone()]
    };
    arguments.output.print(&files, || table(["OUTPUT", "SIZE", "SHA256"], files.iter().map(row)))
}

/// Returns the paths that it wrote.
pub async fn save(
    access: &Access,
    job: &AnalysisJob,
    files: &[Evidence<'_>],
    folder: &Path,
    zip: bool,
) -> Result<Vec<PathBuf>> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let namespace = job.namespace().unwrap_or_default();
    let frames = frames(access, &namespace, files).await?;
    let files =
        &Vec::from_iter(files.iter().copied().chain(frames.iter().map(|(stage, file)| Evidence { stage, file })));
    if zip {
        let path = folder.join(format!("{}.zip", job.name_any()));
        return save_zip(access, &namespace, files, folder, &path).await.map(|()| vec![path]);
    }
    let mut saved = Vec::new();
    for evidence in files {
        let path = save_one(access, &namespace, evidence, folder).await;
        saved.push(path.with_context(|| format!("cannot download {}", evidence.title()))?);
    }
    Ok(saved)
}

/// The frames that the indexes among these files name, each with its stage.
async fn frames<'a>(access: &Access, namespace: &str, files: &[Evidence<'a>]) -> Result<Vec<(&'a str, File)>> {
    let mut frames = Vec::new();
    for Evidence { stage, file } in files.iter().filter(|evidence| evidence.file.name == SCREENSHOTS) {
        let mut content = tempfile::tempfile()?;
        download(access, namespace, file, &mut content).await?;
        content.rewind()?;
        let index: Index = serde_json::from_reader(std::io::BufReader::new(content))?;
        for (frame, number) in index.frames.into_iter().zip(1..=MOST_FRAMES) {
            let name = format!("{SCREENSHOTS}.{number:03}.png");
            frames.push((*stage, File { name, sha256: frame.sha256, bytes: frame.bytes, truncated: false }));
        }
    }
    Ok(frames)
}

/// A folder within the one that the user chose. A link could lead out of that.
pub fn subfolder(folder: &Path, name: &str) -> Result<PathBuf> {
    let path = folder.join(name);
    ensure!(!path.is_symlink(), "{} is a link; remove it, or choose another --output-dir", path.display());
    std::fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display()))?;
    Ok(path)
}

async fn save_one(access: &Access, namespace: &str, evidence: &Evidence<'_>, folder: &Path) -> Result<PathBuf> {
    let folder = subfolder(folder, evidence.stage)?;
    let (path, part) = (folder.join(&evidence.file.name), folder.join(format!("{}.part", evidence.file.name)));
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::APPEND | OFlags::NOFOLLOW;
    let mut target = std::fs::File::from(rustix::fs::open(&part, flags, Mode::from_raw_mode(0o644))?);
    let downloaded = download(access, namespace, evidence.file, &mut target).await;
    if downloaded.is_err() && target.metadata()?.len() == 0 {
        std::fs::remove_file(&part)?;
    }
    downloaded?;
    std::fs::rename(part, &path)?;
    Ok(path)
}

/// No file is ever on disk in the clear under a name.
async fn save_zip(access: &Access, namespace: &str, files: &[Evidence<'_>], folder: &Path, path: &Path) -> Result<()> {
    let mut archive = zip::ZipWriter::new(tempfile::NamedTempFile::new_in(folder)?);
    for evidence in files {
        let mut content = tempfile::tempfile_in(folder)?;
        download(access, namespace, evidence.file, &mut content)
            .await
            .with_context(|| format!("cannot download {}", evidence.title()))?;
        content.rewind()?;
        let options = SimpleFileOptions::default().unix_permissions(0o644).large_file(evidence.file.bytes >= 1 << 31);
        archive.start_file(evidence.title(), options.with_deprecated_encryption(PASSWORD)?)?;
        std::io::copy(&mut content, &mut archive)?;
    }
    archive.finish()?.persist(path)?;
    Ok(())
}
