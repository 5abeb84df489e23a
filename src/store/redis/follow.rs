//! The feed of notices, over pub/sub on a connection of its own.
//!
//! Pub/sub has no replay and fails silently. So a heartbeat is published over another connection,
//! and its arrival proves that the notices before it have arrived too. A replica would pass it on
//! as well, so each heartbeat also checks that the server takes writes, and reads its clock.

use std::convert::Infallible;
use std::sync::atomic::Ordering::SeqCst;

use futures::StreamExt;
use futures::future::{OptionFuture, try_join_all, try_join3};
use redis::aio::PubSubStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::clocks::reading;
use super::connection::Connection;
use super::endpoints::Primary;
use super::node_connection::Address;
use super::state::Redis;
use crate::store::contract::{
    Backend, Fault, HEARTBEAT, PROOF_LIFE, Priority, Reply, Session, Trouble, new_token, within,
};

impl Redis {
    pub(super) async fn follow_channel(&self, session: &mut Session<'_>) -> Reply<Infallible> {
        // The next attempt must find out where the address points by then.
        self.urgent.reset();
        let _close = scopeguard::guard((), |()| self.urgent.reset());
        self.clocks.forget_all();
        let deliver = session.deliver;
        let echo = format!("{}:{:x}", self.channel, new_token());
        let open = async {
            let urgent = self.connection(Priority::Urgent).await?;
            let sentinels = self.connector.sentinels.as_ref();
            let following = sentinels.map(|it| it.until_failover(&self.connector.endpoints));
            let (elected, failover) = following.unzip();
            let primaries = urgent.primaries().await?;
            let hub = match &urgent {
                Connection::Cluster(cluster) => Some(self.find_hub(cluster.clone()).await?),
                Connection::Single(_) => None,
            };
            let (hub, hub_moved) = hub.unzip();
            let messages = self.subscribe(hub.or(elected.flatten()), &echo).await?;
            Ok((messages, urgent, primaries, failover, hub_moved))
        };
        let (mut messages, urgent, primaries, failover, hub_moved) =
            within(session.connect_limit, open).await?;
        let (beat, mut beats) = mpsc::unbounded_channel();
        let listen = async {
            while let Some(message) = messages.next().await {
                match message.get_channel_name() == echo {
                    true => _ = beat.send(()),
                    false => _ = OptionFuture::from(deliver(message.get_payload_bytes())).await,
                }
                tokio::task::coop::consume_budget().await;
            }
            Err(Fault::new(Trouble::Unreachable, "cannot reach Redis", "it closed the feed"))
        };
        let prove = async {
            // First through every primary, and then through each in turn. One that has died may
            // have taken notices with it.
            let mut turns = primaries.chunks(1).cycle();
            let mut all = primaries.clone();
            let mut listed = Instant::now();
            let mut is_first = true;
            loop {
                // Only the messages from one primary keep their order, so catching up takes all.
                let is_awaited = self.liveness.is_awaited.swap(false, SeqCst);
                if is_awaited && listed.elapsed() > HEARTBEAT {
                    all = within(PROOF_LIFE, urgent.primaries()).await?;
                    listed = Instant::now();
                }
                let is_through_all = std::mem::take(&mut is_first) || is_awaited;
                let senders = if is_through_all { &all } else { turns.next().unwrap_or_default() };
                let asked = Instant::now();
                within(PROOF_LIFE, self.beat(&urgent, senders, &echo)).await?;
                for _ in senders {
                    timeout_at(asked + PROOF_LIFE, beats.recv()).await.map_err(|_| {
                        Fault::new(
                            Trouble::Silent,
                            "Redis does not deliver invalidations",
                            "no echo",
                        )
                    })?;
                }
                (session.prove)(asked)?;
                if is_through_all {
                    self.liveness.caught_up_to(asked);
                }
                _ = timeout_at(asked + HEARTBEAT, self.liveness.probe.notified()).await;
            }
        };
        tokio::select! {
            ended = listen => ended,
            ended = prove => ended,
            Some(fault) = OptionFuture::from(failover) => Err(fault),
            Some(fault) = OptionFuture::from(hub_moved) => Err(fault),
        }
    }

    async fn beat(&self, urgent: &Connection, senders: &[Primary], echo: &str) -> Reply<()> {
        let mut publish = redis::cmd("PUBLISH");
        publish.arg(echo).arg("");
        let sends = senders.iter().map(|primary| urgent.query_at::<()>(primary, &publish));
        let clocks = senders.iter().map(|primary| self.read_clock(urgent, primary));
        try_join3(self.check_primary(urgent), try_join_all(sends), try_join_all(clocks)).await?;
        self.liveness.heard();
        Ok(())
    }

    async fn read_clock(&self, urgent: &Connection, primary: &Primary) -> Reply<()> {
        let time = urgent.query_at(primary, &redis::cmd("TIME")).await?;
        self.clocks.note(primary.clone(), reading(time));
        Ok(())
    }

    async fn subscribe(&self, address: Option<Address>, echo: &str) -> Reply<PubSubStream> {
        let mut subscriber = self.connector.endpoints.subscriber(address).await?;
        for channel in [&self.channel, echo] {
            let what = format!("cannot subscribe to the channel {channel}");
            let refusal = |cause| Fault::new(Trouble::Refused, &what, Fault::from(cause).error);
            subscriber.subscribe(channel).await.map_err(refusal)?;
        }
        Ok(subscriber.into_on_message())
    }
}
