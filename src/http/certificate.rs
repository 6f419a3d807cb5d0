//! The certificate of a server that the API server calls: issued, shared through a Secret, trusted through `caBundle`, and renewed.
//!
//! Each certificate has a CA of its own, whose key is thrown away. The bundle has the new CA and the one
//! in use, and a replica changes over only after it has seen the bundle in place, so no request fails.

use crate::kubernetes::call;
use anyhow::{Context, Result};
use axum::Router;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use axum_server::{Handle, accept::NoDelayAcceptor};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration as Configuration;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::{Api, Patch};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::server::{NoClientAuth, danger::ClientCertVerifier};
use serde_json::json;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;
use time::OffsetDateTime;
use tokio::sync::SetOnce;

const LIFETIME: time::Duration = time::Duration::days(365);
const PEM_END: &str = "-----END CERTIFICATE-----\n";
const HOST_ANNOTATION: &str = "sandpool.dev/host";

#[derive(Clone, PartialEq)]
struct Identity {
    certificate: String,
    key: String,
    /// The CA of `certificate`, then that of its predecessor.
    bundle: String,
}

/// The object, by name, that tells the API server where a server is and which CA to trust there.
pub enum Registration {
    Webhook(String),
    ApiService(String),
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Issuer {
    /// The controller issues and renews them, and fills in caBundle
    Own,
    /// Something else does, such as cert-manager, and the controller serves what is in the Secrets
    External,
}

/// An HTTPS server that obtains and renews its own certificate.
pub struct TlsServer {
    issuer: Issuer,
    kube: kube::Client,
    secrets: Api<Secret>,
    registration: Registration,
    interval: Duration,
    callers: Arc<dyn ClientCertVerifier>,
    served: Option<Identity>,
}

/// What was last read from a registration's object.
struct Registered {
    host: String,
    secret: String,
    version: Option<String>,
    /// Each `caBundle`, with the name of its webhook. For an APIService the name is empty.
    bundles: Vec<(String, Option<ByteString>)>,
}

impl TlsServer {
    /// The certificate's Secret is in `namespace`, and is checked at each `interval`.
    pub fn new(
        kube: &kube::Client,
        namespace: &str,
        registration: Registration,
        issuer: Issuer,
        interval: Duration,
    ) -> Self {
        let (secrets, callers) = (Api::namespaced(kube.clone(), namespace), Arc::new(NoClientAuth));
        Self { kube: kube.clone(), secrets, registration, issuer, interval, callers, served: None }
    }

    pub fn admitting(self, callers: Arc<dyn ClientCertVerifier>) -> Self {
        Self { callers, ..self }
    }

    /// Serves `routes`, and sets `serving` once there is a certificate. After `stop`, open requests get 2 s to finish.
    pub async fn serve(
        mut self,
        listener: TcpListener,
        routes: Router,
        serving: &SetOnce<()>,
        stop: &SetOnce<()>,
    ) -> Result<()> {
        let tls = tokio::select! {
            tls = self.first_certificate() => tls,
            _ = stop.wait() => return Ok(()),
        };
        let handle = Handle::new();
        let acceptor = RustlsAcceptor::new(tls.clone()).acceptor(NoDelayAcceptor::new());
        let server = axum_server::from_tcp(listener)?.acceptor(acceptor).handle(handle.clone());
        let _ = serving.set(());
        let wind_down = async {
            stop.wait().await;
            handle.graceful_shutdown(Some(Duration::from_secs(2)));
        };
        tokio::select! {
            served = server.serve(routes.into_make_service()) => Ok(served?),
            _ = async { tokio::join!(self.renew_forever(&tls), wind_down) } => Ok(()),
        }
    }

    fn tls(&self, identity: &Identity) -> Result<Arc<ServerConfig>> {
        let chain = CertificateDer::pem_slice_iter(identity.certificate.as_bytes()).collect::<Result<_, _>>()?;
        let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes())?;
        let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_client_cert_verifier(self.callers.clone());
        Ok(Arc::new(builder.with_single_cert(chain, key)?))
    }

    async fn first_certificate(&mut self) -> RustlsConfig {
        loop {
            let attempt = async {
                let identity = self.publish().await?;
                anyhow::Ok((RustlsConfig::from_config(self.tls(&identity)?), identity))
            };
            match attempt.await {
                Ok((tls, identity)) => {
                    self.served = Some(identity);
                    return tls;
                }
                Err(error) => tracing::warn!("waiting for the {}'s certificate: {error:#}", self.registration.server()),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Checks the certificate at each interval. A new one is served once two passes in a row have seen it published.
    async fn renew_forever(&mut self, tls: &RustlsConfig) {
        let mut seen = None;
        loop {
            tokio::time::sleep(self.interval).await;
            let pass = async {
                let identity = self.publish().await?;
                if seen.replace(identity.clone()).as_ref() == Some(&identity) && self.served != seen {
                    tls.reload_from_config(self.tls(&identity)?);
                    self.served = Some(identity);
                    tracing::info!("serving a new {} certificate", self.registration.server());
                }
                anyhow::Ok(())
            };
            if let Err(error) = pass.await {
                tracing::warn!("cannot check the {}'s certificate: {error:#}", self.registration.server());
            }
        }
    }

    /// Returns what is to be served, once the Secret and `caBundle` have it. Both writes are conditional,
    /// and the Secret is read second, so that a slow replica cannot put back an old bundle.
    async fn publish(&self) -> Result<Identity> {
        let registered = self.registration.read(&self.kube).await?;
        let Registered { host, secret: name, .. } = &registered;
        let secret = call(self.secrets.get_opt(name)).await?;
        let stored = secret.as_ref().and_then(Identity::read);
        if self.issuer == Issuer::External {
            return stored
                .with_context(|| format!("the Secret \"{name}\" has no tls.crt and tls.key yet; see its Certificate"));
        }
        let issued_for = secret.as_ref().and_then(|secret| secret.metadata.annotations.as_ref()?.get(HOST_ANNOTATION));
        let is_usable = |stored: &Identity| !stored.bundle.is_empty() && stored.is_young() && self.tls(stored).is_ok();
        let identity = match stored {
            Some(stored) if issued_for == Some(host) && is_usable(&stored) => stored,
            stored => {
                let new = Identity::issue(host, self.served.as_ref().or(stored.as_ref()))?;
                let version = secret.as_ref().map(|secret| &secret.metadata.resource_version);
                let wanted = serde_json::from_value(json!({
                    "metadata": {"name": name, "resourceVersion": version, "annotations": {HOST_ANNOTATION: host}},
                    "type": "kubernetes.io/tls",
                    "stringData": {"tls.crt": new.certificate, "tls.key": new.key, "ca.crt": new.bundle},
                }))?;
                match secret {
                    Some(_) => call(self.secrets.replace(name, &Default::default(), &wanted)).await?,
                    None => call(self.secrets.create(&Default::default(), &wanted)).await?,
                };
                new
            }
        };

        self.registration.trust(&self.kube, &registered, ByteString(identity.bundle.clone().into())).await?;
        Ok(identity)
    }
}

impl Registration {
    fn server(&self) -> &'static str {
        if matches!(self, Self::Webhook(_)) { "webhook" } else { "access API" }
    }

    async fn read(&self, kube: &kube::Client) -> Result<Registered> {
        match self {
            Self::Webhook(name) => {
                let configuration: Configuration = call(Api::all(kube.clone()).get(name)).await?;
                let host = host(&configuration).context("the webhook configuration has neither a Service nor a URL")?;
                let webhooks = configuration.webhooks.into_iter().flatten();
                let bundles = webhooks.map(|webhook| (webhook.name, webhook.client_config.ca_bundle));
                let (secret, version) = (format!("{name}-webhook-tls"), configuration.metadata.resource_version);
                Ok(Registered { host, secret, version, bundles: bundles.collect() })
            }
            Self::ApiService(name) => {
                let APIService { metadata, spec, .. } = call(Api::all(kube.clone()).get(name)).await?;
                let spec = spec.unwrap_or_default();
                let service = spec.service.and_then(|service| service.name.zip(service.namespace));
                let (service, namespace) = service.context("the APIService names no Service")?;
                let (host, secret) = (format!("{service}.{namespace}.svc"), format!("{service}-tls"));
                let bundles = vec![(String::new(), spec.ca_bundle)];
                Ok(Registered { host, secret, version: metadata.resource_version, bundles })
            }
        }
    }

    async fn trust(&self, kube: &kube::Client, registered: &Registered, bundle: ByteString) -> Result<()> {
        let stale: Vec<_> =
            registered.bundles.iter().filter(|(_, trusted)| trusted.as_ref() != Some(&bundle)).collect();
        let (metadata, options) = (json!({"resourceVersion": registered.version}), Default::default());
        match self {
            _ if stale.is_empty() => Ok(()),
            Self::Webhook(name) => {
                let webhooks: Vec<_> =
                    stale.iter().map(|(name, _)| json!({"name": name, "clientConfig": {"caBundle": bundle}})).collect();
                let patch = Patch::Strategic(json!({"metadata": metadata, "webhooks": webhooks}));
                call(Api::<Configuration>::all(kube.clone()).patch(name, &options, &patch)).await.map(drop)
            }
            Self::ApiService(name) => {
                let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"caBundle": bundle}}));
                call(Api::<APIService>::all(kube.clone()).patch(name, &options, &patch)).await.map(drop)
            }
        }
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
        Some(Self { certificate: text("tls.crt")?, key: text("tls.key")?, bundle: text("ca.crt").unwrap_or_default() })
    }

    /// Returns whether the certificate has over a third of its life left.
    fn is_young(&self) -> bool {
        let is_young = || {
            let (_, pem) = x509_parser::pem::parse_x509_pem(self.certificate.as_bytes()).ok()?;
            let validity = pem.parse_x509().ok()?.validity().clone();
            let (from, until) = (validity.not_before.to_datetime(), validity.not_after.to_datetime());
            Some(until - OffsetDateTime::now_utc() > (until - from) / 3)
        };
        is_young() == Some(true)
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
        let mut authority = parameters(Vec::new(), format!("sandpool CA {}", uuid::Uuid::new_v4()))?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let mut leaf = parameters(vec![host.into()], "sandpool".into())?;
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
