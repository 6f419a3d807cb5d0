//! A worker that uses its VM through the access API.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use stack::manifests::Manifest;
use tokio::time::timeout;
use uuid::Uuid;

use crate::Run;
use crate::clients::{finish, persist, until_running};
use crate::plans::Plan;

/// A VM whose node has gone down stays off, so its worker has to give up at some time.
const PATIENCE: Duration = Duration::from_secs(60);

/// Writes a file, and runs a command that prints it. Returns whether it did, if the command was said to have succeeded.
pub async fn work(run: &Run, plan: &Plan) -> Option<bool> {
    until_running(run, &plan.name).await;
    let command = json!({"command": ["sh", "-c", "echo >>\"$0\"; cat written", run.tally_of(&plan.name)]});
    let calls = async {
        call(run, &plan.name, json!({"write": "written"}), &plan.sample).await?;
        call(run, &plan.name, command, "").await
    };
    let printed = timeout(PATIENCE, calls).await.ok().flatten();
    finish(run, &plan.name, "succeeded").await;
    printed.map(|printed| printed == plan.sample.as_bytes())
}

/// Repeats a call under one id until it has a verdict. Returns what it printed, if it succeeded.
async fn call(run: &Run, job: &str, action: Value, input: &str) -> Option<Vec<u8>> {
    let request = format!("{}\n{input}", action.with(json!({"id": Uuid::new_v4()})));
    let path = format!("/namespaces/default/analysisjobs/{job}/exec");
    let attempt = async || {
        let answer = run.stack.access_once("POST", &path, request.clone().into()).await.map_err(drop)?;
        let events =
            Vec::<Value>::from_iter(serde_json::Deserializer::from_slice(&answer).into_iter().map_while(Result::ok));
        let is_verdict = |event: &Value| {
            event["exit"].is_object() || event["error"]["kind"].as_str().is_some_and(|kind| kind != "Unavailable")
        };
        events.last().is_some_and(is_verdict).then_some(events).ok_or(())
    };
    let events = persist(attempt).await;
    let pieces = events.iter().filter_map(|event| BASE64_STANDARD.decode(event["stdout"].as_str()?).ok());
    (events.last()?["exit"]["code"] == 0).then(|| pieces.flatten().collect())
}
