//! Reservations of the vmid ranges that the webhook has admitted, until the API server has stored their pools.

use super::{DEADLINE, Database, Leader, Result, fetch, within};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use sqlx::{PgPool, Postgres, Transaction};
use sqlx::{query, query_scalar};
use uuid::Uuid;

#[derive(Deserialize)]
pub struct Reservation<C> {
    pub pool_uid: Uuid,
    pub generation: i64,
    pub claim: C,
}

/// The one admission that is under way, across all replicas. Dropping it reserves nothing.
pub struct Admission(Transaction<'static, Postgres>);

/// The writes that the webhook of any replica may make.
#[derive(Clone)]
pub struct Admissions(PgPool);

impl Database {
    pub fn admissions(&self) -> Admissions {
        Admissions(self.open(4, None))
    }
}

impl Admissions {
    pub async fn begin(&self) -> Result<Admission> {
        within(DEADLINE, async {
            let mut transaction = self.0.begin().await?;
            // The timeout is long enough to outlast a replica that froze while it had the lock.
            query!("SET LOCAL lock_timeout = '7s'").execute(&mut *transaction).await?;
            query!("SELECT FROM pg_advisory_xact_lock(1935765092, 3)").execute(&mut *transaction).await?;
            Ok(Admission(transaction))
        })
        .await
    }
}

impl Leader {
    /// Drops a pool's reservations up to this generation, at which the pool has been seen stored.
    pub async fn supersede_reservations(&self, pool_uid: Uuid, generation: i64) -> Result<()> {
        let delete =
            query! {"DELETE FROM sandpool.reservations WHERE pool_uid = $1 AND generation <= $2", pool_uid, generation};
        self.change(delete).await.map(drop)
    }
}

impl Admission {
    pub async fn pending<C: DeserializeOwned>(&mut self) -> Result<Vec<Reservation<C>>> {
        fetch(&mut *self.0, query_scalar!("SELECT to_json(r) FROM sandpool.reservations r WHERE expires_at > now()"))
            .await
    }

    /// Records a reservation, and drops those that `stored`, a list of uids and generations, supersedes.
    pub async fn reserve<C: Serialize>(mut self, new: &Reservation<C>, stored: &[(Uuid, i64)]) -> Result<()> {
        let (uids, generations): (Vec<Uuid>, Vec<i64>) = stored.iter().copied().unzip();
        let reserve = query! {"
            WITH superseded AS (
                DELETE FROM sandpool.reservations r WHERE expires_at <= now() OR EXISTS (
                    SELECT FROM unnest($4::uuid[], $5::bigint[]) stored (uid, generation) WHERE uid = pool_uid AND stored.generation >= r.generation))
            INSERT INTO sandpool.reservations (pool_uid, generation, claim) VALUES ($1, $2, $3)",
        new.pool_uid, new.generation, json!(new.claim), &uids, &generations};
        within(DEADLINE, reserve.execute(&mut *self.0)).await?;
        within(DEADLINE, self.0.commit()).await
    }
}
