//! Who may call the access API: only the API server, known by its client certificate.
//! Kubernetes publishes that certificate's CA and names in a ConfigMap, and may change them.

use crate::kubernetes::call;
use crate::sync::lock;
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime, pem::PemObject};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Debug)]
struct Trust {
    authority: Arc<dyn ClientCertVerifier>,
    /// The common names that a caller's certificate may have. If there are none, any name is accepted.
    names: Vec<String>,
}

/// Verifies callers' certificates. It admits nobody until it has read the ConfigMap.
#[derive(Debug, Default)]
pub struct Callers(Mutex<Option<Trust>>);

fn algorithms() -> WebPkiSupportedAlgorithms {
    default_provider().signature_verification_algorithms
}

impl Callers {
    pub async fn follow(&self, kube: &kube::Client, interval: Duration) {
        loop {
            match read(kube).await {
                Ok(trust) => *lock(&self.0) = Some(trust),
                Err(error) => tracing::warn!("cannot read who may call the access API: {error:#}"),
            }
            let is_known = lock(&self.0).is_some();
            tokio::time::sleep(if is_known { interval } else { Duration::from_secs(1) }).await;
        }
    }
}

async fn read(kube: &kube::Client) -> Result<Trust> {
    let config_maps = Api::<ConfigMap>::namespaced(kube.clone(), "kube-system");
    let published = call(config_maps.get("extension-apiserver-authentication")).await?;
    let field = |key: &str| published.data.as_ref()?.get(key);
    let pem = field("requestheader-client-ca-file")
        .context("the API server has no aggregation layer; give it the --requestheader flags")?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    let names =
        field("requestheader-allowed-names").map(|names| serde_json::from_str::<Option<_>>(names)).transpose()?;
    let authority = WebPkiClientVerifier::builder_with_provider(roots.into(), default_provider().into()).build()?;
    Ok(Trust { authority, names: names.flatten().unwrap_or_default() })
}

impl ClientCertVerifier for Callers {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let trust = lock(&self.0);
        let Trust { authority, names } = trust.as_ref().ok_or(CertificateError::UnknownIssuer)?;
        let verified = authority.verify_client_cert(presented, chain, now)?;
        let (_, certificate) =
            x509_parser::parse_x509_certificate(presented).map_err(|_| CertificateError::BadEncoding)?;
        let name = certificate.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
        let is_allowed = names.is_empty() || names.iter().any(|allowed| Some(&**allowed) == name);
        is_allowed.then_some(verified).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}
