//! Status conditions.

use jiff::Timestamp;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

/// Kubernetes keeps whole seconds; anything finer would make an unchanged status compare unequal.
pub(crate) fn time(at: Timestamp) -> Time {
    Time(Timestamp::from_second(at.as_second()).unwrap_or(at))
}

/// The condition of this type, if it holds.
pub fn holding<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|c| c.type_ == kind && c.status == "True")
}

/// Builds a list in which a condition keeps its transition time until it flips.
pub(crate) struct Conditions<'a> {
    previous: &'a [Condition],
    now: Timestamp,
    pub list: Vec<Condition>,
}

impl<'a> Conditions<'a> {
    pub fn after(previous: &'a [Condition], now: Timestamp) -> Self {
        Self { previous, now, list: Vec::new() }
    }

    pub fn set(&mut self, kind: &str, holds: bool, reason: &str, message: &str) {
        let status = if holds { "True" } else { "False" };
        let unchanged = self.previous.iter().find(|c| c.type_ == kind && c.status == status);
        self.list.push(Condition {
            type_: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: unchanged.map_or(time(self.now), |c| c.last_transition_time.clone()),
            observed_generation: None,
        });
    }
}
