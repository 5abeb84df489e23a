//! Calls `log.lua`, which keeps the log of invalidated tags.

use std::sync::LazyLock;

use redis::Cmd;

use super::connection::TimedConnection;
use super::names::log_key;
use super::script::{Script, ScriptStep};
use super::state::Redis;
use crate::store::contract::{LogPosition, Reply, new_token};

static LOG: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/log.lua")]));

/// Each new lease and each renewal starts it again.
const LOG_LIFE_MS: u64 = 10_000;

pub(super) struct LogStep {
    key: Vec<u8>,
    verb: &'static str,
    number: LogPosition,
    name: Vec<u8>,
}

impl ScriptStep for LogStep {
    fn add_keys(&self, command: &mut Cmd) {
        command.arg(&self.key);
    }

    fn add_arguments(&self, command: &mut Cmd) {
        command.arg((self.verb, self.number, &self.name));
    }
}

impl Redis {
    pub(super) fn log_step(
        &self,
        verb: &'static str,
        number: LogPosition,
        name: Vec<u8>,
    ) -> LogStep {
        LogStep { key: log_key(&self.prefix), verb, number, name }
    }

    pub(super) async fn on_log(
        &self,
        on: &TimedConnection,
        groups: Vec<Vec<LogStep>>,
    ) -> Reply<Vec<Reply<Vec<u64>>>> {
        self.run_groups(on, &LOG, LOG_LIFE_MS, groups).await
    }

    /// It also keeps the log alive, or starts one.
    pub(super) async fn log_position(&self, on: &TimedConnection) -> Reply<LogPosition> {
        // Lua computes exactly with 53 bits.
        let random_start = (new_token() as u64 >> 16) + 1;
        let step = self.log_step("mark", random_start, Vec::new());
        let positions = self.on_log(on, vec![vec![step]]).await?.pop().transpose()?;
        Ok(positions.and_then(|mut positions| positions.pop()).unwrap_or_default())
    }
}
