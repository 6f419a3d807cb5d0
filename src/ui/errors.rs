//! The errors that the page shows. Each is a sentence of sandpool's own.

use crate::kubernetes::{Unreachable, code};
use crate::views::refusal::in_plain_words;
use axum::Extension;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

pub struct HttpError(pub StatusCode, pub String);

pub type Answer<T> = Result<T, HttpError>;

/// Marks a response whose text is fit to be shown.
#[derive(Clone)]
struct Worded;

pub fn refused(why: impl std::fmt::Display) -> HttpError {
    HttpError(StatusCode::BAD_REQUEST, why.to_string())
}

/// Replaces a parser's complaint about a request. It comes from an address that has been mistyped.
pub async fn reword_rejection(response: Response) -> Response {
    match response.status().is_client_error() && response.extensions().get::<Worded>().is_none() {
        true => refused("a value in this address makes no sense; correct it, or clear the filters").into_response(),
        false => response,
    }
}

impl From<anyhow::Error> for HttpError {
    /// Passes on Kubernetes' status, except 401, which tells the page that it lacks the session key.
    fn from(error: anyhow::Error) -> Self {
        let code = code(&error).filter(|code| *code != 401).and_then(|code| StatusCode::from_u16(code).ok());
        // The page asks again and again after a 502, so that is only for what may pass.
        let own_code = if error.is::<Unreachable>() { StatusCode::BAD_GATEWAY } else { StatusCode::FAILED_DEPENDENCY };
        Self(code.unwrap_or(own_code), in_plain_words(&error))
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, Extension(Worded), self.1).into_response()
    }
}
