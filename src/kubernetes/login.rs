//! Turns a kubeconfig's user into the credentials that are sent to the API server.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use secrecy::ExposeSecret;
use serde::Deserialize;
use std::io::{ErrorKind, IsTerminal};
use std::process::Stdio;
use std::time::Duration;

/// How often a token file is read again. The kubelet replaces a pod's token long before it expires.
const TOKEN_FILE_LASTS: SignedDuration = SignedDuration::from_secs(60);
/// How long a login plugin may take. A person may have to log in through a browser.
const LONGEST_LOGIN: Duration = Duration::from_secs(600);

/// A user's credentials. The type is not `Debug`, so that they cannot be logged.
#[derive(Clone, Default, PartialEq)]
pub struct Login {
    /// The value of the `Authorization` header.
    pub authorization: Option<String>,
    /// A certificate and its key, as PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub expires_at: Option<Timestamp>,
}

fn bearer(token: &str) -> Option<String> {
    Some(format!("Bearer {}", token.trim()))
}

/// Reads the user's files as they are now, or runs its plugin.
pub async fn log_in(user: &AuthInfo) -> Result<Login> {
    let certificate = data_or_file(user.client_certificate_data.as_deref(), &user.client_certificate)?;
    let key = data_or_file(user.client_key_data.as_ref().map(ExposeSecret::expose_secret), &user.client_key)?;
    let mut login = Login { identity: certificate.zip(key), ..Login::default() };
    if let Some(token) = data_or_file(None, &user.token_file)? {
        login.authorization = bearer(&String::from_utf8_lossy(&token));
        login.expires_at = Timestamp::now().checked_add(TOKEN_FILE_LASTS).ok();
    } else if let Some(token) = &user.token {
        login.authorization = bearer(token.expose_secret());
    } else if let Some((name, password)) = user.username.as_ref().zip(user.password.as_ref()) {
        let pair = BASE64_STANDARD.encode(format!("{name}:{}", password.expose_secret()));
        login.authorization = Some(format!("Basic {pair}"));
    } else if let Some(provider) = &user.auth_provider {
        let token = provider.config.get("id-token").with_context(|| {
            format!(
                "the kubeconfig's auth-provider {:?} has no id-token; run any kubectl command, or use a login plugin",
                provider.name
            )
        })?;
        login.authorization = bearer(token);
    } else if let Some(plugin) = user.exec.as_ref().filter(|_| login.identity.is_none()) {
        let program = plugin.command.as_deref().unwrap_or_default();
        let login = run_plugin(program, plugin).await;
        return login.with_context(|| format!("the kubeconfig's login plugin {program:?} failed"));
    }
    Ok(login)
}

fn data_or_file(data: Option<&str>, file: &Option<String>) -> Result<Option<Vec<u8>>> {
    let read =
        |path: &String| std::fs::read(path).with_context(|| format!("cannot read {path}, which the kubeconfig names"));
    match data.map(|data| BASE64_STANDARD.decode(data)) {
        Some(decoded) => {
            decoded.map(Some).map_err(|_| anyhow!("the kubeconfig's client certificate or key is not Base64"))
        }
        None => file.as_ref().map(read).transpose(),
    }
}

/// Runs a login plugin. The plugin's own messages go straight to the terminal.
async fn run_plugin(program: &str, plugin: &ExecConfig) -> Result<Login> {
    #[derive(Deserialize)]
    struct Credential {
        status: Status,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Status {
        token: Option<String>,
        client_certificate_data: Option<String>,
        client_key_data: Option<String>,
        expiration_timestamp: Option<Timestamp>,
    }
    let interactive = plugin.interactive_mode != Some(ExecInteractiveMode::Never) && std::io::stdin().is_terminal();
    let spec = serde_json::json!({"interactive": interactive, "cluster": plugin.cluster});
    let request = serde_json::json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec});
    let variables = plugin.env.iter().flatten().filter_map(|variable| variable.get("name").zip(variable.get("value")));
    let mut command = tokio::process::Command::new(program);
    command.args(plugin.args.iter().flatten()).envs(variables).env("KUBERNETES_EXEC_INFO", request.to_string());
    command.stdin(if interactive { Stdio::inherit() } else { Stdio::null() }).stdout(Stdio::piped()).kill_on_drop(true);
    let child = match command.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let hint = plugin.install_hint.as_deref().unwrap_or("install it, or put it on the PATH");
            bail!("it is not installed; {}", hint.trim())
        }
        child => child?,
    };
    let output = tokio::time::timeout(LONGEST_LOGIN, child.wait_with_output()).await.context("it did not end")??;
    ensure!(output.status.success(), "it ended with {}", output.status);
    // The parser's error is dropped, since it could quote the token.
    let Credential { status } =
        serde_saphyr::from_slice(&output.stdout).map_err(|_| anyhow!("it printed no ExecCredential"))?;
    let identity =
        status.client_certificate_data.zip(status.client_key_data).filter(|(certificate, _)| !certificate.is_empty());
    Ok(Login {
        authorization: status.token.as_deref().filter(|token| !token.is_empty()).and_then(bearer),
        identity: identity.map(|(certificate, key)| (certificate.into(), key.into())),
        expires_at: status.expiration_timestamp,
    })
}
