//! The disc on which a stage's inputs travel: ISO 9660, with Joliet names for Windows and Rock Ridge ones for the rest.

use crate::model::digest::Digest;
use crate::proxmox::storage::Image;
use hadris_iso::joliet::JolietLevel;
use hadris_iso::read::PathSeparator;
use hadris_iso::write::options::{CreationFeatures, IsoFormatOptions};
use hadris_iso::write::{FileSource, InputEntry, InputEntryKind, InputMetadata, InputTree, IsoImageWriter};
use std::fs::File;
use std::io::{self, Seek};
use std::sync::Arc;

const LABEL: &str = "SANDPOOL";

/// Writes the disc image, blocking the thread. The image has no name on this machine, so it cannot outlast the process.
pub fn write_iso(files: Vec<(String, File)>) -> io::Result<Image> {
    let entry = |(name, file): (String, File)| {
        let source = FileSource::new(file.metadata()?.len(), move || {
            let mut file = file.try_clone()?;
            file.rewind()?;
            Ok(Box::new(file))
        });
        io::Result::Ok(InputEntry {
            name: Arc::new(name),
            kind: InputEntryKind::Source(source),
            metadata: InputMetadata::default(),
        })
    };
    let tree = InputTree::new(PathSeparator::ForwardSlash, files.into_iter().map(entry).collect::<Result<_, _>>()?);
    let options = IsoFormatOptions {
        volume_name: LABEL.into(),
        system_id: None,
        volume_set_id: None,
        publisher_id: None,
        preparer_id: None,
        application_id: None,
        sector_size: 2048,
        features: CreationFeatures { joliet: Some(JolietLevel::Level3), ..CreationFeatures::rock_ridge() },
        path_separator: PathSeparator::ForwardSlash,
        strict_charset: false,
    };
    let mut file = IsoImageWriter::create(tempfile::tempfile()?, tree, options).map_err(io::Error::other)?;
    file.rewind()?;
    let digest = Digest::read(io::BufReader::with_capacity(256 << 10, &file))?;
    Ok(Image { file, bytes: digest.bytes, sha256: digest.sha256() })
}
