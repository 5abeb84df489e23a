//! What several test files use.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use ebbcache::{BoxError, Event, Events, Key, Loader, Value, async_trait};
use tokio::time::sleep;

pub const HOUR: Duration = Duration::from_secs(3_600);

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Lets other tasks run, with no time passing.
pub async fn run_tasks() {
    for _ in 0..20 {
        tokio::task::yield_now().await;
    }
}

/// The waiting events, each as a line such as `added 1=2`.
pub fn drain<K: Key + Debug, V: Value + Debug>(events: &mut Events<K, V>) -> Vec<String> {
    let line = |event: Event<K, V>| match event {
        Event::Lagged { missed, .. } => format!("lagged {missed}"),
        _ => format!("{} {:?}={:?}", event.name(), event.key().unwrap(), event.value().unwrap()),
    };
    std::iter::from_fn(|| events.try_recv()).map(line).collect()
}

#[derive(Clone, Copy, Default)]
pub enum Reply {
    #[default]
    CallNumber,
    Nothing,
    Failure,
    Panic,
}

/// A source that takes 100 ms over each load.
#[derive(Clone, Default)]
pub struct Source {
    calls: Arc<AtomicUsize>,
    reply: Arc<std::sync::Mutex<Reply>>,
}

impl Source {
    pub fn replying(reply: Reply) -> Self {
        Self { reply: Arc::new(reply.into()), ..Self::default() }
    }

    pub fn reply(&self, reply: Reply) {
        *self.reply.lock().unwrap() = reply;
    }

    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }
}

#[async_trait]
impl Loader<u32, usize> for Source {
    async fn load(&self, _: &u32) -> Result<Option<usize>, BoxError> {
        let (number, reply) = (self.calls.fetch_add(1, SeqCst) + 1, *self.reply.lock().unwrap());
        sleep(ms(100)).await;
        match reply {
            Reply::CallNumber => Ok(Some(number)),
            Reply::Nothing => Ok(None),
            Reply::Failure => Err(std::io::Error::other("database is down").into()),
            Reply::Panic => panic!("loader bug"),
        }
    }
}
