//! A VM's VNC display. Its ticket and its password go no further than this file.

use super::ownership::OwnedVm;
use super::{Call, Cause, Client, Error, Result, number};
use crate::wire::{rfb, websocket};
use reqwest::Method;
use serde::Deserialize;
use std::io::ErrorKind;
use tokio::sync::Mutex;

/// Locks that serialise the logins to each VM across all clients, since a VM has one VNC password at a time.
static LOGINS: [Mutex<()>; 256] = [const { Mutex::const_new(()) }; 256];

#[derive(Deserialize)]
struct Proxy {
    #[serde(deserialize_with = "number")]
    port: Option<i64>,
    ticket: String,
    password: String,
}

fn ticket_replaced() -> Error {
    let message = "others keep opening this VM's screen, and each spoils the ticket before; try again";
    Error::refused_because(Cause::Busy, message)
}

impl Client {
    /// Opens an RFB session and logs in. It fails as `Busy` if another process has asked for a session meanwhile.
    pub async fn display(&self, own: &OwnedVm) -> Result<websocket::Stream> {
        let vm = &own.vm;
        let _guard = LOGINS[vm.vmid.unsigned_abs() as usize % LOGINS.len()].lock().await;
        let wanted = [("websocket", "1"), ("generate-password", "1")];
        let proxy: Proxy = self.on_vm("vncproxy", Method::POST, vm, &["vncproxy"], &wanted).await?;
        let path = ["nodes", &vm.node, "qemu", &vm.vmid.to_string(), "vncwebsocket"];
        let query = [("port", &*proxy.port.unwrap_or_default().to_string()), ("vncticket", &proxy.ticket)];
        let call = Call { name: "vncwebsocket", method: Method::GET, path: &path, parameters: &[] };
        let response = match self.send_as(&call, |request| request.query(&query).headers(websocket::offer())).await {
            // The token has only just been accepted, so it is the ticket that is refused.
            Err(error) if error.is(Cause::BadToken) => return Err(ticket_replaced()),
            response => response?,
        };
        let mut stream = websocket::client(response.upgrade().await.map_err(Error::in_transit)?).await;
        match rfb::log_in(&mut stream, Some(&proxy.password)).await {
            Ok(()) => Ok(stream),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(ticket_replaced()),
            Err(error) => Err(Error::unknown(error)),
        }
    }
}
