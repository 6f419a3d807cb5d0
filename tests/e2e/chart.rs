//! The Helm chart on a real API server, with the test standing in for the kubelet and the Services.

use crate::support::*;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::net::SocketAddr;

async fn helm(stack: &Stack, arguments: &str) -> stack::Output {
    let arguments = arguments.replace("CHART", CHART);
    stack.run("helm", &arguments.split(' ').chain(["-n", "sandpool"]).collect::<Vec<_>>(), "").await
}

async fn helm_succeeds(stack: &Stack, arguments: &str) -> String {
    let output = helm(stack, arguments).await;
    assert_eq!(output.code, 0, "{output:?}");
    output.stdout
}

async fn get(stack: &Stack, object: &str) -> Value {
    serde_json::from_str(&stack.kubectl(&["-n", "sandpool", "get", object, "-o", "json"]).await).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

async fn secret(stack: &Stack, name: &str) -> BTreeMap<String, String> {
    let secret: k8s_openapi::api::core::v1::Secret =
        serde_json::from_value(get(stack, &format!("secret/{name}")).await).unwrap();
    secret.data.unwrap().into_iter().map(|(key, value)| (key, String::from_utf8(value.0).unwrap())).collect()
}

async fn environment(stack: &Stack, container: &Value) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for variable in items(&container["env"]) {
        let value = match &variable["valueFrom"]["secretKeyRef"] {
            Value::Null => variable["value"].text().into(),
            key => secret(stack, key["name"].text()).await[key["key"].text()].clone(),
        };
        variables.insert(variable["name"].text().into(), value);
    }
    variables
}

/// Where a Service sends one of its ports, given the pod that it should select.
async fn endpoint(stack: &Stack, service: &str, port: &str, pod: &Value) -> SocketAddr {
    let service = get(stack, &format!("service/{service}")).await["spec"].clone();
    assert!(
        service["selector"].as_object().unwrap().iter().all(|(key, value)| pod["metadata"]["labels"][key] == *value)
    );
    let port = items(&service["ports"]).find(|entry| entry["name"] == port).unwrap();
    let target =
        items(&pod["spec"]["containers"][0]["ports"]).find(|entry| entry["name"] == port["targetPort"]).unwrap();
    assert_eq!(port["port"], target["containerPort"], "with equal ports, the pod can stand at the Service's address");
    format!("{}:{}", service["clusterIP"].text(), port["port"]).parse().unwrap()
}

/// Does what the bundled image does with its variables: on an empty volume only, it makes the user and the database.
/// Returns the Service's name and where it leads.
async fn start_bundled_database(stack: &Stack) -> (String, String) {
    let pod = get(stack, "statefulset/sandpool-postgresql").await["spec"]["template"].clone();
    let port = endpoint(stack, "sandpool-postgresql", "postgresql", &pod).await.port();
    let variables = environment(stack, &pod["spec"]["containers"][0]).await;
    let [user, database, password] = ["USER", "DB", "PASSWORD"].map(|name| &variables[&format!("POSTGRES_{name}")]);
    // The stack's own user and database have these names, so both sides get a suffix.
    for statement in [
        format!("CREATE USER {user}_pod PASSWORD '{password}'"),
        format!("CREATE DATABASE {database}_pod OWNER {user}_pod"),
    ] {
        let _exists = sqlx::raw_sql(sqlx::AssertSqlSafe(statement)).execute(&stack.db).await;
    }
    let server = stack.database_url.split(['@', '/']).nth(3).unwrap();
    (
        format!("{user}@sandpool-postgresql.sandpool.svc:{port}/{database}"),
        format!("{user}_pod@{server}/{database}_pod"),
    )
}

/// Runs the Deployment's pod at its Service's address, and waits until its probes pass and it admits.
async fn start_pod(stack: &Stack) -> Controller {
    let pod = get(stack, "deployment/sandpool").await["spec"]["template"].clone();
    let (http, webhook) =
        (endpoint(stack, "sandpool", "http", &pod).await, endpoint(stack, "sandpool", "webhook", &pod).await);
    let kubeconfig = stack.service_account_kubeconfig("sandpool", pod["spec"]["serviceAccountName"].text()).await;
    let command = |container: &Value, variables: BTreeMap<String, String>| {
        let mut command = std::process::Command::new(BINARY);
        command
            .args(items(&container["args"]).map(Manifest::text))
            .env_clear()
            .envs(variables)
            .env("KUBECONFIG", &kubeconfig);
        command
    };
    let access = endpoint(stack, "sandpool-access", "access", &pod).await;
    let files = stack.dir.join("files");
    std::fs::create_dir_all(&files).unwrap();
    let mut translations = vec![
        (format!("0.0.0.0:{}", access.port()), access.to_string()),
        ("0.0.0.0".into(), http.ip().to_string()),
        ("/var/lib/sandpool".into(), files.display().to_string()),
    ];
    for init in items(&pod["spec"]["initContainers"]) {
        let output = command(init, environment(stack, init).await).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        translations.push(start_bundled_database(stack).await);
    }
    let container = &pod["spec"]["containers"][0];
    for (mount, volume) in items(&container["volumeMounts"])
        .zip(items(&pod["spec"]["volumes"]))
        .filter(|(_, volume)| volume["secret"].is_object())
    {
        for (key, content) in secret(stack, volume["secret"]["secretName"].text()).await {
            std::fs::write(stack.dir.join(format!("mounted-{key}")), content).unwrap();
        }
        translations.push((format!("{}/", mount["mountPath"].text()), format!("{}/mounted-", stack.dir.display())));
    }
    let mut variables = environment(stack, container).await;
    variables.values_mut().for_each(|value| {
        *value = translations.iter().fold(value.clone(), |value, (from, to)| value.replace(from, to))
    });

    let controller = stack.spawn_controller(command(container, variables), http, webhook);
    controller.ready().await;
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(30)).build().unwrap();
    for probe in ["livenessProbe", "readinessProbe"].map(|probe| &container[probe]["httpGet"]) {
        assert_eq!(probe["port"], "http");
        assert_eq!(client.get(format!("http://{http}{}", probe["path"].text())).send().await.unwrap().status(), 200);
    }
    let (dry_run, probe) = (["apply", "--dry-run=server", "-f", "-"], pool("probe", 500, 500).to_string());
    until("admission", async || (stack.run("kubectl", &dry_run, &probe).await.code == 0).then_some(())).await;
    controller
}

/// Also tells Kubernetes that the pod is ready, as the kubelet and the controller manager would.
pub async fn start_pod_with_access(stack: &Stack) -> Controller {
    let controller = start_pod(stack).await;
    let rolled_out = json!({"status": {"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2, "availableReplicas": 2}});
    let patch =
        ["-n", "sandpool", "patch", "deployment/sandpool", "--subresource=status", "-p", &rolled_out.to_string()];
    stack.kubectl(&patch).await;
    // The API server only looks whether there is an endpoint, and calls the Service's own address.
    let (metadata, ports) =
        (json!({"name": "sandpool-access", "namespace": "sandpool"}), json!([{"name": "access", "port": 8443}]));
    let subsets = json!([{"addresses": [{"ip": "192.0.2.1"}], "ports": ports}]);
    let mut slice = json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
        "addressType": "IPv4", "endpoints": [{"addresses": ["192.0.2.1"], "conditions": {"ready": true}}], "ports": ports});
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": "sandpool-access"});
    for object in [json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets}), slice] {
        stack.apply(&object.to_string()).await.unwrap();
    }
    stack.access_available().await;
    controller
}

#[tokio::test]
async fn a_new_installation_gets_a_file_store_and_an_upgrade_keeps_what_there_is() {
    let stack = Stack::start_own(BINARY).await;
    let pod =
        async |name: &str| get(&stack, &format!("deployment/{name}")).await["spec"]["template"]["spec"].to_string();
    helm_succeeds(&stack, "install sandpool CHART --set files.bundled.enabled=false").await;
    assert_contains(&helm_succeeds(&stack, "upgrade sandpool CHART --reset-values").await, &["has no file store"]);
    assert!(!pod("sandpool").await.contains("SANDPOOL_FILES_URL"));

    for values in ["--set files.bundled.enabled=true", "--reset-values"] {
        helm_succeeds(&stack, &format!("upgrade sandpool CHART {values}")).await;
        assert_contains(
            &pod("sandpool").await,
            &["\"claimName\":\"sandpool-files\"", "\"podAffinity\"", "sandpool.dev/files"],
        );
    }
    assert_eq!(get(&stack, "pvc/sandpool-files").await["spec"]["accessModes"], json!(["ReadWriteOnce"]));
    assert_eq!(get(&stack, "poddisruptionbudgets").await["items"], json!([]));
    assert_contains(&helm(&stack, "upgrade sandpool CHART --set files.volume.size=1Ti").await.stderr, &["immutable"]);
}

#[tokio::test]
async fn install_upgrade_uninstall_and_reinstall() {
    let stack = Stack::start_own(BINARY).await;
    assert_contains(&helm_succeeds(&stack, "install sandpool CHART").await, &["create secret generic proxmox"]);
    stack.install_secret().await;
    let mut w = World { controller: start_pod(&stack).await, stack };
    w.add_pool(
        pool("p", 9100, 9103)
            .with(json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}}})),
    )
    .await;
    assert_contains(&w.create(pool("q", 9103, 9104)).await.unwrap_err(), &["overlaps pool \"p\""]);
    let held = w.proxmox.guest(w.lease("throughout", "p").await).unwrap();
    w.add(job("brief", [exec("run", "p", "exit 1")]).with(json!({"ttlSecondsAfterFinished": 0}))).await;
    w.event("CommandFailed").await;
    until("the time to live", async || w.job("brief").await.is_null().then_some(())).await;
    w.kubectl(&[
        "-n",
        "sandpool",
        "patch",
        "secret",
        "sandpool-webhook-tls",
        "-p",
        r#"{"stringData": {"tls.crt": "spoilt"}}"#,
    ])
    .await;

    helm_succeeds(&w, "upgrade sandpool CHART --set controller.logFormat=json").await;
    assert!(w.controller.terminate().await.success());
    let mut log = w.controller.log();
    w.controller = start_pod(&w).await;
    w.run_job("upgraded", "p").await;
    assert!(
        w.controller
            .log()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok_and(|line| line["level"].is_string()))
    );

    w.controller.kill();
    log += &w.controller.log();
    helm_succeeds(&w, "uninstall sandpool").await;
    assert_eq!(w.job("throughout").await["status"]["phase"], "Running");
    helm_succeeds(&w, "install sandpool CHART").await;
    w.controller = start_pod(&w).await;
    w.run_job("reinstalled", "p").await;
    assert_eq!(w.proxmox.guest(held.vmid).unwrap().instance, held.instance);
    w.release("throughout").await;
    w.delete_pool("p").await;
    w.pool_gone("p").await;
    assert!(w.proxmox.clones().is_empty());
    log += &w.controller.log();
    assert!(!log.contains("forbidden"), "{log}");

    for denied in [
        "get secrets -n default",
        "list secrets -n sandpool",
        "patch validatingwebhookconfigurations/other",
        "create vmpools",
    ] {
        let question: Vec<_> = ["auth", "can-i", "--as=system:serviceaccount:sandpool:sandpool"]
            .into_iter()
            .chain(denied.split(' '))
            .collect();
        assert_eq!(w.run("kubectl", &question, "").await.stdout, "no\n", "{denied}");
    }
}

#[tokio::test]
async fn an_external_database_is_reached_over_verified_tls() {
    let stack = Stack::start_own(BINARY).await;
    let (ca, url) = (
        format!("--from-file=ca.crt={}", stack.enable_postgres_tls().await.display()),
        format!("--from-literal=url={}\n", stack.database_url),
    );
    stack.kubectl(&["-n", "sandpool", "create", "secret", "generic", "db", &ca, &url]).await;
    helm_succeeds(
        &stack,
        "install sandpool CHART --set database.external.secretName=db,database.external.tlsSecretName=db",
    )
    .await;
    assert_eq!(get(&stack, "statefulsets").await["items"], json!([]));
    stack.install_secret().await;
    let w = World { controller: start_pod(&stack).await, stack };
    w.add_pool(pool("p", 9100, 9100)).await;
    w.run_job("j", "p").await;
    assert_eq!(w.value("SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'sandpool'").await, true);
}

#[tokio::test]
async fn the_chart_lints_renders_the_same_each_time_and_is_restricted() {
    let stack = Stack::start_own(BINARY).await;
    let everything = "--set monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.team=lab,rbac.aggregate=true,\
        nodeSelector.zone=a,tolerations[0].operator=Exists,podAnnotations.note=x,image.pullSecrets[0].name=pull,controller.env[0].name=TZ";
    helm_succeeds(&stack, "lint --strict CHART").await;
    let template = format!("template sandpool CHART {everything}");
    let render = helm_succeeds(&stack, &template).await;
    assert!(render == helm_succeeds(&stack, &template).await && !render.contains("caBundle"));
    for (mistake, name) in [
        ("replica=3", "replica"),
        ("database.externl.secretName=x", "externl"),
        ("controller.logFormat=xml", "logFormat"),
        ("files.volume.size=1Gi,files.volume.accessMode=ReadWriteOnce", "must be ReadWriteMany"),
        ("files.volume.size=1Gi,files.s3.url=s3://b", "not both"),
        ("files.bundled=null", "--reset-then-reuse-values"),
        ("files.bundled.enabled=true,topologySpreadConstraints[0].whenUnsatisfiable=DoNotSchedule", "on one node"),
    ] {
        let output = helm(&stack, &format!("template sandpool CHART --set {mistake}")).await;
        assert!(output.code != 0 && output.stderr.contains(name), "{output:?}");
    }

    for (values, variables) in [
        (
            "files.s3.url=s3://b/p,files.s3.secretName=keys,files.s3.endpoint=http://s3",
            ["s3://b/p", "key: AWS_SECRET_ACCESS_KEY"],
        ),
        ("files.volume.size=1Gi", ["file:///var/lib/sandpool", "claimName: \"sandpool-files\""]),
        ("files.volume.size=1Gi", ["accessModes: [ReadWriteMany]", "podAntiAffinity"]),
        ("replicas=2", ["accessModes: [ReadWriteOnce]", "file:///var/lib/sandpool"]),
    ] {
        assert_contains(&helm_succeeds(&stack, &format!("template sandpool CHART --set {values}")).await, &variables);
    }

    stack.kubectl(&["label", "namespace", "sandpool", "pod-security.kubernetes.io/enforce=restricted"]).await;
    helm_succeeds(
        &stack,
        &format!("install sandpool CHART {everything} --set monitoring.serviceMonitor=false,monitoring.alerts=false"),
    )
    .await;
    stack.kubectl(&["-n", "sandpool", "create", "serviceaccount", "default"]).await;
    for workload in ["deployment/sandpool", "statefulset/sandpool-postgresql"] {
        let mut spec = get(&stack, workload).await["spec"]["template"]["spec"].clone();
        let volumes = items(&spec["volumes"])
            .cloned()
            .chain([json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}})]);
        spec["volumes"] = volumes.collect();
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": workload.replace('/', "-"), "namespace": "sandpool"}, "spec": spec});
        stack.apply(&pod.to_string()).await.unwrap();
        let lax = pod.with(json!({"hostNetwork": true}));
        assert_contains(
            &stack.apply(&lax.to_string().replacen("\"name\":\"", "\"name\":\"lax-", 1)).await.unwrap_err(),
            &["violates PodSecurity"],
        );
    }

    let objects: Vec<Value> =
        serde_yaml::Deserializer::from_str(&render).map(|document| Value::deserialize(document).unwrap()).collect();
    let of_kind = |kind: &'static str| objects.iter().filter(move |object| object["kind"] == kind);
    let rule = of_kind("PrometheusRule").next().unwrap();
    assert_eq!(
        (rule["metadata"]["labels"]["team"].text(), rule["spec"]["groups"][0]["name"].text()),
        ("lab", "sandpool")
    );
    let printed = stack.run(BINARY, &["crds"], "").await.stdout;
    for crd in serde_yaml::Deserializer::from_str(&printed).map(|document| Value::deserialize(document).unwrap()) {
        let in_chart = of_kind("CustomResourceDefinition")
            .find(|other| other["metadata"]["name"] == crd["metadata"]["name"])
            .unwrap();
        // Helm writes 100.0 as 100.
        let [in_chart, printed] = [in_chart, &crd].map(|crd| crd["spec"].to_string());
        assert!(in_chart == printed.replace(".0,", ",").replace(".0}", "}"), "run scripts/crds");
    }
}

/// `.ci/run` gives the file that this writes to promtool.
#[tokio::test]
async fn every_metric_that_an_alert_or_the_dashboard_names_exists() {
    let w = World::new([]).await;
    w.proxmox.park_templates();
    w.add_pool(pool("p", 9100, 9101).with(stack::manifests::private(100, 101))).await;
    w.run_job("j", "p").await;
    let metrics = w.controller.metrics().await;
    std::fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/metrics.txt"), &metrics).unwrap();
    let read = |file: &str| std::fs::read_to_string(format!("{CHART}/files/{file}")).unwrap();
    let (alerts, dashboard) = (read("alerts.yaml"), read("dashboard.json"));
    assert!(serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].is_array());
    let queries = format!("{alerts}{dashboard}");
    let names: Vec<_> =
        regex::Regex::new(r"sandpool_\w+").unwrap().find_iter(&queries).map(|name| name.as_str()).collect();
    assert!(names.len() > 15);
    for name in names {
        assert!(
            metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name)),
            "{name} is not in:\n{metrics}"
        );
    }
    let runbook = std::fs::read_to_string("docs/runbook.md").unwrap();
    assert_contains(&runbook, &alerts.lines().filter_map(|line| line.split("alert: ").nth(1)).collect::<Vec<_>>());
}
