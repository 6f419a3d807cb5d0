//! How many warm VMs a pool's arrivals call for. Times are seconds on any one clock.

use std::collections::VecDeque;

/// The time that making a VM is assumed to take, until one has been timed.
const ASSUMED_MAKING_SECONDS: f64 = 60.0;
/// The factor by which the target exceeds recent arrivals, since the next jobs may come closer together.
const HEADROOM: usize = 2;
/// The peak's half-life, in multiples of a VM's making time, so that a lull wastes no VM that is slow to get again.
const HALF_LIFE: f64 = 5.0;

#[derive(Debug)]
pub struct Demand {
    making_seconds: Option<f64>,
    /// The times of the recent arrivals, going back as long as it takes to make one VM.
    arrivals: VecDeque<f64>,
    peak: f64,
    peak_at: f64,
}

impl Demand {
    /// Starts from the spare VMs that a new leader finds.
    pub fn beginning_with(spares: usize, now: f64) -> Self {
        Self { making_seconds: None, arrivals: VecDeque::new(), peak: spares as f64, peak_at: now }
    }

    fn making_seconds(&self) -> f64 {
        self.making_seconds.unwrap_or(ASSUMED_MAKING_SECONDS).max(0.1)
    }

    fn level(&self, now: f64) -> f64 {
        self.peak * 0.5f64.powf((now - self.peak_at) / (HALF_LIFE * self.making_seconds()))
    }

    pub fn vm_made(&mut self, seconds: f64, now: f64) {
        (self.peak, self.peak_at) = (self.level(now), now);
        self.making_seconds = Some(self.making_seconds.map_or(seconds, |earlier| 0.8 * earlier + 0.2 * seconds));
    }

    /// Records an arrival. The peak is capped at `most`, since a higher one would only delay the way down.
    pub fn job_served(&mut self, most: usize, now: f64) {
        self.arrivals.push_back(now);
        let horizon = now - self.making_seconds();
        while self.arrivals.len() > most || self.arrivals.front().is_some_and(|at| *at < horizon) {
            self.arrivals.pop_front();
        }
        let needed = (self.arrivals.len() * HEADROOM).min(most);
        (self.peak, self.peak_at) = (self.level(now).max(needed as f64), now);
    }

    pub fn target(&self, now: f64) -> usize {
        self.level(now).round() as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rises_at_once_and_falls_slowly() {
        let mut demand = Demand::beginning_with(0, 0.0);
        demand.vm_made(10.0, 0.0);
        let targets = [0.0, 1.0, 2.0, 3.0, 4.0].map(|now| {
            demand.job_served(8, now);
            demand.target(now)
        });
        assert_eq!(targets, [2, 4, 6, 8, 8]);
        assert_eq!([5.0, 54.0, 104.0, 400.0].map(|now| demand.target(now)), [8, 4, 2, 0]);
        demand.job_served(8, 400.0);
        assert_eq!(demand.target(400.0), 2);
    }
}
