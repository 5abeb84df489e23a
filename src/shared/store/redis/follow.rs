//! The feed of notices, over pub/sub on a connection of its own.
//!
//! Pub/sub has no replay and fails silently. So a heartbeat is published over the other
//! connection, and its arrival proves that the notices before it have arrived too.

use std::convert::Infallible;

use async_trait::async_trait;
use futures::StreamExt;
use redis::aio::PubSubStream;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Redis;
use crate::shared::store::backend::{Fault, Reply, new_token};
use crate::shared::store::link::within;
use crate::shared::store::server::{HEARTBEAT, PROOF_LIFE, Server, Session};
use crate::{Error, ErrorKind};

#[async_trait]
impl Server for Redis {
    async fn connect(&self) -> Reply<()> {
        let connection = self.connector.connect().await?;
        connection.clone().query::<()>(&redis::cmd("PING")).await?;
        *self.connection.lock() = Some(connection);
        Ok(())
    }

    async fn follow(&self, session: &mut Session<'_>) -> Result<Infallible, Error> {
        let (link, echo) = (session.link, format!("{}:{:x}", self.channel, new_token()));
        let mut messages = within(session.connect_limit, self.subscribe(&echo)).await?;
        let (beat, mut beats) = tokio::sync::mpsc::channel(1);
        let listen = async {
            while let Some(message) = messages.next().await {
                match message.get_channel_name() == echo {
                    true => _ = beat.try_send(()),
                    false => link.feed.deliver(message.get_payload_bytes()),
                }
                tokio::task::coop::consume_budget().await;
            }
            Err(Error::new(ErrorKind::Store, "Redis closed the invalidation feed"))
        };
        let prove = async {
            loop {
                let asked = Instant::now();
                link.call(self.publish(&echo, b"")).await?;
                let silence =
                    |_| Error::new(ErrorKind::Store, "Redis does not deliver invalidations");
                timeout_at(asked + PROOF_LIFE, beats.recv()).await.map_err(silence)?;
                session.prove(asked);
                sleep_until(asked + HEARTBEAT).await;
            }
        };
        tokio::select! {
            ended = listen => ended,
            ended = prove => ended,
        }
    }
}

impl Redis {
    async fn subscribe(&self, echo: &str) -> Reply<PubSubStream> {
        // Every node of a cluster hears every message.
        let primary =
            fastrand::choice(self.connector.primaries(self.connection()?).await?).flatten();
        let mut subscriber = self.connector.client_of(primary)?.get_async_pubsub().await?;
        for channel in [&self.channel, echo] {
            let refusal = |cause| {
                Fault::new(
                    &format!("cannot subscribe to the Redis channel {channel}"),
                    cause,
                    false,
                )
            };
            subscriber.subscribe(channel).await.map_err(refusal)?;
        }
        Ok(subscriber.into_on_message())
    }
}
