//! Where a table's tasks run, and how they end with it.

use tokio::runtime::Handle;
use tokio_util::future::FutureExt;
use tokio_util::sync::CancellationToken;

pub(crate) struct Tasks {
    pinned: Option<Handle>,
    closed: CancellationToken,
}

impl Tasks {
    pub(crate) fn new(pinned: Option<Handle>) -> Self {
        Self { pinned, closed: CancellationToken::new() }
    }

    pub(crate) fn runtime(&self) -> Option<Handle> {
        self.pinned.clone().or_else(|| Handle::try_current().ok())
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    /// Runs `task` until it ends or the table is dropped.
    pub(crate) fn spawn(&self, runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) {
        runtime.spawn(task.with_cancellation_token_owned(self.closed.clone()));
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}
