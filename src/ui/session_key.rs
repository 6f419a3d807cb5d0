//! Who may call the web view. Any site that the user visits can send requests here, and so can any user of the machine.
//!
//! The secret is in no cookie, since a cookie would also go to every other port of 127.0.0.1.

use super::HttpError;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const WRONG_ORIGIN: &str = "only the page itself may call, at the address that sandpool ui printed";
const WRONG_KEY: &str = "this page lacks the secret; open the address that sandpool ui printed";

#[derive(Clone)]
pub struct SessionKey {
    port: u16,
    secret: String,
}

impl SessionKey {
    pub fn new(port: u16) -> Self {
        Self { port, secret: uuid::Uuid::new_v4().simple().to_string() }
    }

    pub fn address(&self) -> String {
        format!("http://127.0.0.1:{}/#key={}", self.port, self.secret)
    }

    /// Returns whether `host` is this server's loopback address. Any other name could be an attacker's, pointed here.
    fn is_ours(&self, host: &str) -> bool {
        ["127.0.0.1", "localhost"].iter().any(|name| host == format!("{name}:{}", self.port))
    }
}

fn header_text<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

pub async fn check_origin(State(session_key): State<SessionKey>, request: Request, next: Next) -> Response {
    let host = header_text(&request, "host").unwrap_or_default();
    let is_own_origin = header_text(&request, "origin").is_none_or(|origin| origin == format!("http://{host}"));
    let mut response = match session_key.is_ours(host) && is_own_origin {
        true => next.run(request).await,
        false => HttpError(StatusCode::FORBIDDEN, WRONG_ORIGIN.into()).into_response(),
    };
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
        ("cache-control", "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Refuses a request that lacks the session key. A page cannot set a WebSocket's headers, so that has it in its query.
pub async fn demand_secret(State(session_key): State<SessionKey>, request: Request, next: Next) -> Response {
    let in_query = request.uri().query().filter(|_| request.headers().contains_key(header::UPGRADE));
    let given = header_text(&request, "sandpool-key").or(in_query).unwrap_or_default();
    match verify_slices_are_equal(given.as_bytes(), session_key.secret.as_bytes()) {
        Ok(()) => next.run(request).await,
        Err(_) => HttpError(StatusCode::UNAUTHORIZED, WRONG_KEY.into()).into_response(),
    }
}
