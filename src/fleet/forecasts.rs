//! How many warm VMs each pool is to have.

use crate::model::demand::Demand;
use crate::store::pools::Pool;
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;
use uuid::Uuid;

pub struct Forecasts {
    began: Instant,
    /// The demand of each pool that autoscales.
    demands: Mutex<HashMap<Uuid, Demand>>,
}

impl Default for Forecasts {
    fn default() -> Self {
        Self { began: Instant::now(), demands: Mutex::default() }
    }
}

impl Forecasts {
    fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    /// Returns how many spares a pool should have. `spares` is how many it has now.
    pub fn target(&self, pool: &Pool, spares: usize) -> usize {
        let Some(autoscale) = pool.recipe.autoscale else { return pool.recipe.warm };
        let mut demands = lock(&self.demands);
        let demand = demands.entry(pool.uid).or_insert_with(|| Demand::beginning_with(spares, self.now()));
        demand.target(self.now()).min(autoscale.max as usize).max(autoscale.min as usize).max(pool.recipe.warm)
    }

    pub fn job_served(&self, pool: &Pool) {
        if let Some((demand, autoscale)) = lock(&self.demands).get_mut(&pool.uid).zip(pool.recipe.autoscale) {
            demand.job_served(autoscale.max as usize, self.now());
        }
    }

    pub fn vm_made(&self, pool: Uuid, seconds: f64) {
        lock(&self.demands).entry(pool).and_modify(|demand| demand.vm_made(seconds, self.now()));
    }

    pub fn forget(&self, pool: Uuid) {
        lock(&self.demands).remove(&pool);
    }
}
