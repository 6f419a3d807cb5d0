//! The zip in which a run's files are handed on. Its password is no secret, and only keeps scanners and careless clicks away.

use super::manifest;
use super::outputs::{Evidence, gaps};
use crate::model::run::Run;
use crate::model::text::{abridged, brief};
use anyhow::Result;
use std::fs::File;
use std::io::{Seek, Write};
use zip::unstable::write::FileOptionsExt;
use zip::write::SimpleFileOptions;

const PASSWORD: &[u8] = b"infected";

pub struct Archive<W: Write + Seek> {
    zip: zip::ZipWriter<W>,
    titles: Vec<String>,
}

impl<W: Write + Seek> Archive<W> {
    pub fn new(target: W) -> Self {
        Self { zip: zip::ZipWriter::new(target), titles: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.titles.is_empty()
    }

    pub fn add(&mut self, title: String, mut content: File) -> Result<()> {
        self.begin(&title, content.metadata()?.len() >= 1 << 31)?;
        content.rewind()?;
        std::io::copy(&mut content, &mut self.zip)?;
        self.titles.push(title);
        Ok(())
    }

    /// Adds the manifest. The zip's comment lists the `failures` and what else is missing, for whoever is sent the zip.
    pub fn finish(mut self, run: &Run, frames: &[Evidence], failures: &[String]) -> Result<W> {
        let manifest = manifest::of(run, frames, |title| self.titles.iter().any(|added| added == title));
        self.begin(manifest::NAME, false)?;
        writeln!(self.zip, "{manifest:#}")?;
        // The comment is sanitised and cut short, since a viewer may print it as it is and a zip allows only 64 KiB.
        let comment = Vec::from_iter(failures.iter().chain(&gaps(run)).map(|gap| brief(gap))).join("\n");
        self.zip.set_comment(abridged(&comment, 16_000))?;
        Ok(self.zip.finish()?)
    }

    fn begin(&mut self, name: &str, is_large: bool) -> Result<()> {
        let options = SimpleFileOptions::default().unix_permissions(0o644).large_file(is_large);
        Ok(self.zip.start_file(name, options.with_deprecated_encryption(PASSWORD)?)?)
    }
}
