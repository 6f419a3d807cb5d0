//! A proxy that speaks HTTP CONNECT and SOCKS5, and that leads to one server on loopback whatever it is asked for.

use std::io::{Error, Result};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::process::lock;

const USER: &str = "lab";
const PASSWORD: &str = "p@ss";

pub struct Proxy {
    addr: SocketAddr,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    pub async fn start(addr: SocketAddr, server: SocketAddr) -> Self {
        let (listener, asked) =
            (TcpListener::bind(addr).await.expect("the address is free"), Arc::<Mutex<_>>::default());
        let proxy = Self { addr, asked: Arc::clone(&asked) };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve(client, server, asked.clone()));
            }
        });
        proxy
    }

    /// Returns the proxy's URL, with the user and the password that it demands.
    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{USER}:{}@{}", PASSWORD.replace('@', "%40"), self.addr)
    }

    /// Returns the hosts that the proxy has been asked for since the last call.
    pub fn take_hosts(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.asked))
    }
}

async fn serve(mut client: TcpStream, server: SocketAddr, asked: Arc<Mutex<Vec<String>>>) -> Result<()> {
    let host =
        if client.read_u8().await? == 5 { greet_socks(&mut client).await } else { greet_http(&mut client).await }?;
    lock(&asked).push(host);
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await.map(drop)
}

async fn greet_http(client: &mut TcpStream) -> Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    if !head.contains(&BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))) {
        client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n").await?;
        return Err(Error::other("wrong password"));
    }
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    Ok(head.split([' ', ':']).nth(1).unwrap_or_default().into())
}

async fn counted_text(client: &mut TcpStream) -> Result<String> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await.map(|_| String::from_utf8_lossy(&bytes).into())
}

/// Answers a SOCKS5 handshake and returns the host. It takes only names, so a client that resolves them itself fails.
async fn greet_socks(client: &mut TcpStream) -> Result<String> {
    counted_text(client).await?;
    client.write_all(&[5, 2]).await?;
    client.read_u8().await?;
    if [counted_text(client).await?, counted_text(client).await?] != [USER, PASSWORD] {
        return Err(Error::other("wrong password"));
    }
    client.write_all(&[1, 0]).await?;
    client.read_u32().await?;
    let host = counted_text(client).await?;
    client.read_u16().await?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.map(|()| host)
}
