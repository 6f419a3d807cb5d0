//! Whatever kubeconfig and environment kubectl works with, sandpool works with too.

use crate::support::*;
use stack::proxy::Proxy;
use std::os::unix::fs::PermissionsExt;

type Variables<'a> = &'a [(&'a str, &'a str)];

fn admins(w: &World) -> Value {
    serde_json::from_slice(&std::fs::read(&w.kubeconfig).unwrap()).unwrap()
}

fn server(w: &World) -> std::net::SocketAddr {
    admins(w)["clusters"][0]["cluster"]["server"].text().trim_start_matches("https://").parse().unwrap()
}

/// The administrator's kubeconfig, with more fields in its cluster, and perhaps another user.
fn kubeconfig(w: &World, cluster: Value, user: Option<Value>) -> String {
    let mut config = admins(w);
    config["clusters"][0]["cluster"].as_object_mut().unwrap().extend(cluster.as_object().unwrap().clone());
    user.into_iter().for_each(|user| config["users"][0]["user"] = user);
    w.file("user/config", config.to_string())
}

/// Returns whether it succeeded, and all that it printed.
async fn run(w: &World, program: &str, arguments: &[&str], variables: Variables<'_>) -> (bool, String) {
    let mut command = w.command(program);
    for name in ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"] {
        command.env_remove(name);
    }
    let output = command.args(arguments).envs(variables.iter().copied()).output().await.unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

/// `submit` lists objects, sends a file, watches a job and fetches its output.
async fn both_work(w: &World, variables: Variables<'_>) {
    let (worked, printed) = run(w, "kubectl", &["get", "vmpools"], variables).await;
    assert!(worked, "kubectl with {variables:?}: {printed}");
    let (sample, folder) = (w.file("s", random_bytes(9)), w.dir.join("out").display().to_string());
    let method = w.file("job.json", echo_job("j", b"").to_string());
    let (worked, printed) =
        run(w, BINARY, &["submit", &sample, "-f", &method, "--output-dir", &folder], variables).await;
    assert!(worked && printed.contains("Saved"), "sandpool with {variables:?}: {printed}");
}

async fn is_refused(w: &World, variables: Variables<'_>, parts: &[&str]) -> String {
    let (worked, printed) = run(w, BINARY, &["status"], variables).await;
    assert!(!worked, "{printed}");
    assert_contains(&printed, parts);
    printed
}

#[tokio::test]
async fn proxies_are_used_when_kubectl_uses_them() {
    let (w, _store) = World::with_bare_pool(false).await;
    let (proxy, ip) = (Proxy::start(w.free_addr(), server(&w)).await, server(&w).ip().to_string());
    let nowhere = format!("http://{}", w.free_addr());
    both_work(&w, &[("HTTPS_PROXY", &nowhere), ("NO_PROXY", &ip)]).await;

    // Only the proxy knows this name.
    let hidden = json!({"server": "https://cluster.invalid:6443", "tls-server-name": ip});
    both_work(&w, &[("KUBECONFIG", &kubeconfig(&w, hidden.clone(), None)), ("https_proxy", &proxy.url("http"))]).await;
    for scheme in ["http", "socks5"] {
        let config = kubeconfig(&w, hidden.clone().with(json!({"proxy-url": proxy.url(scheme)})), None);
        both_work(&w, &[("KUBECONFIG", &config), ("HTTPS_PROXY", &nowhere), ("NO_PROXY", "*")]).await;
    }
    assert_eq!(std::collections::BTreeSet::from_iter(proxy.take_hosts()), ["cluster.invalid".into()].into());

    let config = kubeconfig(&w, json!({"proxy-url": proxy.url("http").replace("%40", "hunter2")}), None);
    assert!(!is_refused(&w, &[("KUBECONFIG", &config)], &["through the proxy 127."]).await.contains("hunter2"));
}

#[tokio::test]
async fn kubeconfigs_as_people_have_them() {
    let (w, _store) = World::with_bare_pool(false).await;
    let token = admins(&w)["users"][0]["user"]["token"].text().to_owned();
    let user = json!({"tokenFile": w.file("token", format!("{token}\n"))});
    let config = kubeconfig(&w, json!({}), Some(user));
    both_work(&w, &[("KUBECONFIG", &format!("{}/absent:{}:{config}", w.dir.display(), w.file("empty", "")))]).await;

    let (certificate, key) = (w.file("v1.crt", ""), w.file("v1.key", ""));
    let [ca, ca_key] = ["users-ca.crt", "users-ca.key"].map(|name| w.api_server_file(name));
    let issue = "req -config /dev/null -x509v1 -newkey rsa:2048 -noenc -subj /CN=admin/O=system:masters";
    let files = ["-CA", &ca, "-CAkey", &ca_key, "-out", &certificate, "-keyout", &key];
    w.run("openssl", &Vec::from_iter(issue.split(' ').chain(files)), "").await;
    assert_contains(&w.run("openssl", &["x509", "-text", "-in", &certificate], "").await.stdout, &["Version: 1"]);
    let user = json!({"client-certificate": certificate, "client-key": key});
    both_work(&w, &[("KUBECONFIG", &kubeconfig(&w, json!({}), Some(user)))]).await;

    let unset = json!({"tokenFile": "", "client-certificate": "", "client-key": "", "token": token});
    let user = unset.with(json!({"as": "jörg", "as-groups": ["system:masters", "Prüfer"]}));
    let path = kubeconfig(&w, json!({}), Some(user));
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    config["contexts"][0]["context"]["namespace"] = json!("");
    config["contexts"].as_array_mut().unwrap().push(json!({"name": "unused", "context": {"user": "nobody"}}));
    let cluster = config["clusters"][0]["cluster"].as_object_mut().unwrap();
    let authority = match cluster.remove("certificate-authority") {
        Some(file) => w.run("base64", &[file.text()], "").await.stdout,
        None => w.run("fold", &["-w", "76"], cluster["certificate-authority-data"].text()).await.stdout,
    };
    cluster.insert("certificate-authority-data".into(), authority.into());
    both_work(&w, &[("KUBECONFIG", &w.file("untidy", config.to_string()))]).await;

    let no_authority = json!({"certificate-authority": "", "certificate-authority-data": ""});
    for (cluster, part) in [
        (json!({"server": server(&w).to_string()}), "write it as https://"),
        (json!({"insecure-skip-tls-verify": true}), "remove one"),
        (no_authority, "check the kubeconfig's certificate-authority"),
    ] {
        let variables = [("KUBECONFIG", &*kubeconfig(&w, cluster, None))];
        is_refused(&w, &variables, &[part]).await;
        let (worked, printed) = run(&w, BINARY, &["upload", &certificate, &key], &variables).await;
        assert!(!worked && printed.lines().count() == 1 && printed.contains(part), "{printed}");
    }
    for (user, parts) in [
        (json!({"token": "expired"}), ["401", "log in again"]),
        (
            json!({"client-certificate": certificate, "client-key": certificate}),
            ["client certificate and key", "key is not PEM"],
        ),
        (json!({"tokenFile": "/no/such"}), ["cannot read /no/such", "the kubeconfig names"]),
    ] {
        is_refused(&w, &[("KUBECONFIG", &kubeconfig(&w, json!({}), Some(user)))], &parts).await;
    }
}

#[tokio::test]
async fn a_login_plugin_runs_once_and_again_when_its_token_is_revoked() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let plugin = |command: &str| {
        let version = "client.authentication.k8s.io/v1";
        let exec =
            json!({"apiVersion": version, "command": command, "interactiveMode": "Never", "installHint": "ask IT"});
        kubeconfig(&w, json!({}), Some(json!({"exec": exec})))
    };
    is_refused(&w, &[("KUBECONFIG", &plugin("corp-login"))], &["plugin \"corp-login\"", "not installed; ask IT"]).await;

    let worker: Value = serde_json::from_slice(&std::fs::read(w.user("default", "worker").await).unwrap()).unwrap();
    let issue = |config: &Value| {
        let status = json!({"token": config["users"][0]["user"]["token"]});
        w.file(
            "credential",
            json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status})
                .to_string(),
        )
    };
    let (credential, runs) = (issue(&worker), w.file("runs", ""));
    let script = w.file("login", format!("#!/bin/sh\necho >>{runs}\ncat {credential}\n"));
    std::fs::set_permissions(&script, std::fs::Permissions::from_mode(0o755)).unwrap();
    let (config, count) = (plugin(&script), || std::fs::read(&runs).unwrap().len());

    // The command lasts for two stale windows after the second login.
    let command = format!("until [ $(wc -l <{runs}) -gt 1 ]; do sleep 0.1; done; sleep 10");
    let lease = ["--kubeconfig", &config, "run", "--pool", "p", "--stale-after", "5s", "--", "sh", "-c", &command];
    let revoke = async {
        w.until_true("SELECT count(heartbeat) = 1 FROM sandpool.stages").await;
        assert_eq!(count(), 1);
        issue(&admins(&w));
        w.kubectl(&["delete", "serviceaccount", "worker"]).await;
    };
    tokio::join!(w.prints(&lease, 0, &[]), revoke);
    assert_eq!(count(), 2);
}
