//! Runs a Lua script over the keys of a round trip.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, RedisWrite, ToRedisArgs};
use tokio::time::{Instant, timeout_at};

use super::clocks::reading;
use super::connection::{Connection, LATE, TimedConnection};
use super::names::Naming;
use super::state::Redis;
use crate::store::contract::{ClockReading, Fault, Reply, Trouble, millis};

/// A server does nothing else while a script runs, and this many steps take a few milliseconds.
const STEPS_PER_SCRIPT: usize = 128;

/// Milliseconds, or an empty string for none.
pub(super) struct Span(pub(super) Option<Duration>);

impl ToRedisArgs for Span {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        match self.0 {
            Some(span) => millis(span).write_redis_args(out),
            None => out.write_arg(b""),
        }
    }
}

pub(super) struct Script {
    source: String,
    hash: String,
}

impl Script {
    pub(super) fn new(parts: &[&str]) -> Self {
        let source = [include_str!("lua/record.lua"), &parts.concat()].concat();
        Self { hash: redis::Script::new(&source).get_hash().into(), source }
    }

    /// A server that lacks the script gets its source with the call. `SCRIPT LOAD` would go to all
    /// of a cluster's nodes, and wait for each.
    async fn run<T: FromRedisValue>(
        &self,
        on: &Connection,
        add_arguments: impl Fn(&mut Cmd),
        deadline: SystemTime,
    ) -> RedisResult<T> {
        let since_1970 = deadline.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let command = |verb: &str, script: &str| {
            let mut command = redis::cmd(verb);
            add_arguments(command.arg(script));
            command.arg(since_1970.as_micros() as u64);
            command
        };
        match on.send(&command("EVALSHA", &self.hash)).await {
            Err(cause) if cause.code() == Some("NOSCRIPT") => {
                on.send(&command("EVAL", &self.source)).await
            }
            reply => reply,
        }
    }
}

/// The server's time, if a script has refused to run past its deadline.
fn time_of_refusal(cause: &RedisError) -> Option<ClockReading> {
    let mut words = cause.detail().filter(|_| cause.code() == Some(LATE))?.split(' ');
    Some(reading((words.next()?.parse().ok()?, words.next()?.parse().ok()?)))
}

fn crosses_slots(cause: &RedisError) -> bool {
    cause.code() == Some("CROSSSLOT")
}

/// A script's work for some keys of one slot.
pub(super) trait ScriptStep {
    const KEYS: usize = 1;

    fn add_keys(&self, command: &mut Cmd, naming: Naming);
    fn add_arguments(&self, command: &mut Cmd);
}

impl Redis {
    /// If the server refuses a script that is on time, its clock is ahead of what this node knew.
    /// The refusal tells the time, so the second try has the right deadline.
    async fn run_by_deadline<T: FromRedisValue>(
        &self,
        TimedConnection { connection, deadline }: &TimedConnection,
        script: &Script,
        add_arguments: impl Fn(&mut Cmd),
    ) -> RedisResult<T> {
        let reply =
            script.run(connection, &add_arguments, self.clocks.earliest_at(*deadline)).await;
        let Some(reading) = reply.as_ref().err().and_then(time_of_refusal) else { return reply };
        // On a cluster, nothing tells which primary has answered.
        if matches!(connection, Connection::Single(_)) {
            self.clocks.note(None, reading);
        }
        drop(reply);
        script.run(connection, &add_arguments, reading.at(*deadline)).await
    }

    /// Gives the script's reply for each step. Its `first` argument comes before the steps' own.
    pub(super) async fn run_script<S: ScriptStep, T: FromRedisValue>(
        &self,
        on: &TimedConnection,
        script: &Script,
        first: impl ToRedisArgs,
        steps: &[S],
    ) -> Reply<Vec<Reply<T>>> {
        let replies = match steps.len() {
            ..=STEPS_PER_SCRIPT => self.run_part(on, script, &first, steps).await?,
            _ => self.run_in_parts(on, script, &first, steps).await,
        };
        let is_slow = |reply: &Reply<T>| matches!(reply, Err(Fault { trouble: Trouble::Slow, .. }));
        if !replies.is_empty() && replies.iter().all(is_slow) {
            // The round trip's own timeout then finds out whether this is an outage.
            std::future::pending::<()>().await;
        }
        Ok(replies)
    }

    /// The parts are pipelined, and each has its own outcome.
    async fn run_in_parts<S: ScriptStep, T: FromRedisValue>(
        &self,
        on: &TimedConnection,
        script: &Script,
        first: &impl ToRedisArgs,
        steps: &[S],
    ) -> Vec<Reply<T>> {
        let parts = Vec::from_iter(steps.chunks(STEPS_PER_SCRIPT));
        let mut runs = Vec::new();
        for part in &parts {
            runs.push(self.run_part(on, script, first, part));
        }
        let mut replies = Vec::with_capacity(steps.len());
        for (part, outcome) in parts.iter().zip(join_all(runs).await) {
            match outcome {
                Ok(own) => replies.extend(own),
                Err(fault) => replies.extend(part.iter().map(|_| Err(fault.clone()))),
            }
        }
        replies
    }

    async fn run_part<S: ScriptStep, T: FromRedisValue>(
        &self,
        on: &TimedConnection,
        script: &Script,
        first: &impl ToRedisArgs,
        steps: &[S],
    ) -> Reply<Vec<Reply<T>>> {
        let add = &|steps: &[S], naming, command: &mut Cmd| {
            command.arg(steps.len() * S::KEYS);
            steps.iter().for_each(|step| step.add_keys(command, naming));
            command.arg(first);
            steps.iter().for_each(|step| step.add_arguments(command));
        };
        if steps.is_empty() {
            return Ok(Vec::new());
        }
        if matches!(on.connection, Connection::Single(_)) && !self.has_slots.load(Relaxed) {
            let add_all = |command: &mut Cmd| add(steps, Naming::Usual, command);
            match self.run_by_deadline::<Vec<T>>(on, script, add_all).await {
                Ok(replies) => return Ok(replies.into_iter().map(Ok).collect()),
                Err(cause) if crosses_slots(&cause) => self.has_slots.store(true, Relaxed),
                Err(cause) => return Err(on.connection.fault(cause)),
            }
        }
        // A cluster's scripts must keep to one slot. A shard that hangs fails only its own keys.
        let give_up = Instant::now() + self.timeout.mul_f64(0.9);
        let run = |step| async move {
            let named = |naming| {
                self.run_by_deadline(on, script, move |command| add(step, naming, command))
            };
            let running = async {
                match named(Naming::Usual).await {
                    Err(cause) if crosses_slots(&cause) => Box::pin(named(Naming::Greedy)).await,
                    reply => reply,
                }
            };
            match timeout_at(give_up, running).await {
                Ok(Ok((reply,))) => Ok(reply),
                Ok(Err(cause)) => Err(on.connection.fault(cause)),
                Err(_) => Err(Fault::timed_out(Trouble::Slow, self.timeout)),
            }
        };
        Ok(join_all(Vec::from_iter(steps.chunks(1).map(run))).await)
    }

    /// Gives each group's replies, or its first fault.
    pub(super) async fn run_groups<S: ScriptStep, T: FromRedisValue>(
        &self,
        on: &TimedConnection,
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
