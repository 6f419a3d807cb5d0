//! The webhook's certificate: issued, shared through a Secret, trusted through `caBundle`, and renewed.
//!
//! Each certificate has a CA of its own, whose key is thrown away. The bundle holds the new CA and the one
//! in use, and a replica changes over only after it has seen the bundle in place, so no request fails.

use crate::kubernetes::call;
use anyhow::{Context, Result};
use axum_server::tls_rustls::RustlsConfig;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration as Configuration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, Patch};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use serde_json::json;
use std::time::Duration;
use time::OffsetDateTime;

const LIFETIME: time::Duration = time::Duration::days(365);
const PEM_END: &str = "-----END CERTIFICATE-----\n";
const HOST: &str = "sandpool.dev/host";

#[derive(Clone, PartialEq)]
struct Identity {
    certificate: String,
    key: String,
    /// The CA of `certificate`, then that of its predecessor.
    bundle: String,
}

pub struct Keeper {
    configurations: Api<Configuration>,
    secrets: Api<Secret>,
    name: String,
    interval: Duration,
    served: Option<Identity>,
}

impl Keeper {
    pub fn new(kube: &kube::Client, namespace: &str, name: &str, interval: Duration) -> Self {
        Self {
            configurations: Api::all(kube.clone()),
            secrets: Api::namespaced(kube.clone(), namespace),
            name: name.into(),
            interval,
            served: None,
        }
    }

    pub async fn first_certificate(&mut self) -> RustlsConfig {
        loop {
            let attempt = async {
                let identity = self.publish().await?;
                anyhow::Ok((
                    RustlsConfig::from_pem(identity.certificate.clone().into(), identity.key.clone().into()).await?,
                    identity,
                ))
            };
            match attempt.await {
                Ok((tls, identity)) => {
                    self.served = Some(identity);
                    return tls;
                }
                Err(error) => tracing::warn!("waiting for the webhook's certificate: {error:#}"),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub async fn keep(&mut self, tls: &RustlsConfig) {
        let mut seen = None;
        loop {
            tokio::time::sleep(self.interval).await;
            let pass = async {
                let identity = self.publish().await?;
                if seen.replace(identity.clone()).as_ref() == Some(&identity) && self.served != seen {
                    tls.reload_from_pem(identity.certificate.clone().into(), identity.key.clone().into()).await?;
                    self.served = Some(identity);
                    tracing::info!("serving a new webhook certificate");
                }
                anyhow::Ok(())
            };
            if let Err(error) = pass.await {
                tracing::warn!("cannot check the webhook's certificate: {error:#}");
            }
        }
    }

    /// Returns what is to be served, once the Secret and `caBundle` have it. Both writes are conditional,
    /// and the Secret is read second, so that a slow replica cannot put back an old bundle.
    async fn publish(&self) -> Result<Identity> {
        let configuration = call(self.configurations.get(&self.name)).await?;
        let host = host(&configuration).context("the webhook configuration has neither a Service nor a URL")?;
        let name = format!("{}-webhook-tls", self.name);
        let secret = call(self.secrets.get_opt(&name)).await?;
        let stored = secret.as_ref().and_then(Identity::read);
        let is_for_host =
            |secret: &Secret| secret.metadata.annotations.as_ref().and_then(|a| a.get(HOST)) == Some(&host);
        let identity = match stored {
            Some(stored) if secret.as_ref().is_some_and(is_for_host) && stored.is_usable().await => stored,
            stored => {
                let new = Identity::issue(&host, self.served.as_ref().or(stored.as_ref()))?;
                let version = secret.as_ref().map(|secret| &secret.metadata.resource_version);
                let wanted = serde_json::from_value(json!({
                    "metadata": {"name": name, "resourceVersion": version, "annotations": {HOST: host}},
                    "type": "kubernetes.io/tls",
                    "stringData": {"tls.crt": new.certificate, "tls.key": new.key, "ca.crt": new.bundle},
                }))?;
                match secret {
                    Some(_) => call(self.secrets.replace(&name, &Default::default(), &wanted)).await?,
                    None => call(self.secrets.create(&Default::default(), &wanted)).await?,
                };
                new
            }
        };

        let bundle = Some(k8s_openapi::ByteString(identity.bundle.clone().into()));
        let stale = configuration.webhooks.iter().flatten().filter(|webhook| webhook.client_config.ca_bundle != bundle);
        let webhooks: Vec<_> =
            stale.map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": bundle}})).collect();
        if !webhooks.is_empty() {
            let patch =
                json!({"metadata": {"resourceVersion": configuration.metadata.resource_version}, "webhooks": webhooks});
            call(self.configurations.patch(&self.name, &Default::default(), &Patch::Strategic(patch))).await?;
        }
        Ok(identity)
    }
}

/// The name under which the API server calls the webhook.
fn host(configuration: &Configuration) -> Option<String> {
    let target = &configuration.webhooks.as_ref()?.first()?.client_config;
    match &target.service {
        Some(service) => Some(format!("{}.{}.svc", service.name, service.namespace)),
        None => Some(reqwest::Url::parse(target.url.as_ref()?).ok()?.host_str()?.trim_matches(['[', ']']).into()),
    }
}

impl Identity {
    fn read(secret: &Secret) -> Option<Self> {
        let text = |key| String::from_utf8(secret.data.as_ref()?.get(key)?.0.clone()).ok();
        Some(Self { certificate: text("tls.crt")?, key: text("tls.key")?, bundle: text("ca.crt")? })
    }

    /// Whether it can be served, and has over a third of its life left.
    async fn is_usable(&self) -> bool {
        let is_young = || {
            let (_, pem) = x509_parser::pem::parse_x509_pem(self.certificate.as_bytes()).ok()?;
            let validity = pem.parse_x509().ok()?.validity().clone();
            let (from, until) = (validity.not_before.to_datetime(), validity.not_after.to_datetime());
            Some(until - OffsetDateTime::now_utc() > (until - from) / 3)
        };
        is_young() == Some(true)
            && RustlsConfig::from_pem(self.certificate.clone().into(), self.key.clone().into()).await.is_ok()
    }

    fn issue(host: &str, predecessor: Option<&Self>) -> Result<Self> {
        let parameters = |names: Vec<String>, subject: String| {
            let mut parameters = CertificateParams::new(names)?;
            parameters.distinguished_name.push(DnType::CommonName, subject);
            // The API server's clock may be behind ours.
            parameters.not_before = OffsetDateTime::now_utc() - time::Duration::HOUR;
            parameters.not_after = parameters.not_before + LIFETIME;
            anyhow::Ok(parameters)
        };
        let mut authority = parameters(Vec::new(), format!("sandpool webhook CA {}", uuid::Uuid::new_v4()))?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let mut leaf = parameters(vec![host.into()], "sandpool webhook".into())?;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let in_use = predecessor.and_then(|old| old.bundle.split_inclusive(PEM_END).next()).unwrap_or_default();
        Ok(Self {
            certificate: leaf.signed_by(&key, &authority)?.pem(),
            key: key.serialize_pem(),
            bundle: authority.pem() + in_use,
        })
    }
}
