//! The sentences in which advice on a size is given.

use super::{Advice, Prediction};
use crate::model::text::counted;
use crate::model::timing::span;
use std::time::Duration;

fn time(seconds: f64) -> String {
    span(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

impl Prediction {
    /// Returns the mean wait and its 95th percentile.
    pub fn waits(&self) -> [String; 2] {
        [self.mean_wait_seconds, self.p95_wait_seconds].map(time)
    }
}

impl Advice {
    /// Returns the wait that is left at the best size, if that is longer than the target.
    fn unavoidable_wait(&self) -> Option<f64> {
        let at_best = self.predictions.iter().find(|prediction| prediction.size == self.recommended_size)?;
        Some(at_best.p95_wait_seconds).filter(|wait| *wait > self.target_wait_seconds)
    }

    pub fn meets_target(&self) -> bool {
        self.unavoidable_wait().is_none()
    }

    pub fn verdict(&self) -> String {
        let size = counted(self.recommended_size as usize, "slot");
        match self.unavoidable_wait().map(time) {
            None => format!("With {size}, 95% of jobs wait at most {}.", time(self.target_wait_seconds)),
            Some(wait) => format!(
                "No size meets the target, since spec.sharing's limits make jobs wait {wait}. Beyond {size}, none helps."
            ),
        }
    }

    /// Returns what is special about a size in the table of predictions.
    pub fn marks(&self, size: i32) -> Vec<&'static str> {
        let best = if self.meets_target() { "recommended" } else { "the most that helps" };
        let marks = [(self.current_size, "now"), (self.recommended_size, best)];
        marks.into_iter().filter(|(marked, _)| *marked == size).map(|(_, mark)| mark).collect()
    }

    /// Returns what the recommended size needs of warm VMs, memory and vmids.
    pub fn needs(&self) -> Vec<String> {
        let warm = self.recommended_warm.zip(self.making_seconds.map(time)).map(|(warm, making)| {
            format!(
                "A VM takes {making} to make. With warm: {warm}, 95% of jobs that get a slot at once find one ready."
            )
        });
        let gib = self.memory_bytes.map(|bytes| bytes as f64 / f64::from(1 << 30));
        let memory = gib.map(|gib| format!("In full use they take {gib:.1} GiB of RAM."));
        let range = self
            .vmid_range
            .map(|range| format!("No other pool uses vmidRange: {{min: {}, max: {}}}", range.min, range.max));
        [warm, memory, range].into_iter().flatten().collect()
    }

    pub fn caveat(&self) -> Option<String> {
        let period = Some(self.period_seconds).filter(|seconds| *seconds < 86_400.0).map(time)?;
        Some(format!(
            "These jobs arrived within {period}, so the advice holds for that load, which may not be typical."
        ))
    }

    /// Returns how to apply the patch, and what else it does.
    pub fn about_the_patch(&self) -> Vec<String> {
        let command = format!("kubectl patch vmpool {} --type merge --patch-file patch.yaml", self.pool);
        let how =
            format!("The patch is no whole pool. Merge it into the pool's manifest, or save it and run: {command}");
        self.patch.iter().map(|_| how.clone()).chain(self.patch_effects.iter().cloned()).collect()
    }
}
