//! Where a table's tasks run, and how they end with it.

use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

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
        runtime.spawn(until(self.closed.clone().cancelled_owned(), task));
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

async fn until(closed: WaitForCancellationFutureOwned, task: impl Future<Output = ()>) {
    tokio::select! {
        biased;
        () = task => {}
        () = closed => {}
    }
}
