//! Filtered subscriptions and watches, which a write serves itself.
//!
//! A write stages its events in its shard's outbox under the shard's lock, which fixes their
//! order, and flushes after unlocking. Flushes of one shard take turns, and each sends all that
//! is staged, so the order holds and a write's events are out when it returns.
//!
//! Lock order: an outbox, the backlogs, an inbox.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, OnceLock};

use dashmap::DashMap;
use foldhash::fast::RandomState;

use super::backlogs::Findings;
use super::host::discard;
use super::inbox::Inbox;
use super::outbox::Staged;
use super::{Burst, Event, Host, Outbox};
use crate::catch_panic::catch_panic;
use crate::clock::Tick;
use crate::hash::KeyHash;
use crate::pace::{charge_next_call, yield_at_next_call};
use crate::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard, block_for, spin_for};
use crate::{Key, Value};

pub(super) type Filter<K, V> = Box<dyn Fn(&Event<K, V>) -> bool + Send + Sync>;
/// By the address of their inbox, so that one of many leaves without a search.
type ListenerGroup<K, V> = Arc<BTreeMap<usize, Arc<Listener<K, V>>>>;

/// The table's end of a filtered subscription or a watch.
pub(super) struct Listener<K, V> {
    keep: Filter<K, V>,
    inbox: Arc<Inbox<K, V>>,
    /// Unset until what was staged for earlier listeners has been sent.
    pub(super) is_listening: AtomicBool,
}

impl<K, V> Drop for Listener<K, V> {
    fn drop(&mut self) {
        self.inbox.close();
    }
}

/// One flush: what its listeners are told, and what it has learnt of them.
struct Flush<'a> {
    host: &'a Host,
    burst: Burst,
    now: Tick,
    findings: Findings,
}

pub(super) struct Listeners<K, V> {
    filtered: AtomicUsize,
    watches: AtomicUsize,
    /// Watches are under their key's hash, and filtered subscriptions under `None`.
    groups: LazyLock<DashMap<Option<KeyHash>, ListenerGroup<K, V>, RandomState>>,
}

impl<K: Key, V: Value> Listeners<K, V> {
    pub(super) fn new() -> Self {
        let (filtered, watches, groups) = Default::default();
        Self { filtered, watches, groups }
    }

    /// Whether any may want an event of this key. A watched key's shard has an outbox.
    #[inline(always)]
    pub(super) fn want(&self, outbox: &OnceLock<Box<Outbox<K, V>>>, hash: KeyHash) -> bool {
        self.filtered.load(SeqCst) != 0
            || self.watches.load(SeqCst) != 0 && outbox.get().is_some() && self.is_watched(hash)
    }

    #[inline(never)]
    fn is_watched(&self, hash: KeyHash) -> bool {
        self.groups.contains_key(&Some(hash))
    }

    fn count_of(&self, watched: Option<KeyHash>) -> &AtomicUsize {
        if watched.is_some() { &self.watches } else { &self.filtered }
    }

    /// The caller holds no lock.
    pub(super) fn flush(&self, host: &Host, outbox: &Outbox<K, V>) {
        let Flush { burst, findings, .. } = host.locked(|| {
            let _turn = lock(&outbox.sending);
            let Staged { events, burst } = outbox.take();
            let now = host.clock.coarse_now().tick;
            let mut flush = Flush { host, burst, now, findings: Findings::default() };
            for (hash, event) in events {
                let event = event.unpack(&host.clock.timeline());
                self.offer(None, &event, &mut flush);
                self.offer(Some(hash), &event, &mut flush);
                discard(event);
            }
            flush
        });
        host.follow_up(&findings);
        // So a loop of writes sends fewer events in its turn than a listener reads in one.
        charge_next_call();
        if findings.is_crowded && burst == Burst::NONE {
            yield_at_next_call();
        }
    }

    /// Shows an event to the filtered subscriptions, or to the watches of one hash.
    #[inline]
    fn offer(&self, watched: Option<KeyHash>, event: &Event<K, V>, flush: &mut Flush<'_>) {
        if self.count_of(watched).load(SeqCst) == 0 {
            return;
        }
        let Some(group) = self.groups.get(&watched).map(|group| group.clone()) else { return };
        for listener in group.values().filter(|listener| listener.is_listening.load(SeqCst)) {
            let Listener { keep, inbox, .. } = &**listener;
            match catch_panic(&flush.host.name, || keep(event).then(|| event.clone())) {
                Some(Some(copy)) => {
                    let pressure = inbox.push(copy, flush.burst, flush.now);
                    flush.host.backlogs.note(inbox, pressure, flush.now, &mut flush.findings);
                }
                Some(None) => {}
                None => inbox.miss(flush.now),
            }
        }
        // If one has left meanwhile, this holds the last of its filter.
        if let Some(last) = Arc::into_inner(group) {
            discard(last);
        }
    }

    /// Counts a listener of all keys, or of those with the `watched` hash. It is not listening yet.
    pub(super) fn add(
        &self,
        watched: Option<KeyHash>,
        inbox: Arc<Inbox<K, V>>,
        keep: Filter<K, V>,
    ) -> Arc<Listener<K, V>> {
        let id = Arc::as_ptr(&inbox).addr();
        let listener = Arc::new(Listener { keep, inbox, is_listening: AtomicBool::new(false) });
        Arc::make_mut(&mut self.groups.entry(watched).or_default()).insert(id, listener.clone());
        self.count_of(watched).fetch_add(1, SeqCst);
        listener
    }

    /// It gives the listener, so that the user's filter is dropped after the lock.
    pub(super) fn remove(
        &self,
        watched: Option<KeyHash>,
        inbox: &Arc<Inbox<K, V>>,
    ) -> Option<Arc<Listener<K, V>>> {
        let (id, count) = (Arc::as_ptr(inbox).addr(), self.count_of(watched).fetch_sub(1, SeqCst));
        let listener = Arc::make_mut(&mut *self.groups.get_mut(&watched)?).remove(&id);
        self.groups.remove_if(&watched, |_, group| group.is_empty());
        if count.is_power_of_two() && self.groups.len() < self.groups.capacity() / 8 {
            self.groups.shrink_to_fit();
        }
        listener
    }
}

/// For a lock under which a filter or a `Clone` runs, since either may wait for another table.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    spin_for(|| mutex.try_lock()).unwrap_or_else(|| block_for(|| mutex.lock()))
}
