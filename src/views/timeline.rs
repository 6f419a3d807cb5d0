//! Where a stage's time went.

use crate::api::job::{Phase, StageStatus};
use jiff::Timestamp;
use serde::Serialize;

#[derive(Serialize, Debug, PartialEq)]
pub struct Span {
    pub activity: &'static str,
    pub start: Timestamp,
    /// The time at which the activity ended, or `None` while it goes on.
    pub end: Option<Timestamp>,
}

/// Splits a stage's time into spans. A warm VM was made before the stage was queued, so its making gets no span.
pub fn of(stage: &StageStatus) -> Vec<Span> {
    let Some(queued) = stage.queue_time.as_ref().map(|time| time.0) else { return Vec::new() };
    let (made, started, ended) =
        (stage.provisioning.as_ref(), stage.start_time.as_ref(), stage.completion_time.as_ref());
    // Without the times of its making, a VM's clone and boot cannot be told from the queue.
    let before_it = match stage.phase {
        Some(Phase::Provisioning) => "preparing",
        Some(Phase::Queued) => "queueing",
        _ if made.is_some() => "queueing",
        _ => "waiting",
    };
    let made = made.filter(|made| made.ready_time.0 > queued);
    let starts = [
        (before_it, Some(queued)),
        ("cloning", made.map(|made| made.clone_time.0)),
        ("booting", made.map(|made| made.power_on_time.0)),
        ("running", started.map(|time| made.map_or(time.0, |made| time.0.max(made.ready_time.0)))),
    ];
    let mut spans: Vec<Span> = Vec::new();
    for (activity, start) in starts.into_iter().filter_map(|(activity, start)| Some((activity, start?))) {
        // Some of the times are cut to whole seconds, so a span could seem to start before the one that it follows.
        let start = spans.last().map_or(start, |earlier| start.max(earlier.start));
        spans.last_mut().into_iter().for_each(|earlier| earlier.end = Some(start));
        spans.push(Span { activity, start, end: ended.map(|time| time.0.max(start)) });
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn spans_follow_each_other_and_a_warm_vm_has_no_making() {
        let at = |second: i64| format!("1970-01-01T00:00:{second:02}.000000Z");
        let made = json!({"cloneTime": at(12), "powerOnTime": at(14), "bootTime": at(15), "readyTime": at(18)});
        for (queued, started, ended, wanted) in [
            (10, 18, Some(30), "queueing 10-12, cloning 12-14, booting 14-18, running 18-30"),
            (13, 18, None, "queueing 13-13, cloning 13-14, booting 14-18, running 18-"),
            (20, 21, Some(21), "queueing 20-21, running 21-21"),
        ] {
            let stage = json!({"name": "s", "queueTime": at(queued), "provisioning": made, "startTime": at(started), "completionTime": ended.map(at)});
            let text = |span: Span| {
                let end = span.end.map_or(String::new(), |end| end.as_second().to_string());
                format!("{} {}-{end}", span.activity, span.start.as_second())
            };
            let spans = of(&serde_json::from_value(stage).unwrap());
            assert_eq!(Vec::from_iter(spans.into_iter().map(text)).join(", "), wanted);
        }
    }
}
