//! The samples that `submit` is given: files, and what is in encrypted zips. Nothing that is unpacked touches the disk.

use crate::cli::shared::transfer::{self, LocalFile};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use zip::ZipArchive;
use zip::result::ZipError;

const MOST_SAMPLES: usize = 1000;
const MOST_MIB: u64 = 256;
const MOST_MIB_IN_ALL: u64 = 2048;

#[derive(clap::Args)]
pub struct Unpacking {
    /// Take the samples out of encrypted zips, with this password. Sample exchanges use "infected"
    #[arg(long, conflicts_with = "as_is")]
    password: Option<String>,
    /// Submit an encrypted zip itself
    #[arg(long)]
    as_is: bool,
}

pub struct Sample {
    /// The path of the file, or `ZIP/NAME`.
    label: PathBuf,
    origin: Origin,
}

enum Origin {
    File,
    Entry {
        archive: PathBuf,
        index: usize,
    },
    /// The file is a zip whose samples cannot be had, for this reason.
    Refused(String),
}

impl AsRef<Path> for Sample {
    fn as_ref(&self) -> &Path {
        &self.label
    }
}

impl Unpacking {
    /// Lists the samples in these files and folders, in order.
    pub fn samples(&self, paths: &[PathBuf]) -> Vec<Sample> {
        let samples_in = |path: PathBuf| match encrypted_zip(&path)
            .filter(|_| !self.as_is)
            .map(|archive| self.entries(&path, archive))
        {
            None => vec![Sample { label: path, origin: Origin::File }],
            Some(Ok(entries)) => entries,
            Some(Err(error)) => vec![Sample { label: path, origin: Origin::Refused(format!("{error:#}")) }],
        };
        transfer::find(paths).into_iter().flat_map(samples_in).collect()
    }

    fn entries(&self, path: &Path, mut archive: Archive) -> Result<Vec<Sample>> {
        ensure!(
            self.password.is_some(),
            "it is an encrypted zip; pass --password to analyse what is in it, or --as-is"
        );
        let (mut samples, mut bytes) = (Vec::new(), 0u64);
        for index in 0..archive.len() {
            let entry = archive.by_index_raw(index)?;
            let name = entry.name()?;
            // macOS adds the attributes of each file under that folder.
            if entry.is_file() && !name.starts_with("__MACOSX/") {
                let label = format!("{}/{name}", path.display()).into();
                samples.push(Sample { label, origin: Origin::Entry { archive: path.into(), index } });
                bytes = bytes.saturating_add(entry.size());
            }
            ensure!(samples.len() <= MOST_SAMPLES, "it has more than {MOST_SAMPLES} files; split it");
            ensure!(bytes <= MOST_MIB_IN_ALL << 20, "its files take more than {MOST_MIB_IN_ALL} MiB; split it");
        }
        ensure!(!samples.is_empty(), "it has no files");
        Ok(samples)
    }

    pub fn read(&self, Sample { label, origin }: &Sample) -> Result<LocalFile> {
        match origin {
            Origin::File => LocalFile::read(label),
            Origin::Entry { archive, index } => {
                let content =
                    self.unpack(archive, *index).with_context(|| format!("cannot unpack {}", label.display()))?;
                Ok(LocalFile::in_memory(label, content))
            }
            Origin::Refused(why) => bail!("cannot submit {}: {why}", label.display()),
        }
    }

    fn unpack(&self, archive: &Path, index: usize) -> Result<Vec<u8>> {
        let mut archive = ZipArchive::new(BufReader::new(File::open(archive)?))?;
        let password = self.password.as_deref().unwrap_or_default();
        let entry = archive.by_index_decrypt(index, password.as_bytes()).map_err(|error| match error {
            ZipError::InvalidPassword => anyhow!("the password is wrong"),
            error => anyhow!("{error}; pack it again with Deflate"),
        })?;
        let (size, mut content) = (entry.size(), Vec::new());
        ensure!(size <= MOST_MIB << 20, "it is larger than {MOST_MIB} MiB; unpack it yourself, and submit that");
        // The size that a zip states can be a lie.
        entry.take(size + 1).read_to_end(&mut content).context("the password is wrong, or the zip is damaged")?;
        ensure!(content.len() as u64 == size, "the zip is damaged: the file is not of the size that it states");
        Ok(content)
    }
}

type Archive = ZipArchive<BufReader<File>>;

/// Opens a file if it is a zip that has an encrypted entry. Any other file is a sample itself, such as a document that is a
/// zip, or a program with a zip at its end.
fn encrypted_zip(path: &Path) -> Option<Archive> {
    let (mut file, mut magic) = (BufReader::new(File::open(Some(path).filter(|path| path.is_file())?).ok()?), [0; 4]);
    file.read_exact(&mut magic).ok().filter(|()| magic == *b"PK\x03\x04")?;
    let mut archive = ZipArchive::new(file).ok()?;
    (0..archive.len()).any(|index| archive.by_index_raw(index).is_ok_and(|entry| entry.encrypted())).then_some(archive)
}
