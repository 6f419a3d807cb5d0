//! ISO images: their upload, listing and deletion, and a reader of their Joliet names that shares nothing with the writer.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Bytes;
use serde_json::{Value, json};

use super::params::{Params, missing};
use super::reply::{Failure, Reply};
use super::routes::Request;
use super::state::{Cluster, State};
use super::tasks;

const SECTOR: usize = 2048;

pub struct Disc {
    pub(super) path: PathBuf,
    content: Bytes,
}

impl std::fmt::Debug for Disc {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.path.fmt(f)
    }
}

impl Disc {
    fn extent(&self, record: &[u8]) -> Range<usize> {
        let number = |at: usize| u32::from_le_bytes(record[at..at + 4].try_into().expect("four bytes")) as usize;
        number(2) * SECTOR..number(2) * SECTOR + number(10)
    }

    /// Returns the files in the disc's root, as Windows would list them.
    pub fn files(&self) -> Vec<(String, Bytes)> {
        let descriptors = self.content.chunks(SECTOR).skip(16).take_while(|descriptor| descriptor[0] != 255);
        let Some(joliet) =
            descriptors.into_iter().find(|descriptor| descriptor[0] == 2 && descriptor[88..90] == *b"%/")
        else {
            return Vec::new();
        };
        let mut files = Vec::new();
        for mut sector in self.content[self.extent(&joliet[156..])].chunks(SECTOR) {
            while let Some((record, rest)) =
                sector.first().filter(|length| **length > 0).map(|length| sector.split_at(*length as usize))
            {
                let units = record[33..33 + record[32] as usize]
                    .chunks_exact(2)
                    .map(|pair| u16::from_be_bytes([pair[0], pair[1]]));
                let name = String::from_utf16_lossy(&Vec::from_iter(units));
                if record[25] & 2 == 0 {
                    files.push((name.trim_end_matches(";1").into(), self.content.slice(self.extent(record))));
                }
                sector = rest;
            }
        }
        files
    }

    pub(super) fn hashes(&self) -> Vec<String> {
        self.files().iter().map(|(_, content)| crate::sha256(content)).collect()
    }
}

/// Returns the fields and the file of an upload. Proxmox reads them in one order, and by their exact spelling.
pub fn parse_upload(content_type: &str, body: &Bytes) -> Option<(Params, Bytes)> {
    let boundary = content_type.split_once("boundary=")?.1;
    let file_header = "Content-Disposition: form-data; name=\"filename\"; filename=\"";
    let start = String::from_utf8_lossy(&body[..body.len().min(2048)]);
    let (mut fields, rest) = start.split_once(&format!("--{boundary}\r\n{file_header}"))?;
    let (name, content_at) = (rest.split_once('"')?.0, start.len() - rest.len() + rest.find("\r\n\r\n")? + 4);
    let mut params = vec![("filename", name)];
    for key in ["content", "checksum-algorithm", "checksum"] {
        if let Some(field) =
            fields.strip_prefix(&format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{key}\"\r\n\r\n"))
        {
            let value;
            (value, fields) = field.split_once("\r\n")?;
            params.push((key, value));
        }
    }
    let content = body[content_at..].strip_suffix(format!("\r\n--{boundary}--\r\n").as_bytes())?;
    fields.is_empty().then(|| (Params::of(&params), body.slice_ref(content)))
}

impl State {
    fn check_storage(&self, storage: &str) -> Result<(), String> {
        let exists = self.settings.storages().any(|(name, _)| name == storage);
        exists.then_some(()).ok_or_else(|| format!("storage '{storage}' does not exist"))
    }

    /// Checks that a storage takes an upload. The body is already in a temporary file, and a refusal leaves that behind.
    fn accept_upload(&mut self, storage: &str) -> Result<(), String> {
        let accepted = self.check_storage(storage).and(match self.settings.image_storages.contains(storage) {
            true => Ok(()),
            false if storage == "ceph" => Err("can't upload to storage type 'rbd'".into()),
            false => Err(format!("storage '{storage}' does not support 'iso' content")),
        });
        self.abandoned_uploads += usize::from(accepted.is_err());
        accepted
    }

    /// Lists a storage's ISO images. A storage that does not take images gives an empty list, not an error.
    pub fn list_images(&self, storage: &str) -> Reply {
        self.check_storage(storage)?;
        let here = self.images.iter().filter(|(volume, _)| volume.starts_with(&format!("{storage}:")));
        Ok(Value::from_iter(here.map(
            |(volume, disc)| json!({"volid": volume, "content": "iso", "format": "iso", "size": disc.content.len()}),
        )))
    }
}

pub fn upload(cluster: &Cluster, request: &Request, storage: &str) -> Reply {
    cluster.state().accept_upload(storage)?;
    let (params, content) = (&request.params, request.upload.clone());
    params.get("content").ok_or_else(|| missing("content"))?;
    let name = params
        .get("filename")
        .unwrap_or_default()
        .replace(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c), "_");
    if !name.ends_with(".iso") {
        return Err(Failure::parameter("filename", "wrong file extension"));
    }
    let (volume, checksum) = (format!("{storage}:iso/{name}"), params.get("checksum").map(String::from));
    Ok(tasks::spawn(cluster, request, "imgcopy", |worker| async move {
        worker.injected_error()?;
        let actual = crate::sha256(&content);
        if let Some(expected) = checksum.filter(|expected| *expected != actual) {
            return Err(format!("checksum mismatch: got '{actual}' != expect '{expected}'").into());
        }
        let path = worker.cluster.state().machines.host.as_ref().expect("images need a stack").dir.join(name);
        std::fs::write(&path, &content).map_err(|error| error.to_string())?;
        worker.cluster.state().images.insert(volume, Arc::new(Disc { path, content }));
        Ok(())
    }))
}

/// Deletes an ISO image, with no check whether it is in use, or there at all.
pub fn delete(cluster: &Cluster, request: &Request, storage: &str, volume: String) -> Reply {
    cluster.state().check_storage(storage)?;
    Ok(tasks::spawn(cluster, request, "imgdel", |worker| async move {
        worker.injected_error()?;
        let deleted = worker.cluster.state().images.remove(&volume);
        deleted.into_iter().for_each(|disc| _ = std::fs::remove_file(&disc.path));
        Ok(())
    }))
}
