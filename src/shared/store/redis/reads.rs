//! Reads: by plain commands where those will do, and else by a script.

use std::sync::LazyLock;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, RedisError, Value};

use super::connection::Connection;
use super::record::{self, HEADER_BYTES};
use super::script::{Script, Step};
use super::{Redis, redis_key};
use crate::shared::store::request::{Access, LEASE, Read, Request};
use crate::shared::store::response::Response;
use crate::shared::store::server::Reply;

static READ: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/read.lua")]));

struct Ask<'a> {
    request: &'a Request,
    read: &'a Read,
    room: usize,
}

impl Step for &Ask<'_> {
    fn add_keys(&self, command: &mut Cmd) {
        command.arg(redis_key(self.request));
    }

    fn add_arguments(&self, command: &mut Cmd) {
        let Ask { request, read, room } = self;
        let access = match read.access {
            Access::Peek => "peek",
            Access::Read => "read",
            Access::Lease(_) => "lease",
            Access::Turn(_) => "turn",
        };
        let [token, unwanted] =
            [request.action.token(), read.over.unwrap_or(0)].map(i64::to_be_bytes);
        command.arg((access, &token, &unwanted, room));
    }
}

impl Redis {
    pub(super) async fn read(
        &self,
        on: &Connection,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        let asks = Vec::from_iter(trip.iter().filter_map(|request| {
            request.action.as_read().map(|read| Ask { request, read, room: read.room(trip.len()) })
        }));
        let found = match on {
            Connection::Single(server) => read_plainly(server.clone(), &asks).await?,
            Connection::Cluster(_) => vec![None; asks.len()],
        };
        let rest =
            asks.iter().zip(&found).filter_map(|(ask, found)| found.is_none().then_some(ask));
        let mut rest = self.read_by_script(on, &Vec::from_iter(rest)).await?.into_iter();
        Ok(found.into_iter().filter_map(|found| found.map(Ok).or_else(|| rest.next())).collect())
    }

    async fn read_by_script(
        &self,
        on: &Connection,
        asks: &[&Ask<'_>],
    ) -> Reply<Vec<Reply<Response>>> {
        let response =
            |ask: &Ask<'_>, (found, record, number, now): (String, Vec<u8>, i64, u64)| {
                if found != "value" && !record.is_empty() {
                    let table = &*ask.request.space.table;
                    tracing::warn!(table, "a Redis key holds foreign data, and counts as a miss");
                }
                let left = (number != -1).then(|| Duration::from_millis(number.max(0) as u64));
                match found.as_str() {
                    "granted" => Response::Granted(0),
                    "busy" => Response::Busy,
                    "larger" => Response::Again(number as usize),
                    _ => {
                        record::parse(record, now, left).map_or(Response::Missing, Response::Value)
                    }
                }
            };
        let replies = self.run_script(on, &READ, LEASE.as_millis() as u64, asks).await?;
        Ok(asks.iter().zip(replies).map(|(ask, reply)| Ok(response(ask, reply?))).collect())
    }
}

/// Answers what needs no change on the server, at a fraction of a script's cost.
async fn read_plainly(
    mut server: MultiplexedConnection,
    asks: &[Ask<'_>],
) -> Reply<Vec<Option<Response>>> {
    let mut pipeline = redis::Pipeline::with_capacity(asks.len() + 1);
    for Ask { request, room, .. } in asks {
        // A byte more than there is room for shows that the record is cut short.
        pipeline.cmd("GETRANGE").arg(redis_key(request)).arg(0).arg(HEADER_BYTES + room);
    }
    let mut replies = server.send_packed_commands(pipeline.cmd("TIME"), 0, asks.len() + 1).await?;
    let time = replies.pop().unwrap_or(Value::Nil).extract_error()?;
    let (seconds, micros) = <(u64, u64)>::from_redis_value(time).map_err(RedisError::from)?;
    let now = seconds.saturating_mul(1_000).saturating_add(micros.div_ceil(1_000));
    let found = replies.into_iter().zip(asks).map(|(reply, Ask { read, room, .. })| match reply {
        Value::BulkString(record) if record.is_empty() => {
            matches!(read.access, Access::Peek | Access::Read).then_some(Response::Missing)
        }
        Value::BulkString(record) if record.len() <= HEADER_BYTES + room => {
            let is_plain = read.over.is_none() && read.access.restarts_idle_time();
            let stored = record::parse(record, now, None);
            stored.filter(|stored| is_plain && stored.idle.is_none()).map(Response::Value)
        }
        _ => None,
    });
    Ok(found.collect())
}
