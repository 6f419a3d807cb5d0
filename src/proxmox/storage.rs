//! ISO images on a storage.

use super::{Call, Client, DEADLINE, Error, Result, data};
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

pub fn volume(storage: &str, name: &str) -> String {
    format!("{storage}:iso/{name}")
}

impl Client {
    /// Overwrites an image of the same name.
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

    /// The names of the images.
    pub async fn images(&self, node: &str, storage: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Volume {
            volid: String,
        }
        let volumes: Vec<Volume> =
            self.get("images", &["nodes", node, "storage", storage, "content"], &[("content", "iso")]).await?;
        Ok(volumes.iter().filter_map(|volume| Some(volume.volid.split_once(":iso/")?.1.into())).collect())
    }

    /// Proxmox does not check whether it is in a drive. One that is not there is no error.
    pub async fn delete_image(&self, node: &str, storage: &str, name: &str) -> Result<()> {
        let path = ["nodes", node, "storage", storage, "content", &volume(storage, name)];
        let call = Call { name: "delete_image", method: Method::DELETE, path: &path, parameters: &[] };
        self.finish(&self.call::<String>(call).await?).await
    }
}
