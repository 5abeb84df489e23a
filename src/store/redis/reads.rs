//! Reads: by plain commands where those will do, and else by a script.

use std::sync::LazyLock;
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{Cmd, FromRedisValue, RedisError, Value};

use super::connection::{Connection, TimedConnection};
use super::names::{Naming, entry_key};
use super::node_connection::NodeConnection;
use super::record::{self, HEADER_BYTES};
use super::script::{Script, ScriptStep};
use super::state::Redis;
use crate::store::contract::{LEASE, Lookup, Read, ReadMode, Reply, millis};

static READ: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/read.lua")]));

#[derive(Clone, Copy)]
struct ReadStep<'a> {
    read: &'a Read,
    /// The largest value that it takes.
    room: usize,
}

impl ScriptStep for ReadStep<'_> {
    fn add_keys(&self, command: &mut Cmd, _: Naming) {
        command.arg(entry_key(&self.read.entry));
    }

    fn add_arguments(&self, command: &mut Cmd) {
        let Read { mode, over, .. } = self.read;
        let name = match mode {
            ReadMode::Peek => "peek",
            ReadMode::Get => "get",
            ReadMode::Lease(_) => "lease",
            ReadMode::Lock(_) => "lock",
        };
        let unwanted = over.unwrap_or(0);
        command.arg((name, &mode.token().to_be_bytes(), &unwanted.to_be_bytes(), self.room));
    }
}

/// A reply of `read.lua`.
type RawLookup = (String, Vec<u8>, i64, u64);

fn lookup(read: &Read, (found, record, number, now): RawLookup) -> Lookup {
    if found != "value" && !record.is_empty() {
        let table = &*read.entry.space.table;
        tracing::warn!(table, "a Redis key holds foreign data, and counts as a miss");
    }
    match found.as_str() {
        "leased" => Lookup::Leased(0),
        "busy" => Lookup::Busy,
        "larger" => Lookup::Again(number as usize),
        "value" => {
            let left = (number != -1).then(|| Duration::from_millis(number.max(0) as u64));
            record::parse(record, now, left).map_or(Lookup::Missing, Lookup::Value)
        }
        _missing => Lookup::Missing,
    }
}

impl Redis {
    pub(super) async fn read(
        &self,
        on: &TimedConnection,
        reads: &[&Read],
    ) -> Reply<Vec<Reply<Lookup>>> {
        let steps = Vec::from_iter(
            reads.iter().map(|read| ReadStep { read, room: read.room(reads.len()) }),
        );
        let found = match &on.connection {
            Connection::Single(server) => read_plainly(server.clone(), &steps).await?,
            Connection::Cluster(_) => vec![None; steps.len()],
        };
        let unanswered = steps.iter().zip(&found).filter(|(_, found)| found.is_none());
        let rest = Vec::from_iter(unanswered.map(|(step, _)| *step));
        let replies = self.run_script(on, &READ, millis(LEASE), &rest).await?;
        let mut rest = rest.iter().zip(replies).map(|(step, reply)| Ok(lookup(step.read, reply?)));
        Ok(found.into_iter().filter_map(|found| found.map(Ok).or_else(|| rest.next())).collect())
    }
}

/// Answers what needs no change on the server, at a fraction of a script's cost.
async fn read_plainly(
    mut server: NodeConnection,
    steps: &[ReadStep<'_>],
) -> Reply<Vec<Option<Lookup>>> {
    let mut pipeline = redis::Pipeline::with_capacity(steps.len() + 1);
    for ReadStep { read, room } in steps {
        // A byte more than there is room for shows that the record is cut short.
        pipeline.cmd("GETRANGE").arg(entry_key(&read.entry)).arg(0).arg(HEADER_BYTES + room);
    }
    let mut replies = server.req_packed_commands(pipeline.cmd("TIME"), 0, steps.len() + 1).await?;
    let time = replies.pop().unwrap_or(Value::Nil).extract_error()?;
    let (seconds, micros) = <(u64, u64)>::from_redis_value(time).map_err(RedisError::from)?;
    let now = seconds.saturating_mul(1_000).saturating_add(micros.div_ceil(1_000));
    let found =
        replies.into_iter().zip(steps).map(|(reply, ReadStep { read, room })| match reply {
            Value::BulkString(record) if record.is_empty() => {
                matches!(read.mode, ReadMode::Peek | ReadMode::Get).then_some(Lookup::Missing)
            }
            Value::BulkString(record) if record.len() <= HEADER_BYTES + room => {
                let is_plain = read.over.is_none() && read.mode.restarts_idle_time();
                let stored = record::parse(record, now, None);
                stored.filter(|stored| is_plain && stored.idle.is_none()).map(Lookup::Value)
            }
            _ => None,
        });
    Ok(found.collect())
}
