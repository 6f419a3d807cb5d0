//! The certificate that a stack's servers present.

use std::net::Ipv4Addr;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

/// A server certificate, its key and the CA that signed it, as PEM.
pub(crate) struct Identity {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Identity {
    pub fn issue(ip: Ipv4Addr) -> Result<Self, rcgen::Error> {
        let (ca_key, key) = (KeyPair::generate()?, KeyPair::generate()?);
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        ca.distinguished_name.push(DnType::CommonName, "stack CA");
        let mut server = CertificateParams::new([ip.to_string()])?;
        // Python's strict verification asks for this, and for the CA's key usage.
        server.use_authority_key_identifier_extension = true;
        Ok(Self {
            ca: ca.self_signed(&ca_key)?.pem(),
            certificate: server.signed_by(&key, &Issuer::new(ca, ca_key))?.pem(),
            key: key.serialize_pem(),
        })
    }
}
