//! Finding the cluster as kubectl does: its files, its address, and the proxy on the way to it.

use anyhow::{Context, Result, anyhow, ensure};
use hyper::Uri;
use hyper::header::{HeaderName, HeaderValue};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

pub struct Route {
    pub config: Config,
    pub proxy: Option<Intercept>,
}

/// Finds the cluster in the kubeconfig. With no kubeconfig at all, it finds the cluster that this pod runs in.
pub async fn find(file: Option<&Path>, context: Option<&str>) -> Result<Route> {
    let files = file.map_or_else(usual_files, |file| vec![file.into()]);
    if files.is_empty() {
        let config = Config::incluster().ok().filter(|_| context.is_none());
        let config =
            config.context("cannot find a cluster, since there is no kubeconfig; set --kubeconfig or KUBECONFIG")?;
        return Ok(Route { config, proxy: None });
    }
    let mut kubeconfig = Kubeconfig::default();
    for file in &files {
        let merged = read(file).and_then(|next| Ok(kubeconfig.merge(next)?));
        kubeconfig = merged.map_err(|error| anyhow!("cannot read {} ({})", file.display(), first_line(error)))?;
    }
    let context = context.map(String::from).or(kubeconfig.current_context.clone());
    let cluster = cluster_of(&kubeconfig, context.as_deref());
    let named_proxy = cluster.and_then(|cluster| cluster.proxy_url.clone());
    let config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions { context, ..Default::default() }).await;
    let mut config = config.map_err(|error| {
        let error = first_line(error);
        anyhow!("cannot use the kubeconfig ({error}); correct it, or set --kubeconfig, --context or KUBECONFIG")
    })?;
    let is_url = config.cluster_url.scheme().is_some() && config.cluster_url.host().is_some();
    ensure!(is_url, "the kubeconfig's server is not a URL; write it as https://HOST:PORT");
    ensure!(
        !config.accept_invalid_certs || config.root_cert.is_none(),
        "the kubeconfig has both a certificate authority and insecure-skip-tls-verify; remove one"
    );
    impersonate(&mut config).context("the kubeconfig's as or as-groups has a control character")?;
    let variable = |name: &str| {
        [name, &name.to_lowercase()].iter().find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()))
    };
    Ok(Route { proxy: proxy(&config.cluster_url, named_proxy, variable)?, config })
}

/// Reads a kubeconfig as kubectl does: an empty field is unset, and Base64 may have line breaks. kube is stricter.
fn read(file: &Path) -> Result<Kubeconfig> {
    let (bytes, folder) = (std::fs::read(file)?, std::path::absolute(file)?.with_file_name(""));
    let documents: Vec<Value> = serde_saphyr::from_multiple(&encoding_rs::UTF_8.decode(&bytes).0)?;
    let Some(mut kubeconfig) = documents.into_iter().find(Value::is_object) else { return Ok(Kubeconfig::default()) };
    for (list, kind) in [("clusters", "cluster"), ("contexts", "context"), ("users", "user")] {
        let entries = kubeconfig.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for fields in entries.filter_map(|entry| entry.get_mut(kind)?.as_object_mut()) {
            fields.retain(|_, value| !value.is_null() && *value != "");
            fields.iter_mut().for_each(|(name, value)| normalise(name, value, &folder));
            if kind == "context" {
                fields.entry("cluster").or_insert("".into());
            }
        }
    }
    Ok(serde_json::from_value(kubeconfig)?)
}

/// Normalises one field. A path is resolved against the kubeconfig's folder, and Base64 loses its line breaks.
fn normalise(name: &str, value: &mut Value, folder: &Path) {
    let resolve = |path: &mut String| *path = folder.join(&path).to_string_lossy().into();
    match (name, value) {
        ("certificate-authority" | "client-certificate" | "client-key" | "tokenFile", Value::String(path)) => {
            resolve(path)
        }
        (name, Value::String(base64)) if name.ends_with("-data") => base64.retain(|c| !matches!(c, '\r' | '\n')),
        ("exec", plugin) => match plugin.get_mut("command") {
            Some(Value::String(program)) if program.contains('/') => resolve(program),
            _ => {}
        },
        _ => {}
    }
}

/// Turns `as` and `as-groups` into headers, since kube would refuse a name that is not ASCII.
fn impersonate(config: &mut Config) -> Result<()> {
    let user = config.auth_info.impersonate.take().map(|user| ("impersonate-user", user));
    let groups = config.auth_info.impersonate_groups.take().into_iter().flatten();
    for (header, name) in user.into_iter().chain(groups.map(|group| ("impersonate-group", group))) {
        config.headers.push((HeaderName::from_static(header), HeaderValue::from_bytes(name.as_bytes())?));
    }
    Ok(())
}

/// Returns an error's first line. A parser's further lines would quote the file, and with it a token.
fn first_line(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}

/// Returns the files that `KUBECONFIG` lists, or else `~/.kube/config`, leaving out any that do not exist.
fn usual_files() -> Vec<PathBuf> {
    let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
    let in_home = || Vec::from_iter(std::env::home_dir().map(|home| home.join(".kube/config")));
    let mut files = listed.map_or_else(in_home, |list| std::env::split_paths(&list).collect());
    files.retain(|file| file.exists());
    files
}

fn cluster_of<'a>(kubeconfig: &'a Kubeconfig, context: Option<&str>) -> Option<&'a kube::config::Cluster> {
    let context = kubeconfig.contexts.iter().find(|named| Some(&*named.name) == context)?.context.as_ref()?;
    kubeconfig.clusters.iter().find(|named| named.name == context.cluster)?.cluster.as_ref()
}

/// Chooses the proxy. The kubeconfig's is always used, and the environment's only for a server that is not exempt.
/// This machine is exempt, and so are the hosts in `NO_PROXY`.
fn proxy(server: &Uri, named: Option<String>, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Intercept>> {
    let source = match (&named, server.scheme_str()) {
        (Some(_), _) => "proxy-url",
        (None, Some("http")) => "HTTP_PROXY",
        (None, _) => "HTTPS_PROXY",
    };
    let exemptions = variable("NO_PROXY").unwrap_or_default();
    let Some(url) = named.or_else(|| variable(source).filter(|_| !is_exempt(server, &exemptions))) else {
        return Ok(None);
    };
    let proxy = Matcher::builder().all(url).build().intercept(server);
    let is_known =
        |proxy: &Intercept| matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
    // The error leaves out the URL, which may contain a password.
    let proxy = proxy.filter(is_known).map(Some);
    proxy.with_context(|| format!("{source} is not the URL of an http, https or socks5 proxy"))
}

fn is_exempt(server: &Uri, exemptions: &str) -> bool {
    let host = server.host().unwrap_or_default();
    let is_local =
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let port = format!(":{}", server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 }));
    // The matcher understands neither ports nor stars, so they are handled here.
    let entries =
        Vec::from_iter(exemptions.split(',').map(str::trim).map(|entry| entry.strip_suffix(&port).unwrap_or(entry)));
    let hosts = Vec::from_iter(entries.iter().map(|entry| entry.trim_start_matches('*').trim_matches(['[', ']'])));
    is_local
        || entries.contains(&"*")
        || Matcher::builder().all("http://proxy").no(hosts.join(",")).build().intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environments_proxy_is_used_unless_the_cluster_is_exempt() {
        for (server, exemptions, is_proxied) in [
            ("k8s.lab.example:6443", "", true),
            ("k8s.lab.example:6443", "other, .lab.example", false),
            ("k8s.lab.example:6443", "*.lab.example", false),
            ("k8s.lab.example:6443", "k8s.lab.example:6443", false),
            ("k8s.lab.example:6443", "k8s.lab.example:443", true),
            ("k8s.lab.example", "b.example", true),
            ("192.0.2.7:6443", "192.0.2.0/24", false),
            ("192.0.2.7:6443", "192.0.2.7:6443", false),
            ("192.0.2.7:6443", "*", false),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", false),
            ("127.0.0.1:6443", "", false),
            ("localhost:6443", "", false),
        ] {
            let uri = format!("https://{server}").parse().unwrap();
            let variable = |name: &str| Some(if name == "NO_PROXY" { exemptions } else { "proxy.example:3128" }.into());
            assert_eq!(proxy(&uri, None, variable).unwrap().is_some(), is_proxied, "{server} with {exemptions}");
            assert!(proxy(&uri, Some("socks5://proxy.example:1080".into()), variable).unwrap().is_some());
        }
    }
}
