//! Connections to the API server: through the proxy, if there is one, and with TLS.

use super::kubeconfig::Route;
use super::login::Login;
use super::{DEADLINE, WATCH_SECONDS};
use crate::wire::tls;
use anyhow::{Context, Result};
use hyper::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::TokioIo;
use kube::Config;
use kube::client::ConfigExt;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

/// A watch or a transfer may take any time, as long as it is never silent for this long.
const SILENCE: Duration = DEADLINE.saturating_add(Duration::from_secs(WATCH_SECONDS as u64));

/// Opens a stream that ends at the API server. The stream may itself be TLS to a proxy.
type Dialler = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;
pub type Connector = TimeoutConnector<HttpsConnector<Dialler>>;

pub fn connector(route: &Route, login: &Login) -> Result<Connector> {
    let trust = trust(&route.config).context("cannot use the kubeconfig's certificate authority")?;
    let (dialler, mut tls) = (dialler(route, &trust), trust);
    if let Some((certificate, key)) = &login.identity {
        let identity = identity(certificate, key).context("cannot use the kubeconfig's client certificate and key")?;
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = route.config.tls_server_name.clone() {
        let name = name.try_into().context("the kubeconfig's tls-server-name is not a host's name")?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let mut connector = TimeoutConnector::new(https.enable_http1().wrap_connector(dialler));
    connector.set_connect_timeout(Some(DEADLINE));
    connector.set_read_timeout(Some(SILENCE));
    connector.set_write_timeout(Some(SILENCE));
    connector.set_reset_reader_on_write(true);
    Ok(connector)
}

/// Builds the TLS settings that verify the API server. kube would refuse a server that presents the CA's own
/// certificate, which kubectl accepts. kube is still used for a pod's CA file, since it follows changes to that file.
fn trust(config: &Config) -> Result<ClientConfig> {
    match config.root_cert.clone().filter(|_| config.root_cert_file.is_none()) {
        Some(roots) => tls::trusting(roots.into_iter().map(Into::into).collect()).context("it holds no certificate"),
        None => {
            let mut anonymous = config.clone();
            anonymous.auth_info = Default::default();
            Ok(anonymous.rustls_client_config()?)
        }
    }
}

/// Loads a client certificate without parsing it, since rustls cannot parse anything older than X.509 v3.
fn identity(certificate: &[u8], key: &[u8]) -> Result<CertifiedKey> {
    let chain = CertificateDer::pem_slice_iter(certificate).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty()).context("the certificate is not PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key).ok().context("the key is not PEM, or has a password")?;
    let key = rustls::crypto::aws_lc_rs::sign::any_supported_type(&key);
    Ok(CertifiedKey::new(chain, key.context("the key must be ECDSA, Ed25519, or RSA of 2048 bits or more")?))
}

fn dialler(route: &Route, trust: &ClientConfig) -> Dialler {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let Some(proxy) = &route.proxy else {
        return Dialler::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from));
    };
    let (uri, host) = (proxy.uri().clone(), proxy.uri().authority().map(ToString::to_string).unwrap_or_default());
    let name_proxy = move |error: anyhow::Error| BoxError::from(format!("through the proxy {host}: {error:#}"));
    if uri.scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
        let mut socks = SocksV5::new(uri, tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return Dialler::new(socks.map_response(MaybeHttpsStream::Http).map_err(move |error| name_proxy(error.into())));
    }
    // As in kubectl, an https proxy is judged by the cluster's authority.
    let to_proxy = HttpsConnectorBuilder::new().with_tls_config(trust.clone()).https_or_http().enable_http1();
    let mut tunnel = Tunnel::new(uri, to_proxy.wrap_connector(tcp));
    if let Some(authorization) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(authorization.clone());
    }
    Dialler::new(tunnel.map_err(move |error| name_proxy(error.into())))
}
