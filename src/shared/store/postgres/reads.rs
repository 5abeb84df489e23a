//! Reads: one statement finds the rows, and others restart idle time and take leases.

use std::time::{Duration, SystemTime};

use deadpool_postgres::ClientWrapper;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::arrays::{Arrays, asked, done, row_key, sorted};
use super::indexed::rows_of;
use super::{Parameter, Postgres, scalar, sql};
use crate::shared::store::request::{Access, Read, Request, Token};
use crate::shared::store::response::{Response, Stored};
use crate::shared::store::server::{Fault, Reply};

/// Further off than any real deadline.
const AS_GOOD_AS_NEVER: Duration = Duration::from_secs(1_000 * 365 * 24 * 3_600);

/// What a live row holds for this read.
fn found_in(row: &Row, read: &Read) -> Reply<Response> {
    let (now, stamp): (SystemTime, Token) = (row.try_get(8)?, row.try_get(3)?);
    let Some(size) = row.try_get::<_, Option<i64>>(2)?.filter(|_| read.over != Some(stamp)) else {
        let is_leased = row.try_get::<_, Option<SystemTime>>(7)?.is_some_and(|until| now < until);
        let is_busy = is_leased && matches!(read.access, Access::Lease(_));
        return Ok(if is_busy { Response::Busy } else { Response::Missing });
    };
    let Some(bytes) = row.try_get(1)? else { return Ok(Response::Again(size as usize)) };
    let fixed: Option<SystemTime> = row.try_get(9)?;
    let idle = row.try_get::<_, Option<i64>>(6)?;
    let left = row.try_get::<_, SystemTime>(5)?.duration_since(now).unwrap_or_default();
    Ok(Response::Value(Stored {
        bytes,
        stamp,
        age: now.duration_since(row.try_get(4)?).unwrap_or_default(),
        left: Some(left).filter(|left| *left < AS_GOOD_AS_NEVER),
        fixed: fixed.map(|end| end.duration_since(now).unwrap_or_default()),
        idle: idle.map(|idle| Duration::from_millis(idle.max(0) as u64)),
    }))
}

impl Postgres {
    pub(super) async fn read(
        &self,
        client: &ClientWrapper,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        let reads = Vec::from_iter(trip.iter().filter_map(|request| request.action.as_read()));
        let mut found = vec![Ok(Response::Missing); reads.len()];
        let requests = |some: &[usize]| Vec::from_iter(some.iter().map(|nth| trip[*nth]));
        let turns = (0..reads.len()).filter(|nth| matches!(reads[*nth].access, Access::Turn(_)));
        let turns = Vec::from_iter(turns);
        let has_turn = self.apply(client, sql::TURN, &requests(&turns), |arrays| arrays).await;
        for row in self.rows(client, trip, &reads).await? {
            let nth = row.try_get::<_, i64>(0)? as usize - 1;
            found[nth] = found_in(&row, reads[nth]);
        }
        // A statement that fails here fails only the reads that needed it.
        for (place, nth) in turns.into_iter().enumerate() {
            match &has_turn {
                Ok(has_turn) if has_turn[place] => {}
                Ok(_) => found[nth] = Ok(Response::Busy),
                Err(fault) => found[nth] = Err(fault.clone()),
            }
        }
        let (mut idling, mut missing) = (Vec::new(), Vec::new());
        for (nth, (found, read)) in found.iter().zip(&reads).enumerate() {
            match (found, read.access) {
                (_, Access::Peek | Access::Turn(_)) => {}
                (Ok(Response::Value(Stored { idle: Some(_), .. })), _) => idling.push(nth),
                (Ok(Response::Missing), Access::Lease(_)) => missing.push(nth),
                _ => {}
            }
        }
        if let Err(fault) = self.touch(client, &requests(&idling)).await {
            idling.into_iter().for_each(|nth| found[nth] = Err(fault.clone()));
        }
        let leased = self.lease(client, &requests(&missing)).await;
        for (place, nth) in missing.into_iter().enumerate() {
            found[nth] = leased.as_ref().map(|all| all[place].clone()).map_err(Fault::clone);
        }
        Ok(found)
    }

    /// Runs a statement over `sql::ASKED` and `more`, and says for which requests it gave a row.
    async fn apply(
        &self,
        client: &ClientWrapper,
        statement: &str,
        requests: &[&Request],
        more: impl FnOnce(Arrays<'_>) -> Arrays<'_>,
    ) -> Reply<Vec<bool>> {
        if requests.is_empty() {
            return Ok(Vec::new());
        }
        let arrays = more(asked(&sorted(requests)));
        done(requests, &self.query(client, statement, &arrays.parameters()).await?)
    }

    async fn touch(&self, client: &ClientWrapper, requests: &[&Request]) -> Reply<()> {
        self.apply(client, sql::TOUCH, requests, |arrays| arrays).await?;
        if requests.iter().any(|request| request.space.keep_for.is_some()) {
            self.indexes.ready().await?;
            let rows = rows_of(requests);
            self.query(client, sql::indexes::PUT_OFF_REPORTS, &rows.parameters()).await?;
        }
        Ok(())
    }

    async fn lease(&self, client: &ClientWrapper, requests: &[&Request]) -> Reply<Vec<Response>> {
        let mut mark: i64 = 0;
        if requests.iter().any(|request| request.space.is_tagged) {
            mark = scalar(self.query(client, sql::LATEST, &[(&self.tag_log, Type::TEXT)]).await?)?;
        }
        let unwanted = Vec::from_iter(requests.iter().filter_map(|it| it.action.as_read()?.over));
        let granted =
            self.apply(client, sql::LEASE, requests, |it| it.and(Type::INT8_ARRAY, unwanted));
        let response =
            |granted| if granted { Response::Granted(mark as _) } else { Response::Busy };
        Ok(granted.await?.into_iter().map(response).collect())
    }

    async fn rows(
        &self,
        client: &ClientWrapper,
        trip: &[&Request],
        reads: &[&Read],
    ) -> Reply<Vec<Row>> {
        let columns = trip.iter().zip(reads).map(|(request, read)| {
            (&*request.space.path, row_key(&request.key), read.room(trip.len()) as i64)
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
