//! Replies, in the several shapes that Proxmox gives them.

use std::io;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::ext::ReasonPhrase;
use serde_json::{Value, json};

pub type Reply = Result<Value, Failure>;

#[derive(Debug)]
pub enum Failure {
    /// An error from an API handler, with its status and message.
    Api(u16, String),
    /// A 400 that names a parameter and what is wrong with it.
    Parameter(String, String),
    /// An error from the HTTP layer, which does not speak JSON.
    Http(u16, String),
    /// The connection dies.
    Cut,
}

impl Failure {
    pub fn parameter(name: &str, problem: impl Into<String>) -> Self {
        Self::Parameter(name.into(), problem.into())
    }

    pub fn timed_out() -> Self {
        Self::Http(596, "Connection timed out".into())
    }
}

/// Every ordinary failure is a 500, even a missing VM.
impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self::Api(500, message)
    }
}

pub fn render(reply: Reply, reason_phrase_only: bool) -> Response {
    let (status, message, mut body) = match reply {
        Ok(data) => return json_response(&Value::from_iter([("data", data)])),
        Err(Failure::Cut) => {
            let broken = std::future::ready(Err::<Vec<u8>, _>(io::Error::other("cut")));
            return Body::from_stream(futures::stream::once(broken)).into_response();
        }
        Err(Failure::Api(status, message)) => (status, message, Some(json!({"data": null}))),
        Err(Failure::Http(status, message)) => (status, message, None),
        Err(Failure::Parameter(name, problem)) => {
            let body = json!({"data": null, "errors": {name: problem}});
            (400, "Parameter verification failed.".into(), Some(body))
        }
    };
    let mut response = match &mut body {
        _ if matches!(status, 401 | 590..) => Response::default(),
        None if reason_phrase_only => Response::default(),
        None => message.clone().into_response(),
        Some(body) => {
            if !reason_phrase_only {
                body["message"] = format!("{message}\n").into();
            }
            json_response(body)
        }
    };
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let first_line = message.lines().next().unwrap_or_default();
    if let Ok(reason) = ReasonPhrase::try_from(first_line.as_bytes()) {
        response.extensions_mut().insert(reason);
    }
    response
}

fn json_response(body: &Value) -> Response {
    let content_type = [(header::CONTENT_TYPE, "application/json;charset=UTF-8")];
    (content_type, serde_json::to_vec(body).unwrap_or_default()).into_response()
}
