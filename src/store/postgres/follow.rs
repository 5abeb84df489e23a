//! The feed of notices.
//!
//! Every node reads the same numbered log, so a gap always shows. Where `LISTEN` works, a
//! notification says when to read, and elsewhere the log is polled.
//!
//! The notification is sent after the commit, on another connection, because `NOTIFY` takes a lock
//! that the whole server shares. Rows stay in the log for 60 s, and storing a loaded value writes
//! none.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use deadpool::managed::Manager;
use futures::future::OptionFuture;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::types::Type;
use tokio_postgres::{AsyncMessage, Client};

use super::arrays::{Parameter, scalar};
use super::dialer::SqlConnection;
use super::sql;
use super::state::{Postgres, UPKEEP_LIMIT};
use crate::store::contract::{
    Deliver, Fault, HEARTBEAT, PROOF_LIFE, Reply, Session, Trouble, new_token, within,
};

const POLL_PAUSE: Duration = Duration::from_millis(50);
/// Notifications take a lock that the whole server shares, so a node sends few.
const NOTIFY_PAUSE: Duration = Duration::from_millis(1);
const CHANNEL: &str = "ebbcache";

impl Postgres {
    pub(super) async fn follow_log(&self, session: &mut Session<'_>) -> Reply<Infallible> {
        // Its own, so that it never queues behind callers, and new each time: the address may
        // point at another server by now.
        let open = self.pool.manager().create();
        let log = within(session.connect_limit, open).await?;
        let hears = AtomicBool::new(false);
        let listen = async {
            while !self.is_cockroach.load(SeqCst) {
                // The log is the truth, so a broken listener only means polling for a while.
                let Err(Fault { trouble, .. }) = self.listen(&log, &hears).await;
                hears.store(false, SeqCst);
                self.liveness.probe.notify_one();
                sleep(HEARTBEAT * if trouble == Trouble::Denied { 10 } else { 1 }).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            ended = self.read_log(&log, session, &hears) => ended,
            never = listen => never,
        }
    }

    async fn read_log(
        &self,
        log: &SqlConnection,
        session: &mut Session<'_>,
        hears: &AtomicBool,
    ) -> Reply<Infallible> {
        let prefix: [Parameter; 1] = [(&self.settings.prefix, Type::TEXT)];
        let latest = self.query(log, sql::LATEST, &prefix);
        let mut seen = scalar(within(session.connect_limit, latest).await?)?;
        let mut proved: Option<Instant> = None;
        loop {
            let asked = Instant::now();
            if !self.deliver_notices(log, session.deliver, &mut seen).await? {
                continue;
            }
            // Telling every table costs more than a poll does.
            if proved.is_none_or(|last| asked - last >= HEARTBEAT / 2) {
                (session.prove)(asked)?;
                proved = Some(asked);
            }
            self.liveness.caught_up_to(asked);
            let pause = if hears.load(SeqCst) { HEARTBEAT } else { POLL_PAUSE };
            _ = timeout(pause, self.liveness.probe.notified()).await;
        }
    }

    /// Says whether it has reached the end of the log.
    async fn deliver_notices(
        &self,
        log: &SqlConnection,
        deliver: Deliver<'_>,
        seen: &mut i64,
    ) -> Reply<bool> {
        let after = *seen;
        let mut latest = 0;
        let parameters: &[Parameter] = &[(&self.settings.prefix, Type::TEXT), (&after, Type::INT8)];
        let rows = within(PROOF_LIFE, self.query(log, sql::NOTICES, parameters)).await?;
        self.liveness.heard();
        if let Some(first) = rows.first() {
            if first.try_get(0)? {
                return Err(Fault::not_primary());
            }
            self.note_time(first, 1)?;
            latest = first.try_get(2)?;
        }
        for row in &rows {
            let number: Option<i64> = row.try_get(3)?;
            let notice: Option<&[u8]> = row.try_get(4)?;
            let Some(notice) = notice.filter(|_| number == Some(*seen + 1)) else { break };
            OptionFuture::from(deliver(notice)).await;
            *seen += 1;
        }
        if *seen == after && latest != after {
            return Err(Fault::new(
                Trouble::Refused,
                "invalidations were lost",
                "their log has a gap",
            ));
        }
        Ok(*seen == latest)
    }

    /// The parameters of `sql::NOTIFY` that make this prefix's nodes read the log.
    pub(super) fn bell(&self) -> [Parameter<'_>; 2] {
        [(&CHANNEL, Type::TEXT), (&self.settings.prefix, Type::TEXT)]
    }

    /// Hears other nodes' notifications and sends this node's, which so delay no write.
    ///
    /// Behind a pooler, `LISTEN` would stay on a session that is not ours, and hear nothing. So it
    /// only sends there.
    async fn listen(&self, log: &SqlConnection, hears: &AtomicBool) -> Reply<Infallible> {
        let (client, mut connection) = within(UPKEEP_LIMIT, self.pool.manager().dial()).await?;
        let echo = format!("{CHANNEL}_{:x}", new_token());
        let echoed = Notify::new();
        let receive = async {
            while let Some(message) = std::future::poll_fn(|cx| connection.poll_message(cx)).await {
                let AsyncMessage::Notification(heard) = message? else { continue };
                if heard.channel() == echo {
                    echoed.notify_one();
                } else if heard.payload() == self.settings.prefix {
                    self.liveness.probe.notify_one();
                }
            }
            Err(Fault::new(Trouble::Unreachable, "cannot reach the SQL database", "it hung up"))
        };
        let hear = async {
            let listen = format!("LISTEN {CHANNEL}");
            client.batch_execute(&listen).await?;
            self.has_sessions.store(true, SeqCst);
            hears.store(true, SeqCst);
            self.liveness.probe.notify_one();
            // Listening again changes nothing, and shows that the connection lives.
            loop {
                sleep(4 * HEARTBEAT).await;
                within(4 * HEARTBEAT, async { Ok(client.batch_execute(&listen).await?) }).await?;
            }
        };
        let tell = async {
            loop {
                self.has_logged.notified().await;
                client.query_typed(sql::NOTIFY, &self.bell()).await?;
                sleep(NOTIFY_PAUSE).await;
            }
        };
        let work = async {
            // Nothing else is sent meanwhile. A pooler would lend it a session for that, which
            // could be the one with the echo.
            if !within(UPKEEP_LIMIT, self.hears_echo(&client, log, &echo, &echoed)).await? {
                return tell.await;
            }
            tokio::select! {
                ended = hear => ended,
                ended = tell => ended,
            }
        };
        tokio::select! {
            ended = receive => ended,
            ended = work => ended,
        }
    }

    /// Whether the client is direct, and hears what is sent over another connection.
    async fn hears_echo(
        &self,
        client: &Client,
        log: &SqlConnection,
        echo: &str,
        echoed: &Notify,
    ) -> Reply<bool> {
        if !self.pool.manager().greet(client).await?.is_direct {
            return Ok(false);
        }
        client.batch_execute(&format!("LISTEN {echo}")).await?;
        log.query_typed(sql::NOTIFY, &[(&echo, Type::TEXT), (&"", Type::TEXT)]).await?;
        Ok(timeout(PROOF_LIFE, echoed.notified()).await.is_ok())
    }
}
