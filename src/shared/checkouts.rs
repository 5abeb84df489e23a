//! The reports that one listener has checked out of the store. A task gets more when the listener
//! has run out, renews the one that it is working on, and tells the store of those that it has
//! taken.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::task::AtomicWaker;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::store::contract::{
    CHECKOUT, Checkout, EntryId, Report, ReportId, ReportPage, Settle, Space,
};
use crate::store::{EndsAtClose, Store};
use crate::sync::Mutex;

const MOST_REPORTS: usize = 256;
const MOST_BYTES: usize = 4 << 20;
/// Reports that the listener has not reached by then go back for others.
const PATIENCE: Duration = Duration::from_millis(100);
const RENEWAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A report that the listener cannot read is due again after this long.
const UNREADABLE_HOLD: Duration = Duration::from_secs(1);
/// For a while after that, the listener waits this long before it asks, so that others come first.
const HEAD_START: Duration = Duration::from_millis(100);
/// How often a listener that has gone still tries to say what it took.
const LAST_ATTEMPTS: usize = 300;

/// The listener's end. Dropping it gives back the report that it was working on.
pub(super) struct Checkouts(Arc<Supply>);

/// What the listener and its task share.
struct Supply {
    store: Store,
    space: Arc<Space>,
    state: Mutex<SupplyState>,
    listener: AtomicWaker,
    has_asked: Notify,
    has_news: Notify,
    ended: CancellationToken,
}

#[derive(Default)]
struct SupplyState {
    ready: VecDeque<Report>,
    /// When `ready` was checked out.
    ready_since: Option<Instant>,
    current: Option<ReportId>,
    taken: Vec<ReportId>,
    /// Each with how long it is to be kept from all listeners.
    unwanted: Vec<(ReportId, Duration)>,
    /// When the listener last met a report that it could not read.
    last_unreadable: Option<Instant>,
    /// It has read one of the last checkout.
    has_read: bool,
    is_asking: bool,
}

impl SupplyState {
    fn take_current(&mut self) {
        self.has_read |= self.current.is_some();
        self.taken.extend(self.current.take());
    }

    /// After a stall, they may be another listener's already.
    fn drop_lapsed(&mut self) {
        if self.ready_since.is_some_and(|since| since.elapsed() > CHECKOUT / 2) {
            self.ready.clear();
        }
    }

    /// Says how many it gave back.
    fn give_back(&mut self) -> usize {
        self.drop_lapsed();
        let count = self.ready.len();
        self.unwanted.extend(self.ready.drain(..).map(|it| ((it.key, it.stamp), Duration::ZERO)));
        count
    }
}

impl Checkouts {
    pub(super) fn new(store: &Store, space: &Arc<Space>, runtime: &Handle) -> Self {
        let supply = Arc::new(Supply {
            store: store.clone(),
            space: space.clone(),
            state: Mutex::default(),
            listener: AtomicWaker::new(),
            has_asked: Notify::new(),
            has_news: Notify::new(),
            ended: CancellationToken::new(),
        });
        store.end_at_close(&supply);
        let served = scopeguard::guard(supply.clone(), |supply| supply.end());
        runtime.spawn(async move {
            tokio::join!(served.check_out_when_asked(), served.settle_when_due());
            for _ in 0..LAST_ATTEMPTS {
                if served.settle(false).await || served.store.is_closed() {
                    break;
                }
                sleep(RETRY_PAUSE).await;
            }
        });
        Self(supply)
    }

    /// Takes the report that the listener is working on.
    pub(super) fn take_current(&self) {
        self.0.state.lock().take_current();
        self.0.has_news.notify_one();
    }

    /// Leaves the current report to other listeners. Says whether it is the first of its kind.
    pub(super) fn pass_current(&self) -> bool {
        let state = &mut *self.0.state.lock();
        state.unwanted.extend(state.current.take().map(|id| (id, UNREADABLE_HOLD)));
        state.last_unreadable.replace(Instant::now()).is_none()
    }

    /// Takes the last report, and gives the next.
    pub(super) fn poll_next(&self, cx: &Context<'_>) -> Poll<Option<Report>> {
        let supply = &*self.0;
        supply.listener.register(cx.waker());
        let state = &mut *supply.state.lock();
        state.take_current();
        state.drop_lapsed();
        if supply.ended.is_cancelled() {
            return Poll::Ready(None);
        }
        if let Some(report) = state.ready.pop_front() {
            state.current = Some((report.key.clone(), report.stamp));
            return Poll::Ready(Some(report));
        }
        if !std::mem::replace(&mut state.is_asking, true) {
            supply.has_asked.notify_one();
            supply.has_news.notify_one();
        }
        Poll::Pending
    }
}

impl Drop for Checkouts {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        let current = state.current.take();
        state.unwanted.extend(current.map(|id| (id, Duration::ZERO)));
        drop(state);
        self.0.end();
    }
}

impl EndsAtClose for Supply {
    fn end(&self) {
        self.ended.cancel();
        self.listener.wake();
        self.state.lock().give_back();
        drop(self.store.call(self.settlements(false).0));
    }
}

impl Supply {
    async fn asked(&self) {
        while !self.state.lock().is_asking {
            self.has_asked.notified().await;
        }
    }

    /// It sizes each checkout so that the listener gets through it in time.
    async fn check_out_when_asked(&self) {
        let mut most = 1;
        let mut has_warned = false;
        while !self.ended.is_cancelled()
            && self.ended.run_until_cancelled(self.asked()).await.is_some()
        {
            // After an outage, a checkout may get through before the word that these were taken.
            let taken = self.state.lock().taken.clone();
            let checkout = Checkout { space: self.space.clone(), most };
            let ReportPage { mut reports, has_more } = match self.store.call_one(checkout).await {
                Ok(page) => page,
                Err(cause) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(table = &*self.space.table, %cause, "cannot get expirations");
                    }
                    // The reply may have been too large.
                    most = 1;
                    self.ended.run_until_cancelled(sleep(RETRY_PAUSE)).await;
                    continue;
                }
            };
            has_warned = false;
            reports.retain(|it| {
                !taken.iter().any(|(key, stamp)| it.stamp == *stamp && it.key == *key)
            });
            let pause = self.store.wait_for_reports(&self.space);
            if let Some(largest) = reports.iter().map(|it| it.key.len() + it.bytes.len()).max() {
                let fitting = self.offer(reports, most).await;
                most = fitting.min(MOST_BYTES / largest.max(1)).clamp(1, MOST_REPORTS);
            }
            if !has_more {
                self.ended.run_until_cancelled(pause).await;
            }
            if self.is_to_stand_back(has_more) {
                self.ended.run_until_cancelled(sleep(HEAD_START)).await;
            }
        }
    }

    /// Whether what is due next is likely to be what this listener cannot read.
    fn is_to_stand_back(&self, has_more: bool) -> bool {
        let mut state = self.state.lock();
        let is_busy = std::mem::take(&mut state.has_read) && has_more;
        !is_busy && state.last_unreadable.is_some_and(|last| last.elapsed() < CHECKOUT)
    }

    /// Says how many the listener could get through.
    async fn offer(&self, reports: Vec<Report>, most: usize) -> usize {
        let count = reports.len();
        let began = Instant::now();
        {
            let mut state = self.state.lock();
            state.ready = reports.into();
            state.ready_since = Some(began);
            state.is_asking = false;
        }
        self.listener.wake();
        let waited = self.ended.run_until_cancelled(timeout(PATIENCE, self.asked())).await;
        let reached = count - self.state.lock().give_back();
        self.has_news.notify_one();
        match waited {
            Some(Ok(())) if began.elapsed() < PATIENCE / 2 => most.max(2 * count),
            Some(Ok(())) => count,
            _ => reached / 2,
        }
    }

    async fn settle_when_due(&self) {
        let news = || timeout(RENEWAL, self.has_news.notified());
        while let Some(waited) = self.ended.run_until_cancelled(news()).await {
            self.settle(waited.is_err()).await;
        }
    }

    /// Says whether the store has heard of all that was taken.
    async fn settle(&self, renews: bool) -> bool {
        let (requests, taken) = self.settlements(renews);
        let answers = self.store.call(requests).await;
        let mut answers = answers.iter().take(taken);
        let state = &mut *self.state.lock();
        state.taken.retain(|_| answers.next().is_none_or(Result::is_err));
        state.taken.is_empty()
    }

    /// The first are for the reports that were taken, and it says how many those are. A report is
    /// given back only once: later it may be another listener's.
    fn settlements(&self, renews: bool) -> (Vec<Settle>, usize) {
        let state = &mut *self.state.lock();
        let taken = state.taken.iter().map(|id| (id.clone(), None));
        let unwanted = state.unwanted.drain(..).map(|(id, hold)| (id, Some(hold)));
        let current = state.current.clone().filter(|_| renews).map(|id| (id, Some(CHECKOUT)));
        let settle = |((key, stamp), hold)| Settle {
            entry: EntryId { space: self.space.clone(), key },
            stamp,
            hold,
        };
        (taken.chain(unwanted).chain(current).map(settle).collect(), state.taken.len())
    }
}
