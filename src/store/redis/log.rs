//! Calls `log.lua`, which keeps the log of invalidated tags.

use std::sync::LazyLock;

use redis::Cmd;

use super::connection::TimedConnection;
use super::names::{Naming, log_key};
use super::script::{Script, ScriptStep};
use super::state::Redis;
use crate::store::contract::{
    Conclude, LogPosition, Reply, TIMEOUTS_PER_STEP, Token, millis, new_token,
};

static LOG: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/log.lua")]));

pub(super) struct LogStep<'a> {
    key: Vec<u8>,
    verb: &'static str,
    number: LogPosition,
    name: Vec<u8>,
    channel: &'a str,
    notice: &'a [u8],
}

impl ScriptStep for LogStep<'_> {
    fn add_keys(&self, command: &mut Cmd, _: Naming) {
        command.arg(&self.key);
    }

    fn add_arguments(&self, command: &mut Cmd) {
        command.arg((self.verb, self.number, &self.name, self.channel, self.notice));
    }
}

/// Lua computes exactly with 53 bits.
pub(super) fn log_number(token: Token) -> LogPosition {
    (token as u64 >> 16) + 1
}

impl Redis {
    pub(super) fn log_step(
        &self,
        verb: &'static str,
        number: LogPosition,
        name: Vec<u8>,
    ) -> LogStep<'_> {
        LogStep { key: log_key(&self.prefix), verb, number, name, channel: "", notice: &[] }
    }

    pub(super) async fn conclude(
        &self,
        on: &TimedConnection,
        conclusions: &[&Conclude],
    ) -> Reply<Vec<Reply<bool>>> {
        let mut steps = Vec::new();
        for Conclude { logged, notice, .. } in conclusions {
            let step = self.log_step("conclude", log_number(logged.owner), logged.name());
            steps.push(vec![LogStep { channel: &self.channel, notice, ..step }]);
        }
        let replies = self.on_log(on, steps).await?;
        Ok(replies.into_iter().map(|reply| Ok(reply? == [1])).collect())
    }

    pub(super) async fn on_log(
        &self,
        on: &TimedConnection,
        groups: Vec<Vec<LogStep<'_>>>,
    ) -> Reply<Vec<Reply<Vec<u64>>>> {
        self.run_groups(on, &LOG, millis(self.timeout * TIMEOUTS_PER_STEP), groups).await
    }

    /// It also keeps the log alive, or starts one.
    pub(super) async fn log_position(&self, on: &TimedConnection) -> Reply<LogPosition> {
        let step = self.log_step("mark", log_number(new_token()), Vec::new());
        let positions = self.on_log(on, vec![vec![step]]).await?.pop().transpose()?;
        Ok(positions.and_then(|mut positions| positions.pop()).unwrap_or_default())
    }
}
