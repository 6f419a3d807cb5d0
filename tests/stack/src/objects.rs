//! Kubernetes objects as plain JSON, so that tests share no types with the controller.

use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PostParams};
use kube::{Api, Error};
use serde_json::{Value, json};

use crate::Stack;
use crate::wait::{TIME_LIMIT, within};

impl Stack {
    pub fn pools(&self) -> Api<DynamicObject> {
        self.api("VmPool", None)
    }

    pub fn jobs(&self, namespace: &str) -> Api<DynamicObject> {
        self.api("AnalysisJob", Some(namespace))
    }

    /// Creates an object; a namespaced one goes to `default` unless it says otherwise.
    /// A refusal gives the server's message.
    pub async fn create(&self, object: Value) -> Result<Value, String> {
        self.post(object, &PostParams::default()).await
    }

    /// Returns the pool, or null if there is none.
    pub async fn pool(&self, name: &str) -> Value {
        json!(expect(name, self.pools().get_opt(name)).await)
    }

    /// Returns the job, or null if there is none.
    /// As in `patch_job` and `delete_job`, `namespace/name` names a job outside `default`.
    pub async fn job(&self, name: &str) -> Value {
        let (jobs, name) = self.locate(name);
        json!(expect(name, jobs.get_opt(name)).await)
    }

    /// Returns the jobs of every namespace.
    pub async fn all_jobs(&self) -> Vec<Value> {
        let jobs = self.api("AnalysisJob", None);
        let list = expect("jobs", jobs.list(&Default::default())).await;
        list.iter().map(|job| json!(job)).collect()
    }

    pub async fn patch_pool(&self, name: &str, merge: Value) -> Result<Value, String> {
        patch(self.pools(), name, merge).await
    }

    pub async fn patch_job(&self, name: &str, merge: Value) -> Result<Value, String> {
        let (jobs, name) = self.locate(name);
        patch(jobs, name, merge).await
    }

    /// Asks for deletion, and does not wait for the finalizer.
    pub async fn delete_pool(&self, name: &str) {
        expect(name, self.pools().delete(name, &Default::default())).await;
    }

    pub async fn delete_job(&self, name: &str) {
        let (jobs, name) = self.locate(name);
        expect(name, jobs.delete(name, &Default::default())).await;
    }

    pub(crate) async fn post(&self, object: Value, params: &PostParams) -> Result<Value, String> {
        let kind = object["kind"].as_str().expect("an object needs a kind");
        let namespace = object["metadata"]["namespace"].as_str();
        let api = self.api(kind, namespace.or(Some("default")));
        let body = serde_json::from_value(object.clone()).expect("not a Kubernetes object");
        let created = call(kind, api.create(params, &body)).await?;
        Ok(json!(created))
    }

    pub(crate) fn api(&self, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
        let (group, version, namespace) = match kind {
            "VmPool" => ("sandpool.dev", "v1alpha1", None),
            "AnalysisJob" | "AnalysisProfile" => ("sandpool.dev", "v1alpha1", namespace),
            "Namespace" => ("", "v1", None),
            "Secret" | "Service" => ("", "v1", namespace),
            "APIService" => ("apiregistration.k8s.io", "v1", None),
            "CustomResourceDefinition" => ("apiextensions.k8s.io", "v1", None),
            "ValidatingWebhookConfiguration" => ("admissionregistration.k8s.io", "v1", None),
            _ => panic!("use `apply` for a {kind}"),
        };
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        match namespace {
            Some(namespace) => Api::namespaced_with(self.kube.clone(), namespace, &resource),
            None => Api::all_with(self.kube.clone(), &resource),
        }
    }

    fn locate<'a>(&self, job: &'a str) -> (Api<DynamicObject>, &'a str) {
        let (namespace, name) = job.split_once('/').unwrap_or(("default", job));
        (self.jobs(namespace), name)
    }
}

async fn patch(api: Api<DynamicObject>, name: &str, merge: Value) -> Result<Value, String> {
    let (params, merge) = (Default::default(), Patch::Merge(merge));
    Ok(json!(call(name, api.patch(name, &params, &merge)).await?))
}

async fn call<T>(about: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    let what = format!("the API server's answer about {about}");
    let answer = within(TIME_LIMIT, &what, request).await;
    answer.map_err(|error| match error {
        Error::Api(status) => status.message,
        other => other.to_string(),
    })
}

pub(crate) async fn expect<T>(about: &str, request: impl Future<Output = kube::Result<T>>) -> T {
    let answer = call(about, request).await;
    answer.unwrap_or_else(|message| panic!("a request about {about} failed: {message}"))
}
