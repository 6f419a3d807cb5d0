//! Who may have a namespace's files, history and replays.

use crate::support::*;
use stack::sha256;

/// No controller manager runs here, so this does its part.
async fn remake(w: &World, namespace: &str) {
    w.kubectl(&["-n", namespace, "delete", "analysisjobs", "--all"]).await;
    w.kubectl(&["delete", "namespace", namespace, "--wait=false"]).await;
    let finalized = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}).to_string();
    w.run("kubectl", &["replace", "--raw", &format!("/api/v1/namespaces/{namespace}/finalize"), "-f", "-"], &finalized)
        .await;
    let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}});
    until("the namespace to be made again", async || w.create(object.clone()).await.ok()).await;
}

#[tokio::test]
async fn a_namespace_that_is_made_again_has_nothing_of_the_last_until_it_adopts_it() {
    let (w, _store) = World::with_bare_pool(false).await;
    w.add_namespace("lab").await;
    let analysis =
        |name: &str| echo_job(name, b"secret").with(json!({"analysisId": "6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6"}));
    for content in ["secret", "common"] {
        w.upload("lab", content.as_bytes()).await.unwrap();
    }
    w.add(analysis("lab/first")).await;
    w.succeeded("lab/first").await;
    remake(&w, "lab").await;

    until("jobs to be admitted", async || w.create(analysis("lab/again")).await.ok()).await;
    w.failed("lab/again", "InvalidSpec", "an earlier namespace of this name").await;
    w.add(echo_job("lab/prints-it", b"secret")).await;
    w.waiting("lab/prints-it", "InputMissing").await;
    assert_contains(&w.download("lab", &sha256("secret")).await.unwrap_err(), &["404"]);
    let path = format!("/namespaces/lab/files/{}/proxy", sha256("secret"));
    assert!(
        w.access("HEAD", &path, Vec::new()).await.is_err() && w.access("PUT", &path, b"a guess".into()).await.is_err()
    );
    assert!(w.download("lab", &sha256("secret")).await.is_err(), "neither a look nor a failed upload makes it theirs");
    w.upload("lab", b"common").await.unwrap();
    assert_eq!(w.download("lab", &sha256("common")).await.unwrap(), b"common");
    w.prints(&["history", "-n", "lab"], 0, &["No lease matches"]).await;
    w.prints(&["history", "-A"], 0, &["lab/first/run"]).await;

    let tenant = w.user("lab", "edit").await;
    w.prints(&["--kubeconfig", &tenant, "adopt", "lab"], 1, &["ask an administrator"]).await;
    w.prints(&["adopt", "labb"], 1, &["there is no namespace \"labb\""]).await;
    w.prints(&["adopt", "lab", "--dry-run"], 0, &["would get 1 file, 1 lease and 1 analysisId"]).await;
    w.prints(&["adopt", "lab", "--database-url", &w.database_url, "--dry-run"], 0, &["would get 1 file"]).await;
    w.prints(&["adopt", "lab"], 0, &["now has 1 file"]).await;
    w.succeeded("lab/prints-it").await;
    w.prints(&["history", "-n", "lab"], 0, &["lab/first/run"]).await;
    w.add(analysis("lab/replayed")).await;
    assert_eq!(w.succeeded("lab/replayed").await["stages"][0]["replayed"], true);
    w.prints(&["adopt", "lab"], 0, &["has left anything"]).await;
}

#[tokio::test]
async fn only_those_who_may_read_files_can_name_one_in_a_job() {
    let stack = Stack::start_own(BINARY).await;
    let store = stack.folder_store();
    let w = World { controller: stack.install_with_access(Some(&store), |_| ()).await.0, stack };
    w.prints(&["doctor", "-n", "sandpool"], 0, &["warning  file policy"]).await;
    let chart = w.run("helm", &["template", "sandpool", CHART, "-n", "sandpool"], "").await.stdout;
    w.apply(
        &Vec::from_iter(chart.split("\n---\n").filter(|part| part.contains("kind: ValidatingAdmissionPolicy")))
            .join("\n---\n"),
    )
    .await
    .unwrap();
    w.prints(&["doctor", "-n", "sandpool"], 0, &["ok       file policy"]).await;

    let (worker, analyst) = (w.user("default", "worker").await, w.user("default", "analyst").await);
    let create = async |user: &str, input: Value| {
        let stages = [timed("first", "p", 0), exec("second", "p", "cat s").with(json!({"inputs": [input]}))];
        let job = job("j", stages)
            .with(json!({"sample": {"sha256": sha256("x")}, "analysisId": uuid::Uuid::new_v4()}))
            .to_string();
        w.run("kubectl", &["--kubeconfig", user, "create", "--dry-run=server", "-f", "-"], &job).await
    };
    for input in
        [json!({"name": "s", "sha256": sha256("x")}), json!({"sample": true}), json!({"name": "s", "from": "first/a"})]
    {
        let refused =
            async || Some(create(&worker, input.clone()).await.stderr).filter(|said| said.contains("may not read"));
        assert_contains(&until("the policy to refuse", refused).await, &["ask for the role sandpool-analyst"]);
        assert_eq!(create(&analyst, input).await.stderr, "");
    }
    assert_eq!(create(&worker, json!({"name": "s", "text": "mine"})).await.stderr, "");

    let editor = w.user("default", "edit").await;
    let apply = async |input: Value| {
        let profile = crate::ui::profile("p", json!([exec("run", "p", "cat s").with(json!({"inputs": [input]}))]));
        w.run("kubectl", &["--kubeconfig", &editor, "apply", "-f", "-"], &profile.to_string()).await.stderr
    };
    assert_eq!(apply(json!({"name": "s", "text": "mine"})).await, "");
    assert_contains(&apply(json!({"sample": true})).await, &["may not read"]);

    w.add(job("j", [timed("run", "p", 0)])).await;
    let sign = async |name: &str| {
        let signature = format!("sandpool.dev/stopped-by={name}");
        w.run("kubectl", &["--kubeconfig", &worker, "annotate", "--dry-run=server", "aj/j", &signature], "")
            .await
            .stderr
    };
    until("a forgery to be refused", async || sign("admin").await.contains("your own user name").then_some(())).await;
    assert_eq!(sign("system:serviceaccount:default:worker").await, "");
}
