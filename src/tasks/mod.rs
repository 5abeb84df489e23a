//! Where a table's tasks run, and how they end with it.

mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::future::FutureExt;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::clock::Clock;
pub(crate) use watchdog::Watchdog;
use watchdog::Watchdogs;

pub(crate) struct Tasks {
    pub(crate) pinned: Option<Handle>,
    alive: DropGuard,
    watchdogs: Watchdogs,
}

impl Tasks {
    pub(crate) fn new(pinned: Option<Handle>) -> Self {
        Self {
            pinned,
            alive: CancellationToken::new().drop_guard(),
            watchdogs: Watchdogs::default(),
        }
    }

    pub(crate) fn runtime(&self) -> Option<Handle> {
        self.pinned.clone().or_else(|| Handle::try_current().ok())
    }

    /// Runs `task` until it ends or the table is dropped.
    pub(crate) fn spawn(&self, runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) {
        runtime.spawn(self.while_alive(task));
    }

    /// Gives `None` if the table is dropped before `work` ends.
    pub(crate) fn while_alive<F: Future>(
        &self,
        work: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F> {
        work.with_cancellation_token_owned(self.alive.token().clone())
    }

    /// A watchdog on `runtime`. If a new one is needed, it is due after `span`.
    pub(crate) fn watchdog(
        &self,
        runtime: &Handle,
        clock: &Clock,
        span: Duration,
    ) -> Arc<Watchdog> {
        let (watchdog, task) = self.watchdogs.find(runtime, clock, span);
        if let Some(task) = task {
            self.spawn(runtime, task);
        }
        watchdog
    }
}
