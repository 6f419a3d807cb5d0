//! What became of a call: how far it got, its cause, and Proxmox's own words.

use super::cause::Cause;
use crate::model::reasons::Class;
use crate::model::text::brief;
use reqwest::{Response, StatusCode};
use serde_json::Value;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub delivery: Delivery,
    pub cause: Cause,
    message: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Delivery {
    NotSent,
    Refused(u16),
    /// The call may have run, or may yet run.
    Unknown,
    /// The call's task began and failed, and may have left something behind.
    TaskFailed,
}

impl Error {
    pub fn not_sent(why: impl std::fmt::Display) -> Self {
        Self { delivery: Delivery::NotSent, cause: Cause::Unreachable, message: format!("cannot reach Proxmox: {why}") }
    }

    pub fn unknown(why: impl std::fmt::Display) -> Self {
        let message = brief(&format!("no usable answer from Proxmox: {why}"));
        Self { delivery: Delivery::Unknown, cause: Cause::Unreachable, message }
    }

    #[cfg(test)]
    pub fn of(delivery: Delivery, cause: Cause) -> Self {
        Self { delivery, cause, message: format!("{cause:?}") }
    }

    /// Makes a refusal whose cause sandpool has worked out itself, rather than read from Proxmox's text.
    pub(super) fn refused_because(cause: Cause, message: &str) -> Self {
        Self { delivery: Delivery::Refused(500), cause, message: message.into() }
    }

    pub(super) fn refused(status: u16, text: &str) -> Self {
        let message = format!("Proxmox answered {status}: {}", brief(text));
        Self { delivery: Delivery::Refused(status), cause: Cause::of_reply(status, text), message }
    }

    /// Makes the error of a call that was not sent, because a check beforehand showed that it would fail.
    pub(super) fn foreseen(cause: Cause, message: String) -> Self {
        Self { delivery: Delivery::NotSent, cause, message }
    }

    /// Reads a broken pipe as the agent's refusal. Use it for calls that start a program or open a file in the guest.
    pub(super) fn or_garbled(self) -> Self {
        if self.delivery != Delivery::Unknown || !self.message.ends_with("596 Broken pipe") {
            return self;
        }
        let message = "the guest agent refused with an error that Proxmox cannot pass on (596 Broken pipe), \
            most likely since the guest has no such program or file";
        Self { delivery: Delivery::Refused(596), cause: Cause::Garbled, message: message.into() }
    }

    pub(super) fn of_task(verdict: &str) -> Self {
        let message = format!("a Proxmox task failed: {}", brief(verdict));
        Self { delivery: Delivery::TaskFailed, cause: Cause::of_text(verdict), message }
    }

    pub(super) fn in_transit(error: reqwest::Error) -> Self {
        let host = error.url().map(|url| format!("{}: ", url.authority())).unwrap_or_default();
        let not_sent = error.is_connect() || error.is_builder();
        let why = format!("{host}{}", chain(&error.without_url()));
        match not_sent {
            true if why.contains("certificate") => Self {
                delivery: Delivery::NotSent,
                cause: Cause::Untrusted,
                message: format!("Proxmox's certificate is not trusted: {why}"),
            },
            true => Self::not_sent(why),
            false => Self::unknown(why),
        }
    }

    /// Makes the error of a failed reply. Newer servers explain it in the body, older ones only in the reason phrase.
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
        Self::of_body(status, phrase.as_deref(), &body)
    }

    pub fn of_body(status: StatusCode, phrase: Option<&str>, body: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let headline = json["message"].as_str().or(phrase).or(status.canonical_reason());
        let mut message = headline.map_or_else(|| String::from_utf8_lossy(body), Into::into).trim().to_owned();
        for (field, fault) in json["errors"].as_object().into_iter().flatten() {
            message += &format!(" {field}: {}", fault.as_str().unwrap_or_default().trim());
        }
        match status.as_u16() {
            // The inner hop, or a proxy in front, broke after the call was passed on.
            status @ (502 | 504 | 596..) => Self::unknown(format!("{status} {message}")),
            status => Self::refused(status, &message),
        }
    }

    /// Marks the error as not sent. Use it when the failed call only led up to the one that the caller cares about.
    pub fn before_the_call(self) -> Self {
        Self { delivery: Delivery::NotSent, ..self }
    }

    pub fn is(&self, cause: Cause) -> bool {
        self.cause == cause
    }

    pub fn class(&self) -> Class {
        self.cause.class()
    }

    /// Returns the message, followed by the cure if there is one.
    pub fn advice(&self) -> String {
        self.cause.cure().map_or_else(|| self.to_string(), |cure| format!("{self}; {cure}"))
    }

    /// Returns the same as `advice`, but does not present what happened in a guest as an error of Proxmox's.
    pub fn in_plain_words(&self) -> String {
        match (self.cause, self.message.split_once("Agent error: ")) {
            (Cause::NotRunning, _) => "the VM was powered off, from inside or in Proxmox".into(),
            (Cause::AgentSilent | Cause::AgentTimeout, _) => "the guest agent does not answer".into(),
            (Cause::PidUnknown, _) => "the guest agent has forgotten the command".into(),
            (Cause::Guest, Some((_, words))) => format!("the guest agent says: {words}"),
            _ => self.advice(),
        }
    }

    /// Returns whether a guest can cause this error. An outage can look the same.
    pub fn may_be_the_guests(&self) -> bool {
        use Cause::*;
        self.delivery == Delivery::Unknown
            || (self.delivery != Delivery::NotSent
                && matches!(self.cause, AgentSilent | AgentTimeout | PidUnknown | Other))
    }

    /// Returns whether Proxmox itself is out of reach, which no guest can cause.
    pub fn is_outage(&self) -> bool {
        matches!(self.cause, Cause::Unreachable | Cause::NoQuorum) && !self.may_be_the_guests()
    }

    /// Returns whether the call certainly never got as far as its VM.
    pub fn was_not_passed_on(&self) -> bool {
        self.delivery == Delivery::NotSent || matches!(self.cause, Cause::BadToken | Cause::NodeDown)
    }

    /// Returns the name of the volume that is in the way of a clone.
    pub fn volume(&self) -> Option<&str> {
        let mut words = self.message.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
        words.find(|word| word.starts_with("vm-"))
    }

    pub(super) fn blames_url(&self) -> bool {
        matches!(self.delivery, Delivery::NotSent | Delivery::Unknown) || self.is(Cause::NoQuorum)
    }

    pub(super) fn outcome(&self) -> &'static str {
        match self.delivery {
            Delivery::NotSent => "not_sent",
            Delivery::Refused(_) | Delivery::TaskFailed => "refused",
            Delivery::Unknown => "unknown",
        }
    }
}

pub(super) fn chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
