//! Where a table's tasks run, and how they end with it.

use tokio::runtime::Handle;
use tokio_util::future::FutureExt;
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) struct Tasks {
    pub(crate) pinned: Option<Handle>,
    alive: DropGuard,
}

impl Tasks {
    pub(crate) fn new(pinned: Option<Handle>) -> Self {
        Self { pinned, alive: CancellationToken::new().drop_guard() }
    }

    pub(crate) fn runtime(&self) -> Option<Handle> {
        self.pinned.clone().or_else(|| Handle::try_current().ok())
    }

    /// Runs `task` until it ends or the table is dropped.
    pub(crate) fn spawn(&self, runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) {
        runtime.spawn(task.with_cancellation_token_owned(self.alive.token().clone()));
    }
}
