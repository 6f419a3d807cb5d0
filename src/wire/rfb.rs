//! The opening of an RFB (VNC) session, up to the client's first message, from either side.

use des::Des;
use des::cipher::{BlockCipherEncrypt, KeyInit};
use std::io::{Error, ErrorKind, Result};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

const VERSION: &[u8; 12] = b"RFB 003.008\n";
const NO_PASSWORD: u8 = 1;
const PASSWORD: u8 = 2;
const DEADLINE: Duration = Duration::from_secs(20);
/// How long a viewer may take to log in. A person may have to type the password.
const TYPING_TIME: Duration = Duration::from_secs(120);
/// How long the server is given to close its side, once the viewer has left.
const CLOSING_TIME: Duration = Duration::from_secs(5);

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

pub async fn read<const N: usize>(stream: &mut impl Stream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

fn scheme(password: Option<&str>) -> u8 {
    if password.is_some() { PASSWORD } else { NO_PASSWORD }
}

fn wrong_password() -> Error {
    Error::new(ErrorKind::PermissionDenied, "the VNC password was refused")
}

/// Answers VNC's password challenge. The DES key is the password's first eight bytes, each with its bits reversed.
fn response(password: &str, mut challenge: [u8; 16]) -> [u8; 16] {
    let key: [u8; 8] = std::array::from_fn(|at| password.as_bytes().get(at).map_or(0, |byte| byte.reverse_bits()));
    let cipher = Des::new(&key.into());
    challenge.as_chunks_mut::<8>().0.iter_mut().for_each(|block| cipher.encrypt_block(block.into()));
    challenge
}

pub async fn log_in(server: &mut impl Stream, password: Option<&str>) -> Result<()> {
    let handshake = async {
        if !read::<12>(server).await?.starts_with(b"RFB 003.") {
            return Err(Error::other("the display does not speak VNC"));
        }
        server.write_all(VERSION).await?;
        let mut offered = vec![0; server.read_u8().await?.into()];
        server.read_exact(&mut offered).await?;
        if !offered.contains(&scheme(password)) {
            return Err(Error::other("the display asks for an unknown kind of login"));
        }
        server.write_u8(scheme(password)).await?;
        if let Some(password) = password {
            let challenge = read(server).await?;
            server.write_all(&response(password, challenge)).await?;
        }
        if server.read_u32().await? == 0 { Ok(()) } else { Err(wrong_password()) }
    };
    timeout(DEADLINE, handshake).await?
}

/// Plays the server's side of the login, for a viewer of RFB 3.3, 3.7 or 3.8.
pub async fn admit(viewer: &mut impl Stream, password: Option<&str>) -> Result<()> {
    let handshake = async {
        viewer.write_all(VERSION).await?;
        let version = read::<12>(viewer).await?;
        if version < *b"RFB 003.007\n" {
            viewer.write_u32(scheme(password).into()).await?;
        } else {
            viewer.write_all(&[1, scheme(password)]).await?;
            viewer.read_u8().await?;
        }
        let Some(password) = password else {
            return if version < *VERSION { Ok(()) } else { viewer.write_u32(0).await };
        };
        let challenge = uuid::Uuid::new_v4().into_bytes();
        viewer.write_all(&challenge).await?;
        if read(viewer).await? == response(password, challenge) {
            return viewer.write_u32(0).await;
        }
        viewer.write_all(b"\0\0\0\x01\0\0\0\x0ewrong password").await?;
        Err(wrong_password())
    };
    timeout(TYPING_TIME, handshake).await?
}

/// Refuses a viewer of RFB 3.7 or 3.8, and tells it why.
pub async fn turn_away(viewer: &mut impl Stream, why: &str) -> Result<()> {
    viewer.write_all(VERSION).await?;
    timeout(DEADLINE, read::<12>(viewer)).await??;
    viewer.write_all(&[&[0], &(why.len() as u32).to_be_bytes()[..], why.as_bytes()].concat()).await
}

/// Joins a viewer that has been admitted to a server that has been logged in to, until either leaves.
pub async fn relay(viewer: &mut impl Stream, server: &mut impl Stream) -> Result<()> {
    // The server says nothing before the viewer has spoken, so a read ends only when it leaves.
    tokio::select! { asked = viewer.read_u8() => asked?, left = server.read_u8() => return left.map(drop) };
    // The shared flag is always set, so that no viewer can have the screen to itself.
    server.write_u8(1).await?;
    let ((mut from_viewer, mut to_viewer), (mut from_server, mut to_server)) =
        (tokio::io::split(viewer), tokio::io::split(server));
    let copied = tokio::select! {
        copied = tokio::io::copy(&mut from_viewer, &mut to_server) => copied,
        copied = tokio::io::copy(&mut from_server, &mut to_viewer) => copied,
    };
    // The viewer's last keys may still be on their way, and the caller may exit next.
    to_server.shutdown().await?;
    let _ = timeout(CLOSING_TIME, tokio::io::copy(&mut from_server, &mut tokio::io::sink())).await;
    copied.map(drop)
}
