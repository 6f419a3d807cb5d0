//! ISO images on a storage.

use super::cluster::Resource;
use super::{Call, Cause, Client, DEADLINE, Error, Result, data};
use crate::model::privileges;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, RequestBuilder};
use serde::Deserialize;
use std::io::Seek;
use std::time::Duration;
use tokio_util::io::ReaderStream;

/// An upload that is slower than this is given up.
const SLOWEST_BYTES_A_SECOND: u64 = 256 << 10;

pub struct Image {
    pub file: std::fs::File,
    pub bytes: u64,
    pub sha256: String,
}

impl Image {
    pub fn fits(&self, room: Option<u64>, storage: &str) -> Result<()> {
        if room.is_none_or(|room| room >= self.bytes) {
            return Ok(());
        }
        Err(Error::foreseen(Cause::StorageFull, format!("storage {storage} has no room for {} bytes", self.bytes)))
    }
}

pub fn volume(storage: &str, name: &str) -> String {
    format!("{storage}:iso/{name}")
}

impl Client {
    /// Checks that a storage would take an image, and returns its free bytes if it reports them. The check comes first
    /// because Proxmox leaves the body of a refused upload on disk, and does not say when the token is the cause.
    pub async fn room_for_images(&self, node: &str, storage: &str) -> Result<Option<u64>> {
        let path = format!("/storage/{storage}");
        let granted = self.privileges(&path).await?;
        let lacking =
            Vec::from_iter(privileges::ISO_IMAGES.privileges.iter().copied().filter(|name| !granted.contains(*name)));
        if !lacking.is_empty() {
            let message = format!("the token lacks {} on {path}, or there is no such storage", lacking.join(", "));
            return Err(Error::foreseen(Cause::Forbidden, message));
        }
        // A listing fails if the storage is missing, disabled or offline, but not if it takes no images.
        self.images(node, storage).await?;
        let Some(row) = self.storage(node, storage).await? else { return Ok(None) };
        if !row.content.split(',').any(|content| content == "iso") {
            let message = format!("storage {storage} does not have the content \"iso\"");
            return Err(Error::foreseen(Cause::StorageUnsuitable, message));
        }
        let size = row.maxdisk.filter(|size| *size > 0);
        Ok(size.zip(row.disk).map(|(size, used)| size.saturating_sub(used).try_into().unwrap_or_default()))
    }

    pub async fn storage(&self, node: &str, storage: &str) -> Result<Option<Resource>> {
        let storages = self.resources(&[("type", "storage")]).await?.storages;
        Ok(storages.into_iter().find(|row| row.node == node && row.storage == storage))
    }

    /// Uploads an image, overwriting any of the same name. Ask for [room](Self::room_for_images) first.
    pub async fn upload_image(&self, node: &str, storage: &str, name: &str, image: &Image) -> Result<()> {
        // Proxmox parses the parts by position and by their exact spelling.
        let boundary = uuid::Uuid::new_v4().simple();
        let part = |name: &str| format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"");
        let fields = [("content", "iso"), ("checksum-algorithm", "sha256"), ("checksum", &image.sha256)];
        let mut head = String::from_iter(fields.map(|(field, value)| format!("{}\r\n\r\n{value}\r\n", part(field))));
        head += &format!("{}; filename=\"{name}\"\r\nContent-Type: application/octet-stream\r\n\r\n", part("filename"));
        let tail = format!("\r\n--{boundary}--\r\n");
        let fill = |request: RequestBuilder| {
            let file = image.file.try_clone().and_then(|mut file| file.rewind().map(|()| file));
            let content =
                stream::iter([file]).map_ok(|file| ReaderStream::with_capacity(tokio::fs::File::from(file), 256 << 10));
            let [before, after] = [&head, &tail].map(|text| stream::iter([Ok(Bytes::from(text.clone()))]));
            request
                .header(CONTENT_TYPE, format!("multipart/form-data; boundary={boundary}"))
                .header(CONTENT_LENGTH, image.bytes + (head.len() + tail.len()) as u64)
                .timeout(DEADLINE + Duration::from_secs(image.bytes / SLOWEST_BYTES_A_SECOND))
                .body(Body::wrap_stream(before.chain(content.try_flatten()).chain(after)))
        };
        let path = ["nodes", node, "storage", storage, "upload"];
        let response =
            self.send_as(&Call { name: "upload", method: Method::POST, path: &path, parameters: &[] }, fill).await?;
        self.finish(&data::<String>(&response.bytes().await.map_err(Error::in_transit)?)?).await
    }

    /// Returns the names of the ISO images on a storage.
    pub async fn images(&self, node: &str, storage: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Volume {
            volid: String,
        }
        let volumes: Vec<Volume> =
            self.get("images", &["nodes", node, "storage", storage, "content"], &[("content", "iso")]).await?;
        Ok(volumes.iter().filter_map(|volume| Some(volume.volid.split_once(":iso/")?.1.into())).collect())
    }

    /// Deletes an image, even if it is in a drive: Proxmox does not check that. A missing image is no error.
    pub async fn delete_image(&self, node: &str, storage: &str, name: &str) -> Result<()> {
        let path = ["nodes", node, "storage", storage, "content", &volume(storage, name)];
        let call = Call { name: "delete_image", method: Method::DELETE, path: &path, parameters: &[] };
        self.finish(&self.call::<String>(call).await?).await
    }
}
