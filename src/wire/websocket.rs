//! A WebSocket as a stream of bytes.

use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::Response;
use axum::{body::Body, extract::Request};
use futures::{SinkExt, StreamExt};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::{client::generate_key, server::create_response_with_body};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

/// The most bytes that are sent in one frame. Proxmox takes frames of at most twice this.
const CHUNK: usize = 64 << 10;
const LARGEST_MESSAGE: usize = 1 << 20;
/// The silence after which a server pings. A screen can be still for longer than a proxy or a client allows silence.
const PING_AFTER: Duration = Duration::from_secs(20);
const DEADLINE: Duration = Duration::from_secs(60);

/// The bytes of a WebSocket. Dropping the stream closes the WebSocket.
pub type Stream = DuplexStream;

/// Returns the headers with which a client asks for a WebSocket.
pub fn offer() -> HeaderMap {
    let fixed =
        [(header::CONNECTION, "Upgrade"), (header::UPGRADE, "websocket"), (header::SEC_WEBSOCKET_VERSION, "13")];
    let mut headers = HeaderMap::from_iter(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    headers.extend(HeaderValue::try_from(generate_key()).map(|key| (header::SEC_WEBSOCKET_KEY, key)));
    headers
}

/// Starts the client's side of a WebSocket, on a connection whose server has agreed to the upgrade.
pub async fn client(connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Stream {
    into_stream(connection, Role::Client).await
}

/// A client's request for a WebSocket.
pub struct Offer {
    acceptance: Response,
    upgrade: OnUpgrade,
}

impl Offer {
    pub fn of(request: &mut Request) -> Option<Self> {
        let acceptance = create_response_with_body(request, Body::empty).ok()?;
        Some(Self { acceptance, upgrade: request.extensions_mut().remove()? })
    }

    /// Returns the response that accepts the offer. `serve` runs once that response has been sent.
    pub fn accept<F: Future<Output: Send> + Send>(self, serve: impl FnOnce(Stream) -> F + Send + 'static) -> Response {
        tokio::spawn(async move {
            if let Ok(Ok(connection)) = timeout(DEADLINE, self.upgrade).await {
                serve(into_stream(TokioIo::new(connection), Role::Server).await).await;
            }
        });
        self.acceptance
    }
}

async fn into_stream(connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, role: Role) -> Stream {
    let limits =
        WebSocketConfig::default().max_message_size(Some(LARGEST_MESSAGE)).max_frame_size(Some(LARGEST_MESSAGE));
    let (mut sink, mut messages) = WebSocketStream::from_raw_socket(connection, role, Some(limits)).await.split();
    let (stream, far_end) = tokio::io::duplex(CHUNK);
    let (mut written, mut to_read) = tokio::io::split(far_end);
    let receive = async move {
        while let Some(Ok(message)) = messages.next().await {
            if message.is_binary() && to_read.write_all(&message.into_data()).await.is_err() {
                break;
            }
        }
    };
    let send = async move {
        let mut chunk = vec![0; CHUNK];
        loop {
            let message = match timeout(PING_AFTER, written.read(&mut chunk)).await {
                Ok(Ok(0) | Err(_)) => break,
                Ok(Ok(length)) => Message::binary(chunk[..length].to_vec()),
                Err(_) if role == Role::Server => Message::Ping(Default::default()),
                Err(_) => continue,
            };
            if !matches!(timeout(DEADLINE, sink.send(message)).await, Ok(Ok(()))) {
                return;
            }
        }
        let _ = timeout(DEADLINE, sink.close()).await;
    };
    tokio::spawn(async {
        tokio::select! { () = receive => {}, () = send => {} }
    });
    stream
}
