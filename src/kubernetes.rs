//! Calls to the API server, each with a deadline.

pub mod access;
mod connector;
pub mod kubeconfig;
mod login;
pub mod transport;

use anyhow::{Result, bail};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::api::{ListParams, Patch};
use kube::core::DeserializeGuard;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::fmt::Debug;
use std::time::Duration;
use uuid::Uuid;

const DEADLINE: Duration = Duration::from_secs(10);
/// The server ends a watch after this long, so that a longer silence means a dead connection.
pub const WATCH_SECONDS: u32 = 120;

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(DEADLINE, request).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(status))) => Err(Refusal(status).into()),
        Ok(Err(kube::Error::Service(error))) => Err(Unreachable(error.to_string()).into()),
        Ok(Err(error)) => Err(Unreachable(error.to_string()).into()),
        Err(_) => Err(Unreachable(format!("it did not answer in {} seconds", DEADLINE.as_secs())).into()),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot reach Kubernetes: {0}")]
pub struct Unreachable(String);

#[derive(Debug, thiserror::Error)]
#[error("Kubernetes answered {}: {}{}", .0.code, .0.message, if .0.code == 401 { LOG_IN } else { "" })]
pub struct Refusal(pub Box<kube::core::Status>);

pub const LOG_IN: &str = "; log in again, or run any kubectl command if that renews the kubeconfig's token";

/// Returns the HTTP status with which the API server refused a call.
pub fn code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.0.code)
}

/// Returns whether the caller lacks a right. A refusal by a policy or a webhook has the same code, and does not count.
pub fn lacks_right(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<Refusal>()
        .is_some_and(|Refusal(status)| status.code == 403 && status.message.contains("\" cannot "))
}

pub fn uid(object: &impl Resource) -> Option<Uuid> {
    object.meta().uid.as_deref()?.parse().ok()
}

/// Annotates this very object, and never a later one of the same name. Returns the updated object.
pub async fn annotate<K>(api: &Api<K>, object: &K, annotations: &[(&str, &str)]) -> Result<K>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let annotations = Value::from_iter(annotations.iter().copied());
    let patch = Patch::Merge(json!({"metadata": {"uid": object.uid(), "annotations": annotations}}));
    call(api.patch(&object.name_any(), &Default::default(), &patch)).await
}

/// Returns the name by which the API server knows the caller.
pub async fn user_name(kube: &kube::Client) -> Option<String> {
    let review = call(Api::all(kube.clone()).create(&Default::default(), &SelfSubjectReview::default())).await;
    review.ok()?.status?.user_info?.username
}

/// Lists every object that can be parsed, reading a page at a time.
pub async fn list<K>(api: Api<DeserializeGuard<K>>, parameters: ListParams) -> Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    list_where(api, parameters, |_| true).await
}

/// Lists the objects that are wanted, and never has more than a page of the others in memory.
pub async fn list_where<K>(
    api: Api<DeserializeGuard<K>>,
    mut parameters: ListParams,
    is_wanted: impl Fn(&K) -> bool,
) -> Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let mut objects = Vec::new();
    parameters.limit = Some(500);
    loop {
        let page = match call(api.list(&parameters)).await {
            Err(error) if code(&error) == Some(404) => {
                bail!("the cluster has no {}; install sandpool's chart", K::plural(&()))
            }
            page => page?,
        };
        objects.extend(page.items.into_iter().filter_map(|object| object.0.ok()).filter(&is_wanted));
        parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(objects);
        }
    }
}
