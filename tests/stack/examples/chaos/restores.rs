//! The last act: the database goes back in time, again and again, under jobs that have VLANs and gateways.
//!
//! A restore may cost jobs, and may run one again. It must never put two of them in one VLAN.

use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use stack::manifests::{Manifest, job, timed};
use stack::{Controller, until_within};
use tokio::time::sleep;

use crate::{Run, pools};

const RESTORES: usize = 2;
const JOBS_IN_EACH_WAVE: usize = 4;

pub async fn under_load(run: &Run, replicas: &mut [Controller], mut random: Rng) {
    let (stack, mut names) = (&run.stack, Vec::new());
    let mut add_wave = async |random: &mut Rng| {
        for _ in 0..JOBS_IN_EACH_WAVE {
            let stage =
                timed("one", "victims", random.u32(1..6)).with(json!({"gateway": random.bool().then(pools::gateway)}));
            names.push(format!("restored-{}", names.len()));
            stack
                .create(job(&names[names.len() - 1], [stage]).with(json!({"backoffLimit": 100})))
                .await
                .expect("a valid job");
        }
        sleep(Duration::from_millis(random.u64(500..2500))).await;
    };
    for _ in 0..RESTORES {
        add_wave(&mut random).await;
        let backup = stack.back_up_database().await;
        add_wave(&mut random).await;
        replicas.iter_mut().for_each(|replica| replica.kill());
        add_wave(&mut random).await;
        stack.restore_database(&backup).await;
        replicas.iter_mut().for_each(Controller::restart);
        run.count("restored database");
    }
    for name in names {
        let is_finished = async || stack.job(&name).await["status"].holds("Finished").map(drop);
        until_within(Duration::from_secs(150), "a job to finish after a restore", is_finished).await;
    }
}
