//! A VM's VNC display. Its ticket and its password go no further than this file.

use super::qemu::Vm;
use super::{Call, Client, Error, Result, number};
use crate::wire::{rfb, websocket};
use reqwest::Method;
use serde::Deserialize;

#[derive(Deserialize)]
struct Proxy {
    #[serde(deserialize_with = "number")]
    port: Option<i64>,
    ticket: String,
    password: String,
}

impl Client {
    /// A session that has been logged in to. A VM has one password at a time, so of two calls at once, one may fail.
    pub async fn display(&self, vm: &Vm) -> Result<websocket::Stream> {
        let wanted = [("websocket", "1"), ("generate-password", "1")];
        let proxy: Proxy = self.on_vm("vncproxy", Method::POST, vm, &["vncproxy"], &wanted).await?;
        let path = ["nodes", &vm.node, "qemu", &vm.vmid.to_string(), "vncwebsocket"];
        let query = [("port", &*proxy.port.unwrap_or_default().to_string()), ("vncticket", &proxy.ticket)];
        let call = Call { name: "vncwebsocket", method: Method::GET, path: &path, parameters: &[] };
        let response = self.send_as(&call, |request| request.query(&query).headers(websocket::offer())).await?;
        let mut stream = websocket::client(response.upgrade().await.map_err(Error::in_transit)?).await;
        rfb::log_in(&mut stream, Some(&proxy.password)).await.map_err(Error::unknown)?;
        Ok(stream)
    }
}
