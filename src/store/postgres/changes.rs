//! Fills and changes. The entries of a round trip change in one commit.

use std::time::SystemTime;

use tokio::time::Instant;
use tokio_postgres::types::Type;

use super::arrays::{Arrays, Asked, asked, asked_in_order, done, lock_order, one_for_each_key};
use super::dialer::SqlConnection;
use super::indexed::Effect;
use super::sql;
use super::state::Postgres;
use crate::store::contract::{Announce, Delete, Expire, Fill, Hold, Put, Reach, Reply, Swap};

impl Postgres {
    pub(super) async fn fill(&self, client: &SqlConnection, fills: &[&Fill]) -> Reply<Vec<bool>> {
        let rows =
            Vec::from_iter(fills.iter().map(|fill| Asked::storing(&fill.entry, &fill.value)));
        let arrays = asked_in_order(&rows, &lock_order(&rows));
        let given = self.write(client, (sql::FILL, &arrays), &rows, Effect::Fills(fills)).await?;
        done(&rows, &given)
    }

    pub(super) async fn hold(&self, client: &SqlConnection, holds: &[&Hold]) -> Reply<()> {
        let rows = Vec::from_iter(holds.iter().map(|Hold { entry, lease, span }| Asked {
            token: *lease,
            span: Some(*span),
            ..Asked::about(entry)
        }));
        let arrays = asked_in_order(&rows, &lock_order(&rows));
        self.query(client, sql::HOLD, &arrays.parameters()).await.map(drop)
    }

    /// The statement is `SET` or `ADD`.
    pub(super) async fn put(
        &self,
        client: &SqlConnection,
        statement: &'static str,
        puts: &[&Put],
        deadline: SystemTime,
    ) -> Reply<Vec<bool>> {
        let rows = Vec::from_iter(puts.iter().map(|put| Asked::storing(&put.entry, &put.value)));
        let arrays = self.logged(&rows, &lock_order(&rows), |nth| &puts[nth].notice, deadline);
        self.change(client, statement, arrays, &rows, Effect::Stores).await
    }

    pub(super) async fn swap(
        &self,
        client: &SqlConnection,
        swaps: &[&Swap],
        deadline: SystemTime,
    ) -> Reply<Vec<bool>> {
        let rows = swaps.iter().map(|Swap { put, .. }| Asked::storing(&put.entry, &put.value));
        let rows = Vec::from_iter(rows);
        let order = lock_order(&rows);
        let arrays = self
            .logged(&rows, &order, |nth| &swaps[nth].put.notice, deadline)
            .column(Type::INT8_ARRAY, &order, |nth| swaps[*nth].over)
            .column(Type::BOOL_ARRAY, &order, |nth| swaps[*nth].keeps_limits);
        self.change(client, sql::SWAP, arrays, &rows, Effect::Stores).await
    }

    pub(super) async fn expire(
        &self,
        client: &SqlConnection,
        expires: &[&Expire],
        deadline: SystemTime,
    ) -> Reply<Vec<bool>> {
        let rows = Vec::from_iter(expires.iter().map(|Expire { entry, expiry, .. }| Asked {
            span: expiry.ttl,
            idle: expiry.idle,
            ..Asked::about(entry)
        }));
        let arrays = self.logged(&rows, &lock_order(&rows), |nth| &expires[nth].notice, deadline);
        self.change(client, sql::EXPIRE, arrays, &rows, Effect::Retimes).await
    }

    pub(super) async fn delete(
        &self,
        client: &SqlConnection,
        deletes: &[&Delete],
        deadline: SystemTime,
    ) -> Reply<Vec<bool>> {
        // A write that is to be undone may have met its deadline and still be committing, so that
        // a delete would not see its row. It holds the log's counter until then.
        if deletes.iter().any(|delete| delete.undo.is_some()) {
            let log = Arrays::default().and(Type::TEXT, &self.settings.prefix);
            self.transact(client, &[(sql::LOCK_LOG, &log)]).await?;
        }
        let sparing = deletes.iter().filter(|delete| delete.reach != Reach::All);
        let sparing = Vec::from_iter(sparing.map(|delete| Asked::about(&delete.entry)));
        self.end_leases(client, &sparing).await?;

        let now = Instant::now();
        let rows = Vec::from_iter(deletes.iter().map(|Delete { entry, reach, undo, .. }| Asked {
            token: undo.unwrap_or(0),
            span: reach.least_age(now),
            ..Asked::about(entry)
        }));
        let arrays = self.logged(&rows, &lock_order(&rows), |nth| &deletes[nth].notice, deadline);
        self.change(client, sql::DELETE, arrays, &rows, Effect::Removes).await
    }

    /// The first step of a repeat, which may spare these rows. It commits by itself, since a load
    /// that takes a lease later has begun after the invalidation.
    pub(super) async fn end_leases(&self, client: &SqlConnection, rows: &[Asked<'_>]) -> Reply<()> {
        if !rows.is_empty() {
            let arrays = asked(&one_for_each_key(rows));
            self.query(client, sql::END_LEASES, &arrays.parameters()).await?;
        }
        Ok(())
    }

    pub(super) async fn announce(
        &self,
        client: &SqlConnection,
        announcements: &[&Announce],
        deadline: SystemTime,
    ) -> Reply<()> {
        let notices = announcements.iter().map(|it| &it.notice[..]).collect();
        self.query(client, sql::ANNOUNCE, &self.announcing(notices, deadline).parameters()).await?;
        self.has_logged.notify_one();
        Ok(())
    }

    /// The parameters of `sql::ANNOUNCE`.
    pub(super) fn announcing<'a>(
        &'a self,
        notices: Vec<&'a [u8]>,
        deadline: SystemTime,
    ) -> Arrays<'a> {
        asked(&[])
            .and(Type::TIMESTAMPTZ, deadline)
            .and(Type::BYTEA_ARRAY, notices)
            .and(Type::TEXT, &self.settings.prefix)
    }

    /// The parameters of a statement that ends in `sql::LOG`.
    fn logged<'a>(
        &'a self,
        rows: &'a [Asked<'_>],
        order: &[usize],
        notice_of: impl Fn(usize) -> &'a Vec<u8>,
        deadline: SystemTime,
    ) -> Arrays<'a> {
        asked_in_order(rows, order)
            .and(Type::TIMESTAMPTZ, deadline)
            .column(Type::BYTEA_ARRAY, order, |nth| notice_of(*nth))
            .and(Type::TEXT, &self.settings.prefix)
    }

    async fn change(
        &self,
        client: &SqlConnection,
        statement: &'static str,
        arrays: Arrays<'_>,
        rows: &[Asked<'_>],
        effect: Effect<'_>,
    ) -> Reply<Vec<bool>> {
        let given = self.write(client, (statement, &arrays), rows, effect).await?;
        self.has_logged.notify_one();
        done(rows, &given)
    }
}
