//! The reports that one listener has claimed. A task claims more when the listener has run out,
//! renews the one that it is working on, and tells the store of those that it has taken.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::task::AtomicWaker;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::request::{Action, CLAIM, EncodedKey, Request, Space, Token};
use super::response::{Report, Response};
use super::{Store, Tier};
use crate::sync::Mutex;

const MOST_REPORTS: usize = 256;
const MOST_BYTES: usize = 4 << 20;
/// Reports that the listener has not reached by then go back for others.
const PATIENCE: Duration = Duration::from_millis(100);
const RENEWAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// How often a listener that has gone still tries to say what it took.
const LAST_ATTEMPTS: usize = 300;

type Id = (EncodedKey, Token);

/// Those of a store, so that closing it can end them.
#[derive(Default)]
pub(super) struct Listeners {
    desks: Mutex<Vec<Weak<Desk>>>,
    closed: CancellationToken,
}

impl Listeners {
    pub(super) fn end_all(&self) {
        self.closed.cancel();
        let desks = std::mem::take(&mut *self.desks.lock());
        desks.iter().filter_map(Weak::upgrade).for_each(|desk| desk.end());
    }
}

/// The listener's end. Dropping it takes the report that it was working on.
pub(crate) struct Claims(Arc<Desk>);

struct Desk {
    tier: Arc<dyn Tier>,
    space: Arc<Space>,
    state: Mutex<State>,
    listener: AtomicWaker,
    has_asked: Notify,
    has_news: Notify,
    ended: CancellationToken,
}

#[derive(Default)]
struct State {
    ready: VecDeque<Report>,
    /// When `ready` was claimed.
    claimed: Option<Instant>,
    current: Option<Id>,
    taken: Vec<Id>,
    unwanted: Vec<Id>,
    is_asking: bool,
}

impl State {
    /// After a stall, they may be another listener's already.
    fn drop_lapsed(&mut self) {
        if self.claimed.is_some_and(|claimed| claimed.elapsed() > CLAIM / 2) {
            self.ready.clear();
        }
    }

    /// Says how many it gave back.
    fn give_back(&mut self) -> usize {
        self.drop_lapsed();
        let count = self.ready.len();
        self.unwanted.extend(self.ready.drain(..).map(|report| (report.key, report.stamp)));
        count
    }
}

impl Claims {
    pub(crate) fn new(store: &Store, space: &Arc<Space>, runtime: &Handle) -> Self {
        let (tier, space, closed) = (store.tier.clone(), space.clone(), &store.listeners.closed);
        let (state, listener, has_asked, has_news) = Default::default();
        let ended = closed.child_token();
        let desk = Arc::new(Desk { tier, space, state, listener, has_asked, has_news, ended });
        let mut desks = store.listeners.desks.lock();
        desks.retain(|desk| desk.strong_count() > 0);
        desks.push(Arc::downgrade(&desk));
        drop(desks);
        let (served, closed) = (scopeguard::guard(desk.clone(), |desk| desk.end()), closed.clone());
        runtime.spawn(async move {
            tokio::join!(served.claim_when_asked(), served.settle_when_due());
            for _ in 0..LAST_ATTEMPTS {
                if served.settle(false).await || closed.is_cancelled() {
                    break;
                }
                sleep(RETRY_PAUSE).await;
            }
        });
        Self(desk)
    }

    /// Takes the last report, and gives the next.
    pub(crate) fn poll_next(&self, cx: &Context<'_>) -> Poll<Option<Report>> {
        let desk = &*self.0;
        desk.listener.register(cx.waker());
        let state = &mut *desk.state.lock();
        state.taken.extend(state.current.take());
        state.drop_lapsed();
        if desk.ended.is_cancelled() {
            return Poll::Ready(None);
        }
        if let Some(report) = state.ready.pop_front() {
            state.current = Some((report.key.clone(), report.stamp));
            return Poll::Ready(Some(report));
        }
        if !std::mem::replace(&mut state.is_asking, true) {
            desk.has_asked.notify_one();
            desk.has_news.notify_one();
        }
        Poll::Pending
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        let current = state.current.take();
        state.taken.extend(current);
        drop(state);
        self.0.end();
    }
}

impl Desk {
    /// Its last word is queued at once, so that a `close` which follows sends it.
    fn end(&self) {
        self.ended.cancel();
        self.listener.wake();
        self.state.lock().give_back();
        drop(self.tier.call(self.settlements(false).0));
    }

    async fn asked(&self) {
        while !self.state.lock().is_asking {
            self.has_asked.notified().await;
        }
    }

    /// It sizes each claim so that the listener gets through it in time.
    async fn claim_when_asked(&self) {
        let (mut most, mut has_warned) = (1, false);
        while !self.ended.is_cancelled()
            && self.ended.run_until_cancelled(self.asked()).await.is_some()
        {
            let claim = Request::quiet(&self.space, Arc::default(), Action::Claim { most });
            // After an outage, a claim may get through before the word that these were taken.
            let taken = self.state.lock().taken.clone();
            let (mut reports, has_more) = match self.tier.call(vec![claim]).await.pop() {
                Some(Ok(Response::Reports { reports, has_more })) => (reports, has_more),
                Some(Err(cause)) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(table = &*self.space.table, %cause, "cannot get expirations");
                    }
                    // The reply may have been too large.
                    most = 1;
                    self.ended.run_until_cancelled(sleep(RETRY_PAUSE)).await;
                    continue;
                }
                _ => continue,
            };
            has_warned = false;
            reports.retain(|it| {
                !taken.iter().any(|(key, stamp)| it.stamp == *stamp && it.key == *key)
            });
            let pause = self.tier.wait_for_reports(&self.space);
            if let Some(largest) = reports.iter().map(|it| it.key.len() + it.bytes.len()).max() {
                let fitting = self.offer(reports, most).await;
                most = fitting.min(MOST_BYTES / largest.max(1)).clamp(1, MOST_REPORTS);
            }
            if !has_more {
                self.ended.run_until_cancelled(pause).await;
            }
        }
    }

    /// Says how many the listener could get through.
    async fn offer(&self, reports: Vec<Report>, most: usize) -> usize {
        let (count, began) = (reports.len(), Instant::now());
        {
            let state = &mut *self.state.lock();
            (state.ready, state.claimed, state.is_asking) = (reports.into(), Some(began), false);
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
        let answers = self.tier.call(requests).await;
        let mut answers = answers.iter().take(taken);
        let state = &mut *self.state.lock();
        state.taken.retain(|_| answers.next().is_none_or(Result::is_err));
        state.taken.is_empty()
    }

    /// The first are for the reports that were taken, and it says how many those are. A report is
    /// given back only once: later it may be another listener's.
    fn settlements(&self, renews: bool) -> (Vec<Request>, usize) {
        let state = &mut *self.state.lock();
        let taken = state.taken.iter().map(|id| (id.clone(), None));
        let unwanted = state.unwanted.drain(..).map(|id| (id, Some(Duration::ZERO)));
        let current = state.current.clone().filter(|_| renews).map(|id| (id, Some(CLAIM)));
        let settle =
            |((key, stamp), hold)| Request::quiet(&self.space, key, Action::Settle { stamp, hold });
        (taken.chain(unwanted).chain(current).map(settle).collect(), state.taken.len())
    }
}
