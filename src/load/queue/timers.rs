//! The queue's tasks: one that ends a window, and a timekeeper for each runtime.

use std::sync::Arc;
use std::time::Duration;

use scopeguard::{ScopeGuard, guard};
use tokio::runtime;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::wait_list::{WaitList, WaitListId};
use super::{LoadQueue, Queued};
use crate::pace::cooperate;

impl<L: Queued> LoadQueue<L> {
    /// A task that ends a list's window after `span`, unless it `is_over` by then.
    pub(super) fn window(
        self: Arc<Self>,
        id: WaitListId,
        span: Duration,
        is_over: CancellationToken,
    ) -> impl Future<Output = ()> {
        let opened = Instant::now();
        async move {
            is_over.run_until_cancelled(sleep(span.saturating_sub(opened.elapsed()))).await;
            let mut line = self.line.lock();
            if let Some(list) = line.list(id).filter(|_| !is_over.is_cancelled()) {
                list.end_window();
                self.start_ready(line);
            }
        }
    }

    /// A task that starts the loads that are out of time, so that they fail. If its runtime ends
    /// first, the loads that were to run there are dropped.
    pub(super) fn timekeeper(self: Arc<Self>, runtime: runtime::Id) -> impl Future<Output = ()> {
        let queue = guard(self, move |queue| drop(queue.take_loads_of(runtime)));
        async move {
            while let Some((left, place)) = queue.first_or_resign(runtime) {
                if left.is_zero() {
                    Self::start_without_turn(queue.line.lock(), place);
                } else {
                    sleep(left.min(queue.stalls.patience)).await;
                    queue.look_for_stalls(runtime);
                }
                cooperate().await;
            }
            ScopeGuard::into_inner(queue);
        }
    }

    /// Frees the turns that are held on runtimes which nobody drives.
    fn look_for_stalls(&self, own: runtime::Id) {
        let runtime_of = |list: &WaitList<L>| (list.id, list.runtime.clone());
        let lists = Vec::from_iter(self.line.lock().lists.iter().map(runtime_of));
        for (id, runtime) in lists {
            let is_stalled = id.runtime != own && self.stalls.has_stalled(&runtime);
            if let Some(list) = self.line.lock().list(id) {
                list.is_stalled = is_stalled;
            }
        }
        self.start_ready(self.line.lock());
    }

    /// The time left and the place of the runtime's first load. With none, its timekeeper is done.
    fn first_or_resign(&self, runtime: runtime::Id) -> Option<(Duration, u64)> {
        let mut line = self.line.lock();
        let lists = line.lists.iter().filter(|list| list.id.runtime == runtime);
        let oldest = lists.flat_map(WaitList::oldest);
        let first = oldest.map(|(rank, load)| (load.time_left(), rank.place())).min();
        if first.is_none() {
            line.has_timekeeper.remove(&runtime);
        }
        first
    }

    fn take_loads_of(&self, runtime: runtime::Id) -> Vec<L> {
        let mut loads = Vec::new();
        let mut line = self.line.lock();
        line.has_timekeeper.remove(&runtime);
        for list in line.lists.iter_mut().filter(|list| list.id.runtime == runtime) {
            loads.extend(std::iter::from_fn(|| list.pop()));
        }
        loads
    }
}
