//! The certificate that a stack's servers present.

use std::net::Ipv4Addr;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// A server certificate, its key and the CA that signed it, as PEM.
pub struct Identity {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Identity {
    pub fn issue(ip: Ipv4Addr) -> Result<Self, rcgen::Error> {
        Self::issue_for(&[&ip.to_string()])
    }

    /// Issues a server certificate for these addresses and names.
    pub fn issue_for(names: &[&str]) -> Result<Self, rcgen::Error> {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        Self::signed(CertificateParams::new(names)?, &authority()?)
    }

    /// Issues two client certificates with these common names, from one CA.
    pub fn clients(names: [&str; 2]) -> Result<[Self; 2], rcgen::Error> {
        let authority = authority()?;
        let [first, second] = names.map(|name| {
            let mut client = CertificateParams::default();
            client.distinguished_name.push(DnType::CommonName, name);
            client.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ClientAuth];
            Self::signed(client, &authority)
        });
        Ok([first?, second?])
    }

    /// Makes a CA, and returns its own certificate and key.
    pub fn authority() -> Result<Self, rcgen::Error> {
        let authority = authority()?;
        Ok(Self { ca: authority.pem(), certificate: authority.pem(), key: authority.key().serialize_pem() })
    }

    fn signed(mut leaf: CertificateParams, authority: &CertifiedIssuer<KeyPair>) -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate()?;
        // Python's strict verification asks for this, and for the CA's key usage.
        leaf.use_authority_key_identifier_extension = true;
        Ok(Self { ca: authority.pem(), certificate: leaf.signed_by(&key, authority)?.pem(), key: key.serialize_pem() })
    }
}

fn authority() -> Result<CertifiedIssuer<'static, KeyPair>, rcgen::Error> {
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
    ca.distinguished_name.push(DnType::CommonName, "stack CA");
    CertifiedIssuer::self_signed(ca, KeyPair::generate()?)
}
