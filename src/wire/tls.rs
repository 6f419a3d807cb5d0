//! Trust in a set of certificates: a server is accepted if one of them signed its certificate, or is its certificate.
//!
//! The second is needed because `openssl req -x509` marks a certificate as an authority, and gives it no name
//! that a verifier would accept. A server that proves that it owns the very certificate needs no name.

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use std::sync::Arc;

#[derive(Debug)]
struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    signed_by_them: Arc<WebPkiServerVerifier>,
}

/// Returns TLS settings that trust these certificates, or `None` if none of them is usable.
pub fn trusting(certificates: Vec<CertificateDer<'static>>) -> Option<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.iter().cloned());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let signed_by_them = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build().ok()?;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().ok()?;
    let trust = Arc::new(Trust { certificates, signed_by_them });
    Some(builder.dangerous().with_custom_certificate_verifier(trust).with_no_client_auth())
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.certificates.contains(presented) {
            return self.signed_by_them.verify_server_cert(presented, intermediates, name, ocsp, now);
        }
        match x509_parser::parse_x509_certificate(presented) {
            Ok((_, certificate)) if certificate.validity().is_valid() => Ok(ServerCertVerified::assertion()),
            Ok(_) => Err(CertificateError::Expired.into()),
            Err(_) => Err(CertificateError::BadEncoding.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.signed_by_them.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.signed_by_them.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.signed_by_them.supported_verify_schemes()
    }
}
