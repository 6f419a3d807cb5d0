//! TLS listeners that can close and reopen on the same port.

use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::{ConnectInfo, Request};
use axum::handler::HandlerWithoutStateExt;
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::net::TcpSocket;

use super::http::{self, Connection};
use super::state::Cluster;

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "Simulated Proxmox CA");
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    async fn issue(&self, ip: IpAddr) -> Result<RustlsConfig> {
        let key = KeyPair::generate()?;
        let params = CertificateParams::new([ip.to_string(), "localhost".into()])?;
        let chain = vec![params.signed_by(&key, &self.0)?.der().to_vec()];
        Ok(without_http2(&RustlsConfig::from_der(chain, key.serialize_der()).await?))
    }
}

/// Returns TLS settings that do not offer HTTP/2. The default offers it, but pveproxy does not speak it.
pub fn without_http2(config: &RustlsConfig) -> RustlsConfig {
    let mut config = Arc::unwrap_or_clone(config.get_inner());
    config.alpn_protocols.clear();
    RustlsConfig::from_config(Arc::new(config))
}

pub struct Listener {
    pub node: String,
    addr: SocketAddr,
    pub tls: RustlsConfig,
    runtime: tokio::runtime::Handle,
    serving: Option<Serving>,
    /// A socket that is bound but never listens, so that the port is not given away while the node is down.
    _reservation: TcpSocket,
}

impl Listener {
    pub async fn new(node: &str, addr: SocketAddr, authority: &Authority) -> Result<Self> {
        let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(addr).with_context(|| format!("binding {addr}"))?;
        Ok(Self {
            node: node.into(),
            addr: socket.local_addr()?,
            tls: authority.issue(addr.ip()).await?,
            runtime: tokio::runtime::Handle::current(),
            serving: None,
            _reservation: socket,
        })
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.addr)
    }

    pub fn set_open(&mut self, open: bool, cluster: &Cluster) -> Result<()> {
        if open != self.serving.is_some() {
            self.serving = open.then(|| self.serve(cluster.clone())).transpose()?;
        }
        Ok(())
    }

    fn serve(&self, cluster: Cluster) -> Result<Serving> {
        let _runtime = self.runtime.enter();
        let listener = TcpListener::bind(self.addr)?;
        let socket = OwnedFd::from(listener.try_clone()?).into();
        let handle = axum_server::Handle::new();
        let mut server = axum_server::from_tcp(listener)?
            .acceptor(RustlsAcceptor::new(self.tls.clone()).acceptor(NoDelayAcceptor))
            .handle(handle.clone());
        server.http_builder().http1().header_read_timeout(IDLE_TIMEOUT);
        let node = self.node.clone();
        let handler = move |ConnectInfo(connection), request: Request| http::serve(cluster, node, connection, request);
        tokio::spawn(server.serve(handler.into_make_service_with_connect_info::<Connection>()));
        Ok(Serving { handle, socket })
    }
}

struct Serving {
    handle: axum_server::Handle<SocketAddr>,
    /// The listening socket, as the one type that offers `shutdown`.
    socket: TcpStream,
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.handle.shutdown();
        // The server's task ends a little later, but connections must be refused from now.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
