//! A connection to one server, over a stream that this crate has opened.
//!
//! The client's own connections would install a rustls provider for the whole process.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster_async::Connect;
use redis::{
    Arg, AsyncConnectionConfig, Cmd, ConnectionAddr, IntoConnectionInfo, Pipeline,
    RedisConnectionInfo, RedisFuture, RedisResult, Value,
};
use scopeguard::ScopeGuard;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::AbortHandle;

use crate::store::contract::new_token;

/// A host and a port.
pub(super) type Address = (String, u16);

#[derive(Clone)]
pub(crate) struct NodeConnection {
    multiplexed: MultiplexedConnection,
    /// The last clone closes the stream, even in the middle of a transfer.
    _driver: Arc<ScopeGuard<AbortHandle, fn(AbortHandle)>>,
    /// This clone's next command has been redirected here with `ASK`.
    is_asking: bool,
}

impl NodeConnection {
    pub(super) async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        login: &RedisConnectionInfo,
    ) -> RedisResult<Self> {
        let untimed = AsyncConnectionConfig::new().set_response_timeout(None);
        let (multiplexed, driver) =
            MultiplexedConnection::new_with_config(login, stream, untimed).await?;
        let stop: fn(AbortHandle) = |driver| driver.abort();
        let driver = scopeguard::guard(tokio::spawn(driver).abort_handle(), stop);
        Ok(Self { multiplexed, _driver: Arc::new(driver), is_asking: false })
    }
}

impl ConnectionLike for NodeConnection {
    /// `ASKING` holds only for the next command on the stream. A cluster's client sends it alone,
    /// so another caller's command could use it up. Here it waits, and goes with its own.
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        if matches!(command.args_iter().next(), Some(Arg::Simple(b"ASKING"))) {
            self.is_asking = true;
            return Box::pin(async { Ok(Value::Okay) });
        }
        if !std::mem::take(&mut self.is_asking) {
            return self.multiplexed.req_packed_command(command);
        }
        Box::pin(async move {
            let mut both = Pipeline::new();
            both.cmd("ASKING").add_command(command.clone());
            let mut replies = self.multiplexed.send_packed_commands(&both, 0, 2).await?;
            Ok(replies.pop().unwrap_or(Value::Nil))
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.multiplexed.req_packed_commands(pipeline, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.multiplexed.get_db()
    }
}

type OpenNode =
    Arc<dyn Fn(Address) -> BoxFuture<'static, RedisResult<NodeConnection>> + Send + Sync>;

/// A cluster's client opens connections through a function that gets only an address and a login.
/// So the user in that login is the name under which the real way to open one is listed here.
static OPENERS: Mutex<BTreeMap<String, OpenNode>> = Mutex::new(BTreeMap::new());

/// Opens the connections to one cluster's nodes, and is listed for as long as it lives.
pub(super) struct Opener {
    pub(super) name: String,
    pub(super) open: OpenNode,
}

impl Opener {
    pub(super) fn new(open: OpenNode) -> Self {
        let name = new_token().to_string();
        OPENERS.lock().insert(name.clone(), open.clone());
        Self { name, open }
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        OPENERS.lock().remove(&self.name);
    }
}

impl Connect for NodeConnection {
    fn connect_with_config<'a, T>(info: T, _: AsyncConnectionConfig) -> RedisFuture<'a, Self>
    where
        T: IntoConnectionInfo + Send + 'a,
    {
        Box::pin(async move {
            let info = info.into_connection_info()?;
            let name = info.redis_settings().username().unwrap_or_default();
            let open = OPENERS.lock().get(name).cloned();
            match (open, info.addr()) {
                (Some(open), ConnectionAddr::Tcp(host, port)) => open((host.clone(), *port)).await,
                _ => Err(io::Error::from(io::ErrorKind::NotConnected).into()),
            }
        })
    }
}
