//! What the client asks of Redis.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::connection::{Connection, TimedConnection};
use super::state::Redis;
use super::verbs::{EntryEdit, Verb};
use crate::store::contract::{
    Add, Announce, Answers, Backend, Batch, Create, Fault, Liveness, Outgoing, PROOF_LIFE,
    Priority, Reply, Session, Trouble, Width, within,
};

/// Round trips share one connection, so this bounds only what the server has to buffer.
const ROUND_TRIPS: usize = 8;
/// Servers and firewalls close a connection that is idle for long.
const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// How long the connection for large values stays open unused.
const LARGE_CONNECTION_LIFE: Duration = Duration::from_secs(10);

impl Redis {
    async fn answer(&self, on: &TimedConnection, batch: Batch<'_>) -> Reply<Answers> {
        Ok(match batch {
            Batch::Read(all) if all.iter().any(|read| read.entry.space.is_indexed()) => {
                all.answer_or_fail(self.read_indexed(on, &all).await?)
            }
            Batch::Read(all) => all.answer_or_fail(self.read(on, &all).await?),
            Batch::Fill(all) => {
                let edits = all.iter().map(|fill| EntryEdit::new(&fill.entry, Verb::Fill(fill)));
                all.answer_or_fail(self.change(on, edits.collect()).await?)
            }
            Batch::Hold(all) => all.answer_or_fail(self.hold(on, &all).await?),
            Batch::Set(all) => all.answer_or_fail(self.set(on, &all).await?),
            Batch::Add(all) => {
                let edits = all.iter().map(|Add(put)| EntryEdit::new(&put.entry, Verb::Add(put)));
                all.answer_or_fail(self.change(on, edits.collect()).await?)
            }
            Batch::Create(all) => {
                let edits =
                    all.iter().map(|Create(put)| EntryEdit::new(&put.entry, Verb::Create(put)));
                all.answer_or_fail(self.change(on, edits.collect()).await?)
            }
            Batch::Swap(all) => {
                let edits =
                    all.iter().map(|swap| EntryEdit::new(&swap.put.entry, Verb::Swap(swap)));
                all.answer_or_fail(self.change(on, edits.collect()).await?)
            }
            Batch::Increment(all) => all.answer_or_fail(self.increment(on, &all).await?),
            Batch::Expire(all) => {
                let edits = all.iter().map(|it| EntryEdit::new(&it.entry, Verb::Expire(it)));
                all.answer_or_fail(self.change(on, edits.collect()).await?)
            }
            Batch::Delete(all) => {
                let edits = all.iter().map(|it| EntryEdit::new(&it.entry, Verb::Delete(it)));
                all.answer_or_fail(self.change(on, edits.collect()).await?)
            }
            Batch::Clear(all) => all.answer(try_join_all(all.map(|it| self.clear(on, it))).await?),
            Batch::Purge(all) => all.answer_or_fail(self.purge(on, &all).await?),
            Batch::Conclude(all) => all.answer_or_fail(self.conclude(on, &all).await?),
            Batch::Announce(all) => {
                all.answer(try_join_all(all.map(|it| self.announce(on, it))).await?)
            }
            Batch::List(all) => all.answer(try_join_all(all.map(|it| self.list(on, it))).await?),
            Batch::Checkout(all) => {
                all.answer(try_join_all(all.map(|it| self.check_out(on, it))).await?)
            }
            Batch::Settle(all) => all.answer_or_fail(self.settle(on, &all).await?),
        })
    }

    /// A replica takes a message too, and passes it on to none of its primary's subscribers.
    async fn announce(&self, on: &TimedConnection, announce: &Announce) -> Reply<()> {
        let mut publish = redis::cmd("PUBLISH");
        publish.arg(&self.channel).arg(&announce.notice);
        let sent = self.publish_at_hub(&on.connection, publish);
        tokio::try_join!(biased; sent, self.check_primary(&on.connection)).map(drop)
    }
}

#[async_trait]
impl Backend for Redis {
    type Connection = Connection;

    const CAN_ADD: bool = true;

    fn width(&self) -> Width {
        Width { round_trips: ROUND_TRIPS, changes: ROUND_TRIPS - 1 }
    }

    fn liveness(&self) -> &Liveness {
        &self.liveness
    }

    async fn connection(&self, priority: Priority) -> Reply<Connection> {
        let kept = match priority {
            Priority::Normal => &self.calls,
            Priority::Urgent => &self.urgent,
        };
        kept.cell().get_or_try_init(|| Box::pin(self.open())).await.cloned()
    }

    async fn send(&self, connection: Connection, outgoing: Outgoing<'_>) -> Reply<Answers> {
        let Outgoing { batch, deadline, is_large } = outgoing;
        if !is_large {
            return self.answer(&TimedConnection { connection, deadline }, batch).await;
        }
        // Taken out, so that a timeout closes it and stops the transfer.
        let kept = self.large.lock().take();
        let calls = self.calls.cell();
        let connection = match kept {
            Some((connection, _)) => connection,
            None => Box::pin(self.open()).await?,
        };
        let large = TimedConnection { connection, deadline };
        let answers = self.answer(&large, batch).await?;
        let was_recycled = !Arc::ptr_eq(&calls, &self.calls.cell());
        *self.large.lock() = (!was_recycled).then(|| (large.connection, Instant::now()));
        Ok(answers)
    }

    fn recycle(&self) {
        self.calls.reset();
        self.large.lock().take();
        self.connector.hang_up_on_sentinels();
        // The address may point at another machine now.
        self.clocks.forget(&None);
    }

    /// A plain port waits for the rest of a TLS greeting, and a TLS port hangs up on a plain one.
    fn first_remedy(&self, fault: &Fault) -> Option<&'static str> {
        let has_hung_up = || {
            let cause = fault.error.to_string().to_lowercase();
            ["reset", "broken pipe", "end of file"].iter().any(|sign| cause.contains(sign))
        };
        match (fault.trouble, self.connector.endpoints.is_tls()) {
            (Trouble::Silent, true) => Some("if that port has no TLS, use redis://"),
            (Trouble::Unreachable, true) if has_hung_up() => {
                Some("if the server wants a certificate, give `client_certificate`")
            }
            (Trouble::Unreachable, false) if has_hung_up() => {
                Some("if that port needs TLS, use rediss://")
            }
            _ => None,
        }
    }

    async fn follow(&self, session: &mut Session<'_>) -> Reply<Infallible> {
        self.follow_channel(session).await
    }

    async fn upkeep(&self) {
        loop {
            sleep(IDLE_PAUSE).await;
            self.large.lock().take_if(|(_, used)| used.elapsed() > LARGE_CONNECTION_LIFE);
            if let Some(calls) = self.calls.cell().get()
                && let Err(fault) = within(PROOF_LIFE, self.check_primary(calls)).await
            {
                if fault.trouble == Trouble::NotPrimary {
                    self.liveness.strayed();
                } else if fault.trouble == Trouble::Unreachable {
                    self.recycle();
                }
            }
        }
    }
}
