//! Kubernetes' errors, in words for someone who does not know its API.

use crate::kubernetes::{LOG_IN, Refusal, Unreachable, lacks_right};
use kube::core::Status;

/// Each resource that the web view uses, with what it is for and the chart's role that has it.
const RESOURCES: [(&str, &str, &str); 11] = [
    ("vmpools", "seeing pools", "sandpool-view for the whole cluster"),
    ("vmpools/slots", "seeing slots", "sandpool-view for the whole cluster"),
    ("vmpools/sizing", "sizing pools", "sandpool-view for the whole cluster"),
    ("analysisprofiles", "seeing profiles", "sandpool-view"),
    ("leaserecords", "seeing history", "sandpool-view"),
    ("runs", "seeing the results of deleted jobs", "sandpool-view"),
    ("usablepools", "seeing pools", "sandpool-view"),
    ("files/proxy", "reading or storing files", "sandpool-analyst"),
    ("analysisjobs/screenshot", "seeing screens", "sandpool-analyst or sandpool-console"),
    ("analysisjobs/console", "the console", "sandpool-console"),
    ("analysisjobs", "that with jobs", "sandpool-analyst, or sandpool-view to look"),
];

pub fn in_plain_words(error: &anyhow::Error) -> String {
    let layer = |layer: &(dyn std::error::Error + 'static)| match layer.downcast_ref() {
        Some(Refusal(status)) if lacks_right(error) => missing_right(&status.message),
        Some(Refusal(status)) => refusal(status),
        None if layer.is::<Unreachable>() => {
            "cannot reach Kubernetes; check your network, and your login with kubectl".into()
        }
        None if layer.is::<serde_json::Error>() => "its form is not what this sandpool expects".into(),
        None => layer.to_string(),
    };
    Vec::from_iter(error.chain().map(layer)).join(": ")
}

fn missing_right(message: &str) -> String {
    let quoted_after = |words: &str| message.split_once(words).and_then(|(_, rest)| rest.split('"').nth(1));
    let place =
        quoted_after(" in the namespace ").map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
    match RESOURCES.iter().find(|(resource, ..)| Some(*resource) == quoted_after(" resource ")) {
        Some((_, purpose, role)) => format!("your role does not allow {purpose}{place}; that takes {role}"),
        None => format!("your role does not allow that{place}"),
    }
}

fn refusal(status: &Status) -> String {
    let details = status.details.as_ref();
    let causes = Vec::from_iter(details.iter().flat_map(|details| &details.causes).map(|cause| &*cause.message));
    match (status.code, status.message.split_once("denied request: ")) {
        (_, Some((_, why))) => why.into(),
        (401, _) => format!("Kubernetes does not accept your login{LOG_IN}"),
        (404, _) if let Some(details) = details => format!("\"{}\" does not exist", details.name),
        (409, _) if details.is_some() => "it has changed meanwhile, and nothing was done; look again".into(),
        (422, _) if !causes.is_empty() => format!("Kubernetes refuses it: {}", causes.join("; ")),
        (429 | 500 | 504, _) => "Kubernetes is too busy, or has a fault; try again".into(),
        (503, _) if !status.message.contains("sandpool") && details.is_some() => {
            "Kubernetes is not available just now".into()
        }
        _ => status.message.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn no_word_of_the_api_is_left() {
        let forbidden = r#"runs.access.sandpool.dev is forbidden: User "a" cannot list resource "runs" in API group "access.sandpool.dev" in the namespace "lab""#;
        for (status, expected) in [
            (
                json!({"code": 403, "message": forbidden}),
                "your role does not allow seeing the results of deleted jobs in namespace lab; that takes sandpool-view",
            ),
            (
                json!({"code": 403, "message": "ValidatingAdmissionPolicy 'p' with binding 'b' denied request: ask first"}),
                "ask first",
            ),
            (
                json!({"code": 404, "message": "analysisprofiles.sandpool.dev \"x\" not found", "details": {"name": "x"}}),
                "\"x\" does not exist",
            ),
            (json!({"code": 404, "message": "the file is not stored"}), "the file is not stored"),
        ] {
            assert_eq!(in_plain_words(&Refusal(serde_json::from_value(status).unwrap()).into()), expected);
        }
    }
}
