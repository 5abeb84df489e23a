//! What the client asks of PostgreSQL.

use std::convert::Infallible;
use std::sync::atomic::Ordering::SeqCst;
use std::time::SystemTime;

use async_trait::async_trait;
use futures::future::try_join_all;
use scopeguard::{ScopeGuard, guard};

use super::dialer::SqlConnection;
use super::sql;
use super::state::{Pooled, Postgres, UPKEEP_LIMIT, busy};
use crate::store::contract::{
    Answers, Backend, Batch, Liveness, Outgoing, Priority, Reply, Session, Trouble, Width, within,
};

/// Changes commit in turn. With two round trips, one does its work while the other commits.
const CHANGES_AT_ONCE: usize = 2;

impl Postgres {
    /// The deadline is on the server's clock.
    async fn answer(
        &self,
        on: &SqlConnection,
        batch: &Batch<'_>,
        deadline: SystemTime,
    ) -> Reply<Answers> {
        Ok(match batch {
            Batch::Read(all) => all.answer_or_fail(self.read(on, all).await?),
            Batch::Fill(all) => all.answer(self.fill(on, all).await?),
            Batch::Hold(all) => all.answer_each(self.hold(on, all).await?),
            Batch::Set(all) => {
                self.put(on, sql::SET, &all.map(|set| &set.0), deadline).await?;
                all.answer_each(())
            }
            Batch::Add(all) => {
                all.answer(self.put(on, sql::ADD, &all.map(|add| &add.0), deadline).await?)
            }
            // Nothing here is sent twice, and of two that create a key, either may win.
            Batch::Create(all) => {
                all.answer(self.put(on, sql::ADD, &all.map(|create| &create.0), deadline).await?)
            }
            Batch::Swap(all) => all.answer(self.swap(on, all, deadline).await?),
            Batch::Increment(all) => all.answer_each(None),
            Batch::Expire(all) => all.answer(self.expire(on, all, deadline).await?),
            Batch::Delete(all) => all.answer(self.delete(on, all, deadline).await?),
            Batch::Clear(all) => {
                all.answer(try_join_all(all.map(|clear| self.clear(on, clear, deadline))).await?)
            }
            Batch::Purge(all) => all.answer(self.purge(on, all, deadline).await?),
            Batch::Conclude(all) => {
                self.conclude(on, all, deadline).await?;
                all.answer_each(true)
            }
            Batch::Announce(all) => all.answer_each(self.announce(on, all, deadline).await?),
            Batch::List(all) => all.answer(try_join_all(all.map(|it| self.list(on, it))).await?),
            Batch::Checkout(all) => {
                all.answer(try_join_all(all.map(|it| self.check_out(on, it))).await?)
            }
            Batch::Settle(all) => all.answer_each(self.settle(on, all).await?),
        })
    }

    /// If the server refuses a batch that is on time, its clock is ahead of what this node knew.
    /// The refusal has rolled the change back, so it can be sent again.
    async fn answer_by_deadline(
        &self,
        on: &SqlConnection,
        outgoing: &Outgoing<'_>,
    ) -> Reply<Answers> {
        let Outgoing { batch, deadline, .. } = outgoing;
        let known = *self.clock.lock();
        let earliest = known.map_or(SystemTime::UNIX_EPOCH, |reading| reading.at(*deadline));
        match self.answer(on, batch, earliest).await {
            Err(fault) if fault.trouble == Trouble::PastDeadline => {}
            answers => return answers,
        }
        let reading = self.note_time(&on.query_typed_one(sql::NOW, &[]).await?, 0)?;
        self.answer(on, batch, reading.at(*deadline)).await
    }
}

#[async_trait]
impl Backend for Postgres {
    type Connection = Pooled;

    /// One connection is left for leases and the sweeper, and one of the rest for reads.
    fn width(&self) -> Width {
        let round_trips = (self.settings.pool_size - 1).max(1);
        Width { round_trips, changes: (round_trips - 1).clamp(1, CHANGES_AT_ONCE) }
    }

    fn liveness(&self) -> &Liveness {
        &self.liveness
    }

    async fn connection(&self, _: Priority) -> Reply<Pooled> {
        self.pooled().await
    }

    async fn send(&self, on: Pooled, outgoing: Outgoing<'_>) -> Reply<Answers> {
        let client = busy(on);
        let unless_answered = guard((), |()| self.may_be_blocked.notify_one());
        let answers = self.answer_by_deadline(&client, &outgoing).await;
        if answers.is_ok() {
            ScopeGuard::into_inner(unless_answered);
        }
        drop(ScopeGuard::into_inner(client));
        answers
    }

    fn recycle(&self) {
        self.empty_pool();
    }

    async fn prepare(&self) -> Reply<()> {
        let ensure = async { self.schema.ensure(&*self.pooled().await?).await };
        self.is_cockroach.store(within(UPKEEP_LIMIT, ensure).await?, SeqCst);
        Ok(())
    }

    async fn follow(&self, session: &mut Session<'_>) -> Reply<Infallible> {
        self.follow_log(session).await
    }

    async fn upkeep(&self) {
        tokio::join!(
            self.sweep_for_ever(),
            self.create_index_tables_when_wanted(),
            self.rescue_when_blocked()
        );
    }

    /// The listener may not have told other nodes of the last changes yet.
    async fn finish(&self) {
        if !self.is_cockroach.load(SeqCst) && self.pool.status().available > 0 {
            _ = self.chore(sql::NOTIFY, &self.bell()).await;
        }
    }
}
