//! Runs a Lua script over the keys of a round trip.

use std::sync::atomic::Ordering::Relaxed;

use futures::future::join_all;
use redis::{Cmd, FromRedisValue, RedisResult, ToRedisArgs};
use tokio::time::{Instant, timeout_at};

use super::Redis;
use super::connection::Connection;
use crate::shared::store::server::{Fault, Reply, Trouble};

pub(super) struct Script {
    source: String,
    hash: String,
}

impl Script {
    pub(super) fn new(parts: &[&str]) -> Self {
        let source = [include_str!("lua/record.lua"), &parts.concat()].concat();
        Self { hash: redis::Script::new(&source).get_hash().into(), source }
    }

    /// A server that lacks the script gets its source with the call. `SCRIPT LOAD` goes to all of a
    /// cluster's nodes and waits for each, so it is only for a user who may not `EVAL`.
    async fn run<T: FromRedisValue>(
        &self,
        on: &Connection,
        with_arguments: impl Fn(&mut Cmd),
    ) -> RedisResult<T> {
        let eval = async |verb: &str, script: &str| {
            let mut command = redis::cmd(verb);
            with_arguments(command.arg(script));
            on.send(&command).await
        };
        match eval("EVALSHA", &self.hash).await {
            Err(cause) if cause.code() == Some("NOSCRIPT") => {}
            reply => return reply,
        }
        match eval("EVAL", &self.source).await {
            Err(cause)
                if cause.code() == Some("NOPERM") && cause.to_string().contains("'eval'") => {}
            reply => return reply,
        }
        on.send::<()>(redis::cmd("SCRIPT").arg("LOAD").arg(&self.source)).await?;
        eval("EVALSHA", &self.hash).await
    }
}

/// A script's work for some keys of one slot.
pub(super) trait Step {
    const KEYS: usize = 1;

    fn add_keys(&self, command: &mut Cmd);
    fn add_arguments(&self, command: &mut Cmd);
}

impl Redis {
    /// Gives the script's reply for each step. Its `first` argument comes before the steps' own.
    pub(super) async fn run_script<S: Step, T: FromRedisValue>(
        &self,
        on: &Connection,
        script: &Script,
        first: impl ToRedisArgs,
        steps: &[S],
    ) -> Reply<Vec<Reply<T>>> {
        let add = |steps: &[S], command: &mut Cmd| {
            command.arg(steps.len() * S::KEYS);
            steps.iter().for_each(|step| step.add_keys(command));
            command.arg(&first);
            steps.iter().for_each(|step| step.add_arguments(command));
        };
        if steps.is_empty() {
            return Ok(Vec::new());
        }
        if matches!(on, Connection::Single(_)) && !self.has_slots.load(Relaxed) {
            match script.run::<Vec<T>>(on, |command| add(steps, command)).await {
                Err(cause) if cause.code() == Some("CROSSSLOT") => {
                    self.has_slots.store(true, Relaxed)
                }
                replies => {
                    return Ok(replies.map_err(|it| on.fault(it))?.into_iter().map(Ok).collect());
                }
            }
        }
        // A cluster's scripts must keep to one slot. A shard that hangs fails only its own keys.
        let (add, limit) = (&add, self.connector.timeout);
        let deadline = Instant::now() + limit.mul_f64(0.9);
        let run = |step| async move {
            let reply = timeout_at(deadline, script.run(on, |command| add(step, command))).await;
            let (reply,) =
                reply.map_err(|_| Fault::late(Trouble::Slow, limit))?.map_err(|it| on.fault(it))?;
            Ok(reply)
        };
        let replies: Vec<Reply<T>> = join_all(Vec::from_iter(steps.chunks(1).map(run))).await;
        if replies.iter().all(|reply| matches!(reply, Err(Fault { trouble: Trouble::Slow, .. }))) {
            // The round trip's own timeout then finds out whether this is an outage.
            std::future::pending::<()>().await;
        }
        Ok(replies)
    }

    /// Gives each group's replies, or its first fault.
    pub(super) async fn run_groups<S: Step, T: FromRedisValue>(
        &self,
        on: &Connection,
        script: &Script,
        first: impl ToRedisArgs,
        groups: Vec<Vec<S>>,
    ) -> Reply<Vec<Reply<Vec<T>>>> {
        let sizes = Vec::from_iter(groups.iter().map(Vec::len));
        let steps = Vec::from_iter(groups.into_iter().flatten());
        let mut replies = self.run_script(on, script, first, &steps).await?.into_iter();
        let group = |size| Vec::from_iter(replies.by_ref().take(size)).into_iter().collect();
        Ok(sizes.into_iter().map(group).collect())
    }
}
