//! What writes and subscriptions share: the stripes, the channel, and the signals between them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use crossbeam_utils::CachePadded;

use super::batch::EventBatch;
use super::channel::Channel;
use super::stripes::Stripes;
use super::subscriber::Subscriber;
use crate::clock::Tick;
use crate::events::backlogs::Findings;
use crate::events::{Buffer, Burst, Host, PackedEvent};
use crate::pace::{charge_a_quarter, charge_next_call, yield_at_next_call};
use crate::sync::{AtomicU32, Mutex};
use crate::{Key, Value};

/// A subscriber that stops may keep the batch in its hand, and each stripe may hold one more.
const LONGEST_BATCH: usize = 256;
/// A buffer holds at least this many batches, so that a subscriber can be seen to fall behind.
const BATCHES_PER_BUFFER: usize = 8;

/// A subscriber may be waiting.
const AWAITED: u32 = 1;
/// A subscriber was short of the processor at the last check, so writers yield.
const CROWDED: u32 = 1 << 1;
/// A subscriber had only its buffer at the last check, so writers take short turns.
const TIGHT: u32 = 1 << 2;
/// There is no subscriber to take what a late write stages.
const DESERTED: u32 = 1 << 3;
/// The table is gone.
const CLOSED: u32 = 1 << 4;

pub(in crate::events) struct Broadcast<K, V> {
    pub(super) host: Arc<Host>,
    pub(super) stripes: Stripes<K, V>,
    batch_len: usize,
    /// While it is 0, a write has nothing more to do.
    signals: AtomicU32,
    channel: CachePadded<Mutex<Channel<K, V>>>,
}

impl<K, V> Broadcast<K, V> {
    pub(in crate::events) fn close(&self) {
        self.signals.fetch_or(CLOSED, SeqCst);
        self.wake_subscribers();
    }

    fn wake_subscribers(&self) {
        let wakers = self.channel.lock().take_wakers(self.host.clock.coarse_now().tick);
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl<K: Key, V: Value> Broadcast<K, V> {
    pub(in crate::events) fn new(host: Arc<Host>, buffer: Buffer, shards: usize) -> Self {
        let buffer = Buffer { events: buffer.events.next_power_of_two(), ..buffer };
        Self {
            host,
            stripes: Stripes::new(shards),
            batch_len: ((buffer.events + buffer.slack) / BATCHES_PER_BUFFER)
                .clamp(1, LONGEST_BATCH),
            signals: AtomicU32::new(DESERTED),
            channel: Mutex::new(Channel::new(buffer)).into(),
        }
    }

    /// It says whether the stripe is full. The caller holds the shard's lock.
    #[inline(always)]
    pub(in crate::events) fn stage(
        &self,
        shard: usize,
        event: Option<PackedEvent<K, V>>,
        burst: Burst,
        now: Tick,
    ) -> bool {
        self.stripes.push(shard, event, burst, now) >= self.batch_len
    }

    /// For a write that has staged events, and has unlocked its shard.
    #[inline(always)]
    pub(in crate::events) fn after_write(&self, is_full: bool, is_bulk: bool) {
        // So a loop of writes sends fewer events in its turn than a subscriber reads in one.
        charge_a_quarter();
        let signals = self.signals.load(SeqCst);
        if signals != 0 || is_full || is_bulk {
            self.attend(signals, is_full, is_bulk);
        }
    }

    #[inline(never)]
    fn attend(&self, signals: u32, is_full: bool, is_bulk: bool) {
        // Before the send, so that a subscriber which has waited counts as keeping up.
        if signals & AWAITED != 0 && self.signals.fetch_and(!AWAITED, SeqCst) & AWAITED != 0 {
            self.wake_subscribers();
        }
        if is_full || is_bulk || signals & DESERTED != 0 {
            self.send_staged();
        }
        if signals & TIGHT != 0 {
            charge_next_call();
        }
        if !is_bulk && self.signals.load(SeqCst) & CROWDED != 0 {
            yield_at_next_call();
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.signals.load(SeqCst) & CLOSED != 0
    }

    /// Has the next write wake the subscribers. One has caught up, so writers need not yield until
    /// a check finds another that is behind.
    pub(super) fn note_waiting(&self) {
        _ = self.signals.fetch_update(SeqCst, SeqCst, |signals| Some(signals & !CROWDED | AWAITED));
    }

    /// When it returns, the events of all writes that had ended are on the channel.
    pub(super) fn send_staged(&self) {
        let findings = self.host.locked(|| self.send_on(&mut self.channel.lock()));
        self.host.follow_up(&findings);
    }

    fn send_on(&self, channel: &mut Channel<K, V>) -> Findings {
        let (mut findings, mut has_checked) = (Findings::default(), false);
        self.stripes.drain(self.batch_len, |mut events, burst| {
            let now = self.host.clock.coarse_now().tick;
            let mut send = |events| {
                let batch = EventBatch { events, burst };
                has_checked |= channel.send(batch, now, &self.host.backlogs, &mut findings);
            };
            if events.len() <= self.batch_len {
                return send(events);
            }
            let mut rest = events.drain(..);
            while rest.len() > 0 {
                send(rest.by_ref().take(self.batch_len).collect());
            }
        });
        if has_checked {
            self.signal(CROWDED, findings.is_crowded);
            self.signal(TIGHT, findings.lacks_slack);
        }
        findings
    }

    /// It writes only to change the signal, since every write reads it.
    fn signal(&self, signal: u32, is_on: bool) {
        let change =
            |old| Some(if is_on { old | signal } else { old & !signal }).filter(|new| *new != old);
        _ = self.signals.fetch_update(SeqCst, SeqCst, change);
    }

    /// What was staged before goes to the earlier subscribers only.
    pub(super) fn join(&self) -> Arc<Subscriber<K, V>> {
        let (findings, subscriber) = self.host.locked(|| {
            let mut channel = self.channel.lock();
            self.signal(DESERTED, false);
            (self.send_on(&mut channel), channel.subscribe(self.host.clock.coarse_now().tick))
        });
        self.host.follow_up(&findings);
        subscriber
    }

    /// The caller is within `Host::discarding`.
    pub(super) fn leave(&self, subscriber: &Arc<Subscriber<K, V>>) {
        let mut channel = self.channel.lock();
        channel.unsubscribe(subscriber, self.host.clock.coarse_now().tick);
        if channel.is_deserted() {
            // In this order, so that a write which stages later sends that itself.
            self.signal(DESERTED, true);
            self.send_on(&mut channel);
        }
    }
}
