//! Work that no call's timeout limits: sweeping, and creating the tables for tags and reports.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use deadpool::managed::Manager;
use scopeguard::ScopeGuard;
use tokio::time::sleep;
use tokio_postgres::types::Type;

use super::arrays::{Parameter, scalar};
use super::sql::{self, indexes::SWEEP_TAGS};
use super::state::{Postgres, UPKEEP_LIMIT, busy};
use crate::store::contract::{Reply, within};

const SWEEP_PAUSE: Duration = Duration::from_secs(5);
/// Its name among the floors. No table has this path.
const TAGS_SWEEP: &str = "tags";
/// A failure to create the tables answers calls for this long.
const FAILURE_LIFE: Duration = Duration::from_secs(1);

impl Postgres {
    /// It has a connection of its own, since the calls that wait hold the pool's.
    pub(super) async fn create_index_tables_when_wanted(&self) {
        loop {
            self.index_tables.wanted.notified().await;
            let ensure = async {
                let client = self.pool.manager().create().await?;
                self.schema.ensure_indexes(&client, self.is_cockroach.load(SeqCst)).await
            };
            self.index_tables.outcome.send_replace(Some(within(UPKEEP_LIMIT, ensure).await));
            if self.index_tables.are_ready() {
                return;
            }
            sleep(FAILURE_LIFE).await;
            self.index_tables.outcome.send_replace(None);
        }
    }

    /// CockroachDB expires rows itself, but cannot judge those of tags.
    pub(super) async fn sweep_for_ever(&self) {
        loop {
            self.liveness.up().await;
            let has_indexes = self.index_tables.are_ready();
            let swept = sql::SWEPT.into_iter().chain(has_indexes.then_some(sql::SWEPT_REPORTS));
            let swept = Vec::from_iter(swept.filter(|_| !self.is_cockroach.load(SeqCst)));
            for table in swept {
                _ = self.sweep(&[&sql::sweep(table)], &[]).await;
            }
            let (floor, began) = (self.floors.get(TAGS_SWEEP), self.server_time());
            if has_indexes && self.sweep(&SWEEP_TAGS, &[(&floor, Type::TIMESTAMPTZ)]).await.is_ok()
            {
                self.floors.raise(TAGS_SWEEP, floor, began);
            }
            sleep(SWEEP_PAUSE).await;
        }
    }

    /// The statements are repeated until none has more to do.
    async fn sweep(&self, statements: &[&str], parameters: &[Parameter<'_>]) -> Reply<()> {
        let mut has_more = true;
        while std::mem::take(&mut has_more) {
            for statement in statements {
                has_more |= self.chore(statement, parameters).await?;
            }
        }
        Ok(())
    }

    /// Runs a statement that no caller waits for, and gives its first value.
    pub(super) async fn chore(&self, statement: &str, parameters: &[Parameter<'_>]) -> Reply<bool> {
        let chore = async {
            let client = busy(self.pooled().await?);
            let rows = self.query(&client, statement, parameters).await;
            drop(ScopeGuard::into_inner(client));
            scalar(rows?)
        };
        within(UPKEEP_LIMIT, chore).await
    }
}
