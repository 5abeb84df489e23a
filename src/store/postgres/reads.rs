//! Reads: one statement finds the rows, and others restart idle time and take leases.

use std::time::{Duration, SystemTime};

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::arrays::{Arrays, Asked, Parameter, asked, done, one_for_each_key, scalar};
use super::dialer::SqlConnection;
use super::indexed::entries;
use super::long_keys::row_key;
use super::sql;
use super::state::Postgres;
use crate::store::contract::{
    Fault, LEASE, LogPosition, Lookup, Read, ReadMode, Reply, Stored, Token,
};

/// Further off than any real deadline.
const AS_GOOD_AS_NEVER: Duration = Duration::from_secs(1_000 * 365 * 24 * 3_600);

/// What a live row holds for this read.
fn found_in(row: &Row, read: &Read) -> Reply<Lookup> {
    let now: SystemTime = row.try_get(8)?;
    let stamp: Token = row.try_get(3)?;
    let Some(size) = row.try_get::<_, Option<i64>>(2)?.filter(|_| read.over != Some(stamp)) else {
        let is_leased = row.try_get::<_, Option<SystemTime>>(7)?.is_some_and(|until| now < until);
        let is_busy = is_leased && matches!(read.mode, ReadMode::Lease(_));
        return Ok(if is_busy { Lookup::Busy } else { Lookup::Missing });
    };
    let Some(bytes) = row.try_get(1)? else { return Ok(Lookup::Again(size as usize)) };
    let fixed: Option<SystemTime> = row.try_get(9)?;
    let idle = row.try_get::<_, Option<i64>>(6)?;
    let left = row.try_get::<_, SystemTime>(5)?.duration_since(now).unwrap_or_default();
    Ok(Lookup::Value(Stored {
        bytes,
        stamp,
        age: now.duration_since(row.try_get(4)?).unwrap_or_default(),
        left: Some(left).filter(|left| *left < AS_GOOD_AS_NEVER),
        fixed: fixed.map(|end| end.duration_since(now).unwrap_or_default()),
        idle: idle.map(|idle| Duration::from_millis(idle.max(0) as u64)),
    }))
}

/// The token is the lease that it takes, for the span.
fn lease_rows<'a>(reads: &[&'a Read]) -> Vec<Asked<'a>> {
    let row = |read: &&'a Read| Asked {
        token: read.mode.token(),
        span: Some(LEASE),
        ..Asked::about(&read.entry)
    };
    reads.iter().map(row).collect()
}

impl Postgres {
    /// After the first, a statement that fails here fails only the reads that needed it.
    pub(super) async fn read(
        &self,
        client: &SqlConnection,
        reads: &[&Read],
    ) -> Reply<Vec<Reply<Lookup>>> {
        let at = |places: &[usize]| Vec::from_iter(places.iter().map(|nth| reads[*nth]));

        // A lock comes before its read, so that no other swap can come between.
        let locking = (0..reads.len()).filter(|nth| matches!(reads[*nth].mode, ReadMode::Lock(_)));
        let locking = Vec::from_iter(locking);
        let has_lock =
            self.take_leases(client, sql::LOCK_KEY, &at(&locking), |arrays| arrays).await;
        let mut found = vec![Ok(Lookup::Missing); reads.len()];
        for row in self.rows(client, reads).await? {
            let nth = row.try_get::<_, i64>(0)? as usize - 1;
            found[nth] = found_in(&row, reads[nth]);
        }
        for (place, nth) in locking.into_iter().enumerate() {
            match &has_lock {
                Ok(has_lock) if has_lock[place] => {}
                Ok(_) => found[nth] = Ok(Lookup::Busy),
                Err(fault) => found[nth] = Err(fault.clone()),
            }
        }

        let mut idling = Vec::new();
        let mut missing = Vec::new();
        for (nth, (found, read)) in found.iter().zip(reads).enumerate() {
            let is_idling = matches!(found, Ok(Lookup::Value(Stored { idle: Some(_), .. })));
            if is_idling && read.mode.restarts_idle_time() {
                idling.push(nth);
            } else if matches!((found, read.mode), (Ok(Lookup::Missing), ReadMode::Lease(_))) {
                missing.push(nth);
            }
        }
        if let Err(fault) = self.touch(client, &at(&idling)).await {
            for nth in idling {
                found[nth] = Err(fault.clone());
            }
        }
        let leased = self.lease(client, &at(&missing)).await;
        for (place, nth) in missing.into_iter().enumerate() {
            found[nth] = leased.as_ref().map(|all| all[place].clone()).map_err(Fault::clone);
        }
        Ok(found)
    }

    /// Runs a statement over `sql::ASKED` and `more`, and says which reads got their lease.
    async fn take_leases(
        &self,
        client: &SqlConnection,
        statement: &str,
        reads: &[&Read],
        more: impl FnOnce(Arrays<'_>) -> Arrays<'_>,
    ) -> Reply<Vec<bool>> {
        if reads.is_empty() {
            return Ok(Vec::new());
        }
        let rows = lease_rows(reads);
        let arrays = more(asked(&one_for_each_key(&rows)));
        done(&rows, &self.query(client, statement, &arrays.parameters()).await?)
    }

    /// Restarts their entries' idle time.
    async fn touch(&self, client: &SqlConnection, reads: &[&Read]) -> Reply<()> {
        if reads.is_empty() {
            return Ok(());
        }
        let rows = Vec::from_iter(reads.iter().map(|read| Asked::about(&read.entry)));
        let arrays = asked(&one_for_each_key(&rows));
        self.query(client, sql::TOUCH, &arrays.parameters()).await?;
        if rows.iter().any(|row| row.space.keep_for.is_some()) {
            self.index_tables.ready().await?;
            self.query(client, sql::indexes::PUT_OFF_REPORTS, &entries(&rows).parameters()).await?;
        }
        Ok(())
    }

    async fn lease(&self, client: &SqlConnection, reads: &[&Read]) -> Reply<Vec<Lookup>> {
        let mut position: i64 = 0;
        if reads.iter().any(|read| read.entry.space.is_tagged) {
            position =
                scalar(self.query(client, sql::LATEST, &[(&self.tag_log, Type::TEXT)]).await?)?;
        }
        let unwanted = Vec::from_iter(reads.iter().filter_map(|read| read.over));
        let granted =
            self.take_leases(client, sql::LEASE, reads, |it| it.and(Type::INT8_ARRAY, unwanted));
        let lookup =
            |granted| if granted { Lookup::Leased(position as LogPosition) } else { Lookup::Busy };
        Ok(granted.await?.into_iter().map(lookup).collect())
    }

    async fn rows(&self, client: &SqlConnection, reads: &[&Read]) -> Reply<Vec<Row>> {
        let columns = reads.iter().map(|read| {
            (&*read.entry.space.path, row_key(&read.entry.key), read.room(reads.len()) as i64)
        });
        let (spaces, keys, rooms): (Vec<_>, Vec<_>, Vec<_>) = columns.collect();
        let (statement, parameters): (_, [Parameter; 3]) =
            match (&spaces[..], &keys[..], &rooms[..]) {
                ([space], [key], [room]) => {
                    (sql::READ_ONE, [(space, Type::TEXT), (key, Type::BYTEA), (room, Type::INT8)])
                }
                _ => (
                    sql::READ_MANY,
                    [
                        (&spaces, Type::TEXT_ARRAY),
                        (&keys, Type::BYTEA_ARRAY),
                        (&rooms, Type::INT8_ARRAY),
                    ],
                ),
            };
        self.query(client, statement, &parameters).await
    }
}
