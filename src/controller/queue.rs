//! A work queue: one task per key at a time, wake-ups merged, failures retried with backoff.

use super::lock;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fmt::Display;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// So that a flood of new jobs cannot delay the hand-over of a VM, nor swamp the database.
#[derive(Clone, Copy, PartialEq, PartialOrd, Debug)]
pub enum Lane {
    Routine,
    Urgent,
}
const WIDTH: [usize; 2] = [8, 2048];

/// When a key wants its next turn, if nothing wakes it sooner.
pub type Next = anyhow::Result<Option<Duration>>;

pub struct Queue<K> {
    state: Mutex<State<K>>,
    changed: Notify,
    longest_backoff: Duration,
}

struct State<K> {
    entries: HashMap<K, Entry>,
    lanes: [VecDeque<K>; 2],
    running: [usize; 2],
    timers: BTreeSet<(Instant, K)>,
    closed: bool,
}

#[derive(Default)]
struct Entry {
    wanted: Option<Lane>,
    /// Set while its task runs, and notified if it is woken meanwhile.
    running: Option<Arc<Notify>>,
    due: Option<Instant>,
    failures: u32,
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
            Some(woken) => woken.notify_one(),
            None => self.lanes[lane as usize].push_back(key),
        }
    }

    /// Takes the next key that can start, with its lane and the number of its failures in a row.
    fn start(&mut self) -> Option<(K, Lane, u32)> {
        while let Some(&(_, key)) = self.timers.first().filter(|(due, _)| *due <= Instant::now()) {
            self.want(key, Lane::Urgent);
        }
        for lane in [Lane::Urgent, Lane::Routine] {
            while !self.closed
                && self.running[lane as usize] < WIDTH[lane as usize]
                && let Some(key) = self.lanes[lane as usize].pop_front()
            {
                // A key that moved to the urgent lane has left a copy behind.
                if let Some(entry) =
                    self.entries.get_mut(&key).filter(|e| e.wanted == Some(lane) && e.running.is_none())
                {
                    (entry.wanted, entry.running) = (None, Some(Arc::default()));
                    self.running[lane as usize] += 1;
                    return Some((key, lane, entry.failures));
                }
            }
        }
        None
    }

    fn finish(&mut self, key: K, lane: Lane, failures: u32, next: Option<Duration>) {
        self.running[lane as usize] -= 1;
        let wanted = self.entries.remove(&key).and_then(|entry| entry.wanted);
        let due = next.and_then(|delay| Instant::now().checked_add(delay));
        if wanted.is_some() || due.is_some() {
            self.entries.insert(key, Entry { failures, due, ..Entry::default() });
            self.timers.extend(due.map(|due| (due, key)));
        }
        if let Some(lane) = wanted {
            self.want(key, lane);
        }
    }
}

impl<K: Copy + Ord + Hash + Display + Send + 'static> Queue<K> {
    pub fn new(longest_backoff: Duration) -> Self {
        let (entries, lanes, timers) = Default::default();
        let state = State { entries, lanes, running: [0; 2], timers, closed: false };
        Self { state: Mutex::new(state), changed: Notify::new(), longest_backoff }
    }

    pub fn wake(&self, key: K) {
        self.wake_in(Lane::Urgent, key);
    }

    pub fn wake_in(&self, lane: Lane, key: K) {
        lock(&self.state).want(key, lane);
        self.changed.notify_one();
    }

    /// Wakes a key only if nothing else will, which spares its backoff.
    pub fn wake_if_idle(&self, lane: Lane, key: K) {
        if !lock(&self.state).entries.contains_key(&key) {
            self.wake_in(lane, key);
        }
    }

    /// Lets the task of `key` leave a long wait when there is news for it.
    pub async fn woken(&self, key: K) {
        let running = lock(&self.state).entries.get(&key).and_then(|entry| entry.running.clone());
        running.unwrap_or_default().notified().await;
    }

    /// Starts no more tasks, and makes `run` return once the others have ended.
    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.changed.notify_one();
    }

    /// `work` is given a key and the number of its failures in a row. Dropping this future drops every task.
    pub async fn run<F: Future<Output = Next> + Send + 'static>(&self, work: impl Fn(K, u32) -> F) {
        let mut tasks = JoinSet::new();
        let mut started = HashMap::new();
        loop {
            let timer = {
                let mut state = lock(&self.state);
                while let Some((key, lane, failures)) = state.start() {
                    started.insert(tasks.spawn(work(key, failures)).id(), (key, lane, failures));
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
            let Some((key, lane, failures)) = started.remove(&id) else { continue };
            let backoff = (Duration::from_millis(50) * 2u32.pow(failures.min(16))).min(self.longest_backoff);
            match result {
                Ok(next) => lock(&self.state).finish(key, lane, 0, next),
                Err(_) => lock(&self.state).finish(key, lane, failures.saturating_add(1), Some(backoff)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_never_runs_twice_at_once_and_no_wake_up_is_lost() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let queue = Queue::new(Duration::ZERO);
            let (mut owed, mut running) = (BTreeSet::new(), Vec::<(u8, Lane)>::new());
            for step in 0..1000 {
                let mut state = lock(&queue.state);
                match random.u8(..3) {
                    0 if step < 300 => {
                        let key = random.u8(..20);
                        state.want(key, if random.bool() { Lane::Urgent } else { Lane::Routine });
                        owed.insert(key);
                    }
                    1 if !running.is_empty() => {
                        let (key, lane) = running.swap_remove(random.usize(..running.len()));
                        state.finish(key, lane, 0, None);
                    }
                    _ => {
                        let Some((key, lane, _)) = state.start() else { continue };
                        assert!(owed.remove(&key) && running.iter().all(|(other, _)| *other != key), "seed {seed}");
                        running.push((key, lane));
                    }
                }
            }
            assert!(owed.is_empty() && lock(&queue.state).entries.is_empty(), "seed {seed}");
        }
    }
}
