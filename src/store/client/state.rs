//! What callers and the store's tasks share.

use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::announcements::Announcements;
use super::queue::{Caller, Queue};
use crate::store::contract::{Backend, Priority, closed};
use crate::store::feed::Feed;
use crate::{Error, ErrorKind};

/// A connection takes several round trips.
const TIMEOUTS_PER_CONNECT: u32 = 4;

pub(super) struct Client<B> {
    pub(super) backend: B,
    pub(super) timeout: Duration,
    pub(super) connect_limit: Duration,
    pub(super) feed: Feed,
    /// When the feed's proof lapses, or why it has none.
    pub(super) proof: Mutex<Result<Instant, Error>>,
    queue: Mutex<Queue>,
    /// Each wakes a runner of its `Priority`.
    work: [Notify; 2],
    /// Each wakes the task that repeats one `TargetKind`.
    pub(super) repeat_is_due: [Notify; 3],
    pub(super) announcements: Mutex<Announcements>,
    /// Wakes the task that sends them.
    pub(super) has_announcements: Notify,
    /// Wakes the callers of `flush`.
    pub(super) has_announced: Notify,
    /// The runners that are handing out answers.
    pub(super) runners_waking: AtomicUsize,
    last_recycled: Mutex<Instant>,
    pub(super) closing: CancellationToken,
    pub(super) ended: CancellationToken,
}

impl<B: Backend> Client<B> {
    pub(super) fn new(backend: B, timeout: Duration) -> Self {
        Self {
            queue: Mutex::new(Queue::new(timeout, backend.width())),
            backend,
            timeout,
            connect_limit: timeout * TIMEOUTS_PER_CONNECT,
            feed: Feed::default(),
            proof: Mutex::new(Err(Error::new(ErrorKind::Store, "the store has not connected yet"))),
            work: Default::default(),
            repeat_is_due: Default::default(),
            announcements: Mutex::default(),
            has_announcements: Notify::new(),
            has_announced: Notify::new(),
            runners_waking: AtomicUsize::new(0),
            last_recycled: Mutex::new(Instant::now()),
            closing: CancellationToken::new(),
            ended: CancellationToken::new(),
        }
    }

    /// The one place that locks the queue. Whoever must hear of the edit is woken afterwards.
    pub(super) fn with_queue<T>(&self, edit: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = self.queue.lock();
        let result = edit(&mut queue);
        let wakeups = queue.take_wakeups();
        drop(queue);
        for delivery in wakeups.deliveries {
            delivery.send();
        }
        for priority in wakeups.runners.into_iter().flatten() {
            self.work(priority).notify_one();
        }
        for (repeater, is_due) in self.repeat_is_due.iter().zip(wakeups.repeaters) {
            if is_due {
                repeater.notify_one();
            }
        }
        result
    }

    pub(super) fn work(&self, priority: Priority) -> &Notify {
        &self.work[priority as usize]
    }

    /// The task ends with the store.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.ended.clone().run_until_cancelled_owned(task));
    }

    /// Why a call would fail at once.
    pub(super) fn refusal(&self, caller: Caller) -> Option<Error> {
        if caller == Caller::User && self.closing.is_cancelled() {
            return Some(closed());
        }
        self.backend.liveness().outage.borrow().clone()
    }

    /// Fails the calls that wait, and later ones until `reconnect` gets through.
    pub(super) fn begin_outage(&self, cause: &Error) {
        let is_new = self.backend.liveness().outage.send_if_modified(|outage| {
            let is_new = outage.is_none();
            outage.get_or_insert_with(|| cause.clone());
            is_new
        });
        if is_new {
            tracing::warn!(%cause, "the shared store is unavailable");
            self.with_queue(|queue| queue.fail_all(cause));
        }
    }

    /// An outage for good.
    pub(super) fn end(&self, cause: Error) {
        self.backend.liveness().outage.send_replace(Some(cause.clone()));
        self.with_queue(|queue| queue.fail_all(&cause));
        self.backend.recycle();
        self.announcements.lock().must_warn = true;
        self.ended.cancel();
    }

    pub(super) fn recycle(&self) {
        *self.last_recycled.lock() = Instant::now();
        self.backend.recycle();
    }

    pub(super) fn has_recycled_since(&self, moment: Instant) -> bool {
        *self.last_recycled.lock() > moment
    }
}
