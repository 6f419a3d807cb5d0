//! What became of a call, in Proxmox's own words.

use reqwest::Response;
use serde_json::Value;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("cannot reach Proxmox: {0}")]
    NotSent(String),
    /// Not sent either.
    #[error("Proxmox's certificate is not trusted: {0}")]
    Untrusted(String),
    #[error("Proxmox answered {status}: {message}")]
    Refused { status: u16, message: String },
    /// It may have run, or may yet.
    #[error("no usable answer from Proxmox: {0}")]
    Unknown(String),
    #[error("a Proxmox task failed: {0}")]
    TaskFailed(String),
}

impl Error {
    pub(super) fn in_transit(error: reqwest::Error) -> Self {
        let host = error.url().map(|url| format!("{}: ", url.authority())).unwrap_or_default();
        let not_sent = error.is_connect() || error.is_builder();
        let cause = format!("{host}{}", chain(&error.without_url()));
        match not_sent {
            true if cause.contains("certificate") => Self::Untrusted(cause),
            true => Self::NotSent(cause),
            false => Self::Unknown(cause),
        }
    }

    /// Newer servers explain in the body, older ones only in the reason phrase.
    pub(super) async fn of_reply(mut response: Response) -> Self {
        let status = response.status();
        let phrase = response.extensions().get::<hyper::ext::ReasonPhrase>();
        let phrase = phrase.map(|phrase| String::from_utf8_lossy(phrase.as_bytes()).into_owned());
        // An agent's error comes from the guest, and can be of any length.
        let mut body = Vec::new();
        while body.len() < 65_536
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend(chunk);
        }
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let headline = json["message"].as_str().or(phrase.as_deref()).or(status.canonical_reason());
        let mut message = headline.map_or_else(|| String::from_utf8_lossy(&body), Into::into).trim().to_owned();
        for (field, fault) in json["errors"].as_object().into_iter().flatten() {
            message += &format!(" {field}: {}", fault.as_str().unwrap_or_default().trim());
        }
        let message = brief(&message);
        match status.as_u16() {
            // The inner hop, or a proxy in front, broke after the call was passed on.
            status @ (502 | 504 | 596..) => Self::Unknown(format!("{status} {message}")),
            status => Self::Refused { status, message },
        }
    }

    /// Whether Proxmox itself gave this text as the cause.
    pub fn says(&self, text: &str) -> bool {
        matches!(self, Self::Refused { message, .. } | Self::TaskFailed(message) if message.contains(text))
    }

    pub fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }

    pub fn node_is_down(&self) -> bool {
        self.status() == Some(595)
    }

    /// The call certainly never got as far as its VM.
    pub fn was_not_passed_on(&self) -> bool {
        matches!(self, Self::NotSent(_) | Self::Untrusted(_) | Self::Refused { status: 401 | 595, .. })
    }

    /// Proxmox looked at the request and failed it, for a reason that time alone will not cure.
    pub fn is_definite(&self) -> bool {
        let passing = [
            "no quorum",
            "got timeout",
            "lock request timeout",
            "VM is locked (backup)",
            "waiting on systemd",
            "unexpected status",
        ];
        // A start that times out has failed in earnest, although it says so in the words of a lock.
        (self.says("start failed") || !passing.iter().any(|text| self.says(text)))
            && matches!(self, Self::Refused { status: 400 | 500 | 501, .. } | Self::TaskFailed(_))
    }

    pub(super) fn blames_url(&self) -> bool {
        matches!(self, Self::NotSent(_) | Self::Untrusted(_) | Self::Unknown(_)) || self.says("no quorum")
    }

    pub(super) fn outcome(&self) -> &'static str {
        match self {
            Self::NotSent(_) | Self::Untrusted(_) => "not_sent",
            Self::Refused { .. } | Self::TaskFailed(_) => "refused",
            Self::Unknown(_) => "unknown",
        }
    }
}

pub(super) fn chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Text from outside, made fit for a log line or a status message.
pub(super) fn brief(text: &str) -> String {
    text.chars().take(500).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
