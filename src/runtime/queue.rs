//! A work queue: one task per key at a time, wake-ups merged, failures retried with backoff.

use crate::model::timing::backoff;
use crate::sync::lock;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// A class of work with its own limit on running tasks, so that a flood of new jobs can neither delay the hand-over
/// of a VM nor swamp the database.
#[derive(Clone, Copy, PartialEq, PartialOrd, Debug)]
pub enum Lane {
    Routine,
    Urgent,
    /// The lane for work that has something, such as a permit, for which other tasks may be waiting.
    Reserved,
}
/// The most tasks that run at once in each lane.
const WIDTH: [usize; 3] = [8, 2048, usize::MAX];

/// When a key wants its next pass, if nothing wakes it sooner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Again,
    After(Duration),
    Idle,
}

impl Next {
    pub fn after(delay: Option<Duration>) -> Self {
        delay.map_or(Self::Idle, Self::After)
    }
}

pub struct Queue<K> {
    state: Mutex<State<K>>,
    changed: Notify,
    longest_backoff: Duration,
}

struct State<K> {
    entries: HashMap<K, Entry>,
    lanes: [VecDeque<K>; 3],
    running: [usize; 3],
    timers: BTreeSet<(Instant, K)>,
    closed: bool,
}

#[derive(Default)]
struct Entry {
    wanted: Option<Lane>,
    running: Option<Running>,
    due: Option<Instant>,
    failures: u32,
}

struct Running {
    lane: Lane,
    woken: Arc<Notify>,
}

impl<K: Copy + Ord + Hash> State<K> {
    fn want(&mut self, key: K, lane: Lane) {
        let entry = self.entries.entry(key).or_default();
        if entry.wanted >= Some(lane) {
            return;
        }
        entry.wanted = Some(lane);
        if let Some(due) = entry.due.take() {
            self.timers.remove(&(due, key));
        }
        match &entry.running {
            Some(running) => running.woken.notify_one(),
            None => self.lanes[lane as usize].push_back(key),
        }
    }

    /// Sets the key's timer, unless the key will have a pass before then.
    fn want_by(&mut self, key: K, due: Instant) {
        let entry = self.entries.entry(key).or_default();
        if entry.wanted.is_some() || entry.due.is_some_and(|sooner| sooner <= due) {
            return;
        }
        if let Some(later) = entry.due.replace(due) {
            self.timers.remove(&(later, key));
        }
        self.timers.insert((due, key));
    }

    /// Takes the next key that can start, with the number of its failures in a row.
    fn start(&mut self) -> Option<(K, u32)> {
        while let Some(&(_, key)) = self.timers.first().filter(|(due, _)| *due <= Instant::now()) {
            self.want(key, Lane::Urgent);
        }
        for lane in [Lane::Reserved, Lane::Urgent, Lane::Routine] {
            while !self.closed
                && self.running[lane as usize] < WIDTH[lane as usize]
                && let Some(key) = self.lanes[lane as usize].pop_front()
            {
                // A key that moved to the urgent lane has left a copy behind.
                if let Some(entry) =
                    self.entries.get_mut(&key).filter(|e| e.wanted == Some(lane) && e.running.is_none())
                {
                    (entry.wanted, entry.running) = (None, Some(Running { lane, woken: Arc::default() }));
                    self.running[lane as usize] += 1;
                    return Some((key, entry.failures));
                }
            }
        }
        None
    }

    fn finish(&mut self, key: K, failures: u32, next: Next) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if let Some(Running { lane, .. }) = entry.running.take() {
            self.running[lane as usize] -= 1;
        }
        entry.failures = failures;
        match (entry.wanted.take(), next) {
            (Some(Lane::Routine) | None, Next::Again) => self.want(key, Lane::Urgent),
            (Some(lane), _) => self.want(key, lane),
            (None, Next::After(delay)) => self.want_by(key, Instant::now() + delay),
            (None, Next::Idle) if entry.due.is_none() => _ = self.entries.remove(&key),
            (None, Next::Idle) => {}
        }
    }
}

impl<K: Copy + Ord + Hash + Send + 'static> Queue<K> {
    pub fn new(longest_backoff: Duration) -> Self {
        let (entries, lanes, timers) = Default::default();
        let state = State { entries, lanes, running: [0; 3], timers, closed: false };
        Self { state: Mutex::new(state), changed: Notify::new(), longest_backoff }
    }

    pub fn wake(&self, key: K) {
        self.wake_in(Lane::Urgent, key);
    }

    pub fn wake_in(&self, lane: Lane, key: K) {
        lock(&self.state).want(key, lane);
        self.changed.notify_one();
    }

    /// Wakes a key within `delay`. This suits news that can wait, and that may be overtaken meanwhile.
    pub fn wake_within(&self, delay: Duration, key: K) {
        lock(&self.state).want_by(key, Instant::now() + delay);
        self.changed.notify_one();
    }

    /// Moves the running task of `key` to the urgent lane, to free the narrow routine lane before a slow wait.
    pub fn step_aside(&self, key: K) {
        let State { entries, running, .. } = &mut *lock(&self.state);
        if let Some(Running { lane, .. }) = entries.get_mut(&key).and_then(|entry| entry.running.as_mut()) {
            running[std::mem::replace(lane, Lane::Urgent) as usize] -= 1;
            running[Lane::Urgent as usize] += 1;
            self.changed.notify_one();
        }
    }

    /// Wakes a key only if nothing else will, so that its backoff is not cut short.
    pub fn wake_if_idle(&self, lane: Lane, key: K) {
        if !lock(&self.state).entries.contains_key(&key) {
            self.wake_in(lane, key);
        }
    }

    /// Wakes a key unless its next pass is near. A timer that is far off does not cover a lost wake-up.
    pub fn wake_unless_due(&self, lane: Lane, key: K) {
        let soon = Instant::now() + self.longest_backoff;
        if lock(&self.state).entries.get(&key).is_none_or(|entry| entry.due.is_some_and(|due| due > soon)) {
            self.wake_in(lane, key);
        }
    }

    pub fn is_running(&self, key: K) -> bool {
        lock(&self.state).entries.get(&key).is_some_and(|entry| entry.running.is_some())
    }

    /// Returns when `key` is woken while its task runs, so that the task can leave a long wait.
    pub async fn woken(&self, key: K) {
        let woken = lock(&self.state).entries.get(&key).and_then(|entry| Some(entry.running.as_ref()?.woken.clone()));
        woken.unwrap_or_default().notified().await;
    }

    /// Starts no more tasks, and makes `run` return once the others have ended.
    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.changed.notify_one();
    }

    /// Runs `work` for each woken key, with the number of its failures in a row. Dropping this future drops every task.
    pub async fn run<F: Future<Output = anyhow::Result<Next>> + Send + 'static>(&self, work: impl Fn(K, u32) -> F) {
        let mut tasks = JoinSet::new();
        let mut started = HashMap::new();
        loop {
            let timer = {
                let mut state = lock(&self.state);
                while let Some((key, failures)) = state.start() {
                    started.insert(tasks.spawn(work(key, failures)).id(), (key, failures));
                }
                if state.closed && tasks.is_empty() {
                    return;
                }
                state.timers.first().map(|(due, _)| *due)
            };
            let (id, result) = tokio::select! {
                Some(ended) = tasks.join_next_with_id() => ended.unwrap_or_else(|panic| (panic.id(), Err(panic.into()))),
                () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => continue,
                () = self.changed.notified() => continue,
            };
            let Some((key, failures)) = started.remove(&id) else { continue };
            let (failures, next) = match result {
                Ok(next) => (0, next),
                Err(_) => (failures.saturating_add(1), Next::After(backoff(failures, self.longest_backoff))),
            };
            lock(&self.state).finish(key, failures, next);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_far_timer_covers_no_lost_wake_up_and_a_full_lane_holds_up_no_reserved_work() {
        let queue = Queue::new(Duration::from_secs(10));
        for (key, seconds) in [(0, 5), (1, 3600)] {
            queue.wake_within(Duration::from_secs(seconds), key);
            queue.wake_unless_due(Lane::Routine, key);
        }
        let started = || Vec::from_iter(std::iter::from_fn(|| Some(lock(&queue.state).start()?.0)));
        assert_eq!(started(), [1]);
        (2..3000).for_each(|key| queue.wake(key));
        assert_eq!(started().len(), 2048);
        queue.wake_in(Lane::Reserved, 2999);
        assert_eq!(started(), [2999]);
    }

    #[test]
    fn a_key_never_runs_twice_at_once_and_no_wake_up_is_lost() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let queue = Queue::new(Duration::ZERO);
            let (mut owed, mut running) = (BTreeSet::new(), Vec::<u8>::new());
            for step in 0..1000 {
                let mut state = lock(&queue.state);
                match random.u8(..3) {
                    0 if step < 300 => {
                        let key = random.u8(..20);
                        match random.u8(..3) {
                            0 => state.want_by(key, Instant::now()),
                            lane => state.want(key, if lane == 1 { Lane::Urgent } else { Lane::Routine }),
                        }
                        owed.insert(key);
                    }
                    1 if !running.is_empty() => {
                        let key = running.swap_remove(random.usize(..running.len()));
                        state.finish(key, 0, Next::Idle);
                    }
                    _ => {
                        let Some((key, _)) = state.start() else { continue };
                        assert!(owed.remove(&key) && !running.contains(&key), "seed {seed}");
                        running.push(key);
                    }
                }
            }
            assert!(owed.is_empty() && lock(&queue.state).entries.is_empty(), "seed {seed}");
        }
    }
}
