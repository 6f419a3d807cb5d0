//! Rations the calls to guest agents that each node is given at once.
//!
//! A call to a silent agent occupies one of a node's three API workers for 3 s, so one worker is always left free.
//! Only one of the other two may probe booting guests, which are silent as a rule, and only one may read files.
//! Long transfers run one at a time, so that the VMs which wait can be paused, and a short read gets in between.

use crate::sync::{Turn, lock};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use tokio::sync::Semaphore;

pub struct Budget {
    nodes: Mutex<HashMap<String, Workers>>,
    /// The reply to a long read can take 36 MiB of memory, so all nodes together have only two at once.
    long_reads: Arc<Semaphore>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { nodes: Mutex::default(), long_reads: Arc::new(Semaphore::new(2)) }
    }
}

#[derive(Clone)]
struct Workers {
    calls: Arc<Semaphore>,
    probes: Arc<Semaphore>,
    reads: Arc<Semaphore>,
    transfers: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
}

impl Budget {
    /// Waits for a turn to call an agent that should answer.
    pub async fn call(&self, node: &str) -> Turn {
        Turn::at(&self.workers(node).calls).await
    }

    /// Waits for a turn to call the agent of a guest that is booting.
    pub async fn probe(&self, node: &str) -> Turn {
        let Workers { calls, probes, .. } = self.workers(node);
        Turn::at(&probes).await.and_at(&calls).await
    }

    /// Waits for a turn to read one piece of a file.
    pub async fn read(&self, node: &str) -> Turn {
        let Workers { calls, reads, .. } = self.workers(node);
        Turn::at(&reads).await.and_at(&calls).await
    }

    pub fn room_for_a_long_read(&self) -> Option<Turn> {
        self.long_reads.clone().try_acquire_owned().ok().map(|permit| Turn::default().with(permit))
    }

    /// Waits for a turn to transfer many pieces in a row, each of which also needs a turn to `read`.
    pub async fn transfer(&self, node: &str) -> Turn {
        Turn::at(&self.workers(node).transfers).await
    }

    /// Waits for a turn to make and upload a disc, which takes no API worker but takes space on both sides.
    pub async fn upload(&self, node: &str) -> Turn {
        Turn::at(&self.workers(node).uploads).await
    }

    fn workers(&self, node: &str) -> Workers {
        let most = |permits| Arc::new(Semaphore::new(permits));
        let new = || Workers { calls: most(2), probes: most(1), reads: most(1), transfers: most(1), uploads: most(2) };
        lock(&self.nodes).entry(node.into()).or_insert_with(new).clone()
    }
}
