//! Ranges that admission has promised, until the API server has stored them.

use super::{DEADLINE, Database, Leader, Result, fetch, within};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sqlx::{PgPool, Postgres, Transaction, types::Json};
use uuid::Uuid;

#[derive(Deserialize)]
pub struct Reservation<C> {
    pub pool_uid: Uuid,
    pub generation: i64,
    pub claim: C,
}

/// The one admission that is under way, across all replicas. Dropping it reserves nothing.
pub struct Admission(Transaction<'static, Postgres>);

/// What the webhook of any replica may write.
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
            // Long enough to outlast a replica that froze while it held the lock.
            sql!("SET LOCAL lock_timeout = '7s'").execute(&mut *transaction).await?;
            sql!("SELECT pg_advisory_xact_lock(1935765092, 3)").execute(&mut *transaction).await?;
            Ok(Admission(transaction))
        })
        .await
    }
}

impl Leader {
    /// The pool has been seen stored at this generation, so it speaks for itself from now on.
    pub async fn supersede_reservations(&self, pool_uid: Uuid, generation: i64) -> Result<()> {
        let delete = "DELETE FROM sandpool.reservations WHERE pool_uid = $1 AND generation <= $2";
        self.change(sql!(delete, pool_uid, generation)).await.map(drop)
    }
}

impl Admission {
    pub async fn pending<C: DeserializeOwned>(&mut self) -> Result<Vec<Reservation<C>>> {
        fetch(&mut *self.0, sql!("SELECT to_json(r) FROM sandpool.reservations r WHERE expires_at > now()")).await
    }

    /// Records a reservation, and drops those that `stored`, a list of uids and generations, supersedes.
    pub async fn reserve<C: Serialize>(mut self, new: &Reservation<C>, stored: &[(Uuid, i64)]) -> Result<()> {
        let (uids, generations): (Vec<Uuid>, Vec<i64>) = stored.iter().copied().unzip();
        let reserve = "
            WITH superseded AS (
                DELETE FROM sandpool.reservations r WHERE expires_at <= now() OR EXISTS (
                    SELECT FROM unnest($4, $5) stored (uid, generation) WHERE uid = pool_uid AND stored.generation >= r.generation))
            INSERT INTO sandpool.reservations (pool_uid, generation, claim) VALUES ($1, $2, $3)";
        let query = sql!(reserve, new.pool_uid, new.generation, Json(&new.claim), uids, generations);
        within(DEADLINE, query.execute(&mut *self.0)).await?;
        within(DEADLINE, self.0.commit()).await
    }
}
