//! Where Proxmox is and how to log in, as a Secret's keys give it.

use crate::wire::tls;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{ClientBuilder, Url};
use rustls::pki_types::{CertificateDer, pem::PemObject};

/// Proxmox's URLs, the API token and the TLS settings. The type is deliberately not `Debug`, since it has the token.
#[derive(PartialEq)]
pub struct Credentials {
    pub(super) urls: Vec<Url>,
    pub(super) token_id: String,
    authorization: HeaderValue,
    ca: Option<String>,
    insecure: bool,
}

impl Credentials {
    /// Reads a Secret's keys. An error names the key and never repeats a value, since values get pasted under wrong keys.
    pub fn parse(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let optional = |key| {
            let value = lookup(key)?.trim_start_matches('\u{feff}').trim().to_owned();
            (!value.is_empty()).then_some(value)
        };
        let required =
            |key| optional(key).ok_or(format!("it has no key `{key}`; it needs url, tokenId and tokenSecret"));
        let (urls, id, secret) = (required("url")?, required("tokenId")?, required("tokenSecret")?);
        if !id.contains('@') || !id.contains('!') || id.contains('=') {
            return Err(
                "`tokenId` must have the form user@realm!name, with the token's value under `tokenSecret`".into()
            );
        }
        let mut authorization = HeaderValue::try_from(format!("PVEAPIToken={id}={secret}"))
            .map_err(|_| "`tokenId` or `tokenSecret` holds a line break or a control character; paste it again")?;
        authorization.set_sensitive(true);
        let insecure = match optional("insecureSkipVerify").map(|value| value.to_lowercase()).as_deref() {
            Some("true" | "1" | "yes" | "on") => true,
            Some("false" | "0" | "no" | "off") | None => false,
            Some(_) => return Err("`insecureSkipVerify` must be true or false".into()),
        };
        let urls = urls.split(|c: char| c == ',' || c.is_whitespace()).filter(|url| !url.is_empty());
        Ok(Self {
            urls: urls.map(api_root).collect::<Result<_, _>>()?,
            token_id: id,
            authorization,
            ca: optional("ca.crt"),
            insecure,
        })
    }

    pub(super) fn apply(&self, builder: ClientBuilder) -> Result<ClientBuilder, String> {
        let builder = builder.default_headers(HeaderMap::from_iter([(AUTHORIZATION, self.authorization.clone())]));
        if self.insecure {
            return Ok(builder.tls_danger_accept_invalid_certs(true));
        }
        let Some(pem) = &self.ca else { return Ok(builder) };
        let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().ok();
        let unusable = "`ca.crt` holds no PEM certificate; copy /etc/pve/pve-root-ca.pem into it";
        Ok(builder.tls_backend_preconfigured(certificates.and_then(tls::trusting).ok_or(unusable)?))
    }
}

fn api_root(text: &str) -> Result<Url, String> {
    let invalid = |cause: &str| format!("`url` {cause}; write it as https://pve1.example.org:8006");
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    if !scheme.eq_ignore_ascii_case("https") {
        return Err(invalid("must use https"));
    }
    let mut url = Url::parse(&format!("https://{rest}")).map_err(|e| invalid(&format!("is not a URL ({e})")))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(invalid("must not hold a user or a password"));
    }
    // `Url` drops an explicit 443, which here differs from no port at all.
    if url.port().is_none() && !rest.split(['/', '?', '#']).next().is_some_and(|host| host.ends_with(":443")) {
        url.set_port(Some(8006)).map_err(|()| invalid("has no host"))?;
    }
    let prefix = url.path().trim_end_matches('/').trim_end_matches("/api2/json").to_owned();
    url.set_path(&format!("{prefix}/api2/json"));
    url.set_query(None);
    url.set_fragment(None);
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_as_people_paste_them_lead_to_the_api() {
        for (text, root) in [
            ("pve1", "https://pve1:8006/api2/json"),
            ("https://pve1/", "https://pve1:8006/api2/json"),
            ("HTTPS://pve1:8006/api2/json/", "https://pve1:8006/api2/json"),
            ("https://pve1:8006/#v1:0:18:4", "https://pve1:8006/api2/json"),
            ("https://proxy:443/pve", "https://proxy/pve/api2/json"),
            ("[fd00::443]", "https://[fd00::443]:8006/api2/json"),
        ] {
            assert_eq!(api_root(text).unwrap().as_str(), root);
        }
        assert!(api_root("http://pve1").unwrap_err().contains("must use https"));
        assert!(!api_root("https://root:hunter2@pve1").unwrap_err().contains("hunter2"));
    }
}
