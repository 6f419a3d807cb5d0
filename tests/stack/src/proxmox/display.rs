//! `vncproxy` and `vncwebsocket`, in front of QEMU's own VNC server or an imitation of it.

use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use des::cipher::{BlockCipherEncrypt, KeyInit};
use futures::{SinkExt, StreamExt};
use hyper::upgrade::OnUpgrade;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Message, Role, WebSocketConfig};

use super::reply::{Failure, Reply};
use super::routes::Request;
use super::state::Cluster;
use crate::scratch::secret;

const CONNECT_WITHIN: Duration = Duration::from_secs(10);

/// The screen that is shown by the guests that never boot.
#[derive(Clone, Copy, Debug)]
pub struct Screen {
    pub width: u16,
    pub height: u16,
    /// The shade of every pixel.
    pub shade: u8,
    /// Whether the VNC server sends updates without end.
    pub floods: bool,
}

/// A port that waits for one connection.
pub struct Proxy {
    port: u32,
    /// The node that was asked, which is where the port listens.
    host: String,
    vmid: u32,
    opened: Instant,
}

/// Serves `vncproxy`, which answers even for a VM that has no display or does not run. Then nothing listens.
pub async fn open_proxy(cluster: &Cluster, request: &Request) -> Reply {
    let (password, port) = (secret()[..8].to_owned(), fastrand::u32(5900..6000));
    let ticket = format!("{password}:PVEVNC:67000000::{}+/=", secret());
    let machine = {
        let mut state = cluster.state();
        let vm = state.vm(&request.node, request.vmid)?;
        let listens = vm.running && vm.get("vga") != Some("none");
        vm.vnc_password = password.clone();
        let proxy = Proxy { port, host: request.via.clone(), vmid: request.vmid, opened: Instant::now() };
        state.proxies.extend(listens.then(|| (ticket.clone(), proxy)));
        state.machines.get(request.vmid).filter(|_| listens)
    };
    if let Some(machine) = machine {
        machine
            .ask_monitor(&json!({"execute": "set_password", "arguments": {"protocol": "vnc", "password": password}}))
            .await?;
    }
    Ok(json!({"port": port.to_string(), "ticket": ticket, "password": password, "user": super::TOKEN_ID}))
}

/// Uses up the ticket of a `vncwebsocket` request. Returns the vmid, for [`upgrade`].
pub fn redeem_ticket(cluster: &Cluster, request: &Request) -> Reply {
    let proxy = cluster.state().proxies.remove(request.params.get("vncticket").unwrap_or_default());
    match proxy.filter(|proxy| proxy.vmid == request.vmid && Some(proxy.port) == request.params.number("port")) {
        Some(proxy) if proxy.host == request.via && proxy.opened.elapsed() < CONNECT_WITHIN => Ok(proxy.vmid.into()),
        _ => Err(Failure::Http(502, "Connection refused".into())),
    }
}

pub fn upgrade(cluster: Cluster, vmid: u32, headers: &HeaderMap, connection: OnUpgrade) -> Response {
    let key = headers.get(header::SEC_WEBSOCKET_KEY).map(|key| derive_accept_key(key.as_bytes())).unwrap_or_default();
    tokio::spawn(async move {
        let client = hyper_util::rt::TokioIo::new(connection.await.ok()?);
        let machine = cluster.state().machines.get(vmid);
        match machine {
            Some(machine) => carry(client, machine.connect("vnc").await?).await,
            None => {
                let (near, far) = tokio::io::duplex(1 << 16);
                tokio::spawn(imitate(cluster, vmid, far));
                carry(client, near).await
            }
        }
    });
    let agreed = [
        (header::CONNECTION, "upgrade".into()),
        (header::UPGRADE, "websocket".into()),
        (header::SEC_WEBSOCKET_ACCEPT, key),
    ];
    (StatusCode::SWITCHING_PROTOCOLS, agreed).into_response()
}

async fn carry(client: impl AsyncRead + AsyncWrite + Unpin, server: impl AsyncRead + AsyncWrite) -> Option<()> {
    let limit = WebSocketConfig::default().max_frame_size(Some(128 << 10));
    let (mut to_client, mut from_client) =
        WebSocketStream::from_raw_socket(client, Role::Server, Some(limit)).await.split();
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let inward = async {
        loop {
            let message = from_client.next().await?.ok().filter(Message::is_binary)?;
            to_server.write_all(&message.into_data()).await.ok()?;
        }
    };
    let outward = async {
        let mut chunk = vec![0; 1 << 16];
        loop {
            let length = from_server.read(&mut chunk).await.ok().filter(|length| *length > 0)?;
            to_client.send(Message::binary(chunk[..length].to_vec())).await.ok()?;
        }
    };
    tokio::select! { ended = inward => ended, ended = outward => ended }
}

async fn take(client: &mut DuplexStream, count: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

/// Imitates a VNC server. Unlike QEMU's, it outlasts its VM, so that a console has to end by its lease.
async fn imitate(cluster: Cluster, vmid: u32, mut client: DuplexStream) -> std::io::Result<()> {
    client.write_all(b"RFB 003.008\n\x01\x02").await?;
    take(&mut client, 13).await?;
    let half = fastrand::u64(..).to_be_bytes();
    client.write_all(&half.repeat(2)).await?;
    let answer = take(&mut client, 16).await?;
    let password = cluster.state().guests.get(&vmid).map(|vm| vm.vnc_password.clone()).unwrap_or_default();
    let key = Vec::from_iter(password.bytes().map(u8::reverse_bits));
    let mut expected = half.into();
    des::Des::new_from_slice(&key).map_err(std::io::Error::other)?.encrypt_block(&mut expected);
    if answer != expected.repeat(2) {
        return client.write_u32(1).await;
    }
    client.write_u32(0).await?;
    take(&mut client, 1).await?;
    let Screen { width, height, .. } = cluster.state().settings.screen;
    let size = [width.to_be_bytes(), height.to_be_bytes()].concat();
    // QEMU greets with its buffer's width, and corrects that once it knows that the client can follow.
    let greeting = [width.checked_next_multiple_of(16).unwrap_or(width).to_be_bytes(), height.to_be_bytes()].concat();
    client
        .write_all(&[&greeting[..], &[32, 24, 0, 1, 0, 255, 0, 255, 0, 255, 16, 8, 0, 0, 0, 0], &[0; 4]].concat())
        .await?;
    loop {
        let kind = client.read_u8().await?;
        let length = match kind {
            0 => 19,
            2 => usize::from(take(&mut client, 3).await?[2]) * 4,
            3 => 9,
            4 => 7,
            _ => 5,
        };
        take(&mut client, length).await?;
        if kind == 2 && greeting != size {
            client.write_all(&[&[0, 0, 0, 1, 0, 0, 0, 0], &size[..], &(-223i32).to_be_bytes()].concat()).await?;
        }
        let mut owed = kind == 3;
        while owed {
            let Screen { shade, floods, .. } = cluster.state().settings.screen;
            client.write_all(&[&[0, 0, 0, 1, 0, 0, 0, 0], &size[..], &[0; 4]].concat()).await?;
            let row = vec![shade; usize::from(width) * 4];
            for _ in 0..height {
                client.write_all(&row).await?;
            }
            owed = floods;
        }
    }
}
