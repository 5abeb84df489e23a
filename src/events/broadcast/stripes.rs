//! Where writes stage their events: each thread in a stripe of its own, so that they share no lock.
//!
//! Two events of one key may lie in two stripes. So each has a stamp that gives their order, and
//! the stripes are emptied all at one instant, so that no event leaves before an earlier one.

use std::mem::{replace, take};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::batch::{STAMPS_PER_TICK_BITS, Stamped};
use crate::clock::Tick;
use crate::events::{Burst, PackedEvent};
use crate::sync::{AtomicU64, Mutex, thread_number};

const STRIPES: usize = 32;
/// Beside the stripes' bits: events have left their stripes, and are not yet on the channel.
const IN_TRANSIT: u64 = 1 << STRIPES;

type PaddedLock<T> = CachePadded<Mutex<T>>;

struct EventStripe<K, V> {
    events: Vec<Stamped<K, V>>,
    last_stamp: u64,
    /// Another thread may send a bulk job's events, so its burst goes with them.
    burst: Burst,
    /// How many it had when it was last emptied, and so how much room it takes for the next.
    last_len: usize,
}

pub(super) struct Stripes<K, V> {
    stripes: Box<[PaddedLock<EventStripe<K, V>>]>,
    /// Each shard's last stamp. It changes only under that shard's lock.
    stamps: Box<[CachePadded<AtomicU64>]>,
    /// A bit for each stripe that has events, which changes only under that stripe's lock.
    occupied: AtomicU64,
}

/// Where there are events that have not reached the channel.
#[derive(Clone, Copy)]
pub(super) struct Occupancy(u64);

impl Occupancy {
    pub(super) fn is_any(self) -> bool {
        self.0 != 0
    }

    pub(super) fn has_other_threads(self) -> bool {
        self.0 & !(1 << own_stripe()) != 0
    }
}

#[inline]
fn own_stripe() -> usize {
    thread_number() % STRIPES
}

impl<K, V> Stripes<K, V> {
    pub(super) fn new(shards: usize) -> Self {
        let empty =
            || EventStripe { events: Vec::new(), last_stamp: 0, burst: Burst::NONE, last_len: 1 };
        Self {
            stripes: (0..STRIPES).map(|_| Mutex::new(empty()).into()).collect(),
            stamps: (0..shards).map(|_| CachePadded::default()).collect(),
            occupied: AtomicU64::new(0),
        }
    }

    pub(super) fn occupancy(&self) -> Occupancy {
        Occupancy(self.occupied.load(SeqCst))
    }

    /// Gives the number of events in this thread's stripe. The caller holds the shard's lock.
    #[inline(always)]
    pub(super) fn push(
        &self,
        shard: usize,
        event: Option<PackedEvent<K, V>>,
        burst: Burst,
        now: Tick,
    ) -> usize {
        let (number, of_shard) = (own_stripe(), &self.stamps[shard]);
        let earlier = of_shard.load(Relaxed).max(now << STAMPS_PER_TICK_BITS);
        let stripe = &mut *self.stripes[number].lock();
        if stripe.events.is_empty() {
            stripe.events.reserve_exact(stripe.last_len);
            self.occupied.fetch_or(1 << number, SeqCst);
        }
        let stamp = stripe.last_stamp.max(earlier) + 1;
        of_shard.store(stamp, Relaxed);
        (stripe.last_stamp, stripe.burst) = (stamp, stripe.burst.max(burst));
        stripe.events.push(Stamped { stamp, event });
        stripe.events.len()
    }

    /// Hands all events to `send`, in order. Calls of this take turns. A stripe then takes room for
    /// `most_room` events at most.
    pub(super) fn drain(&self, most_room: usize, send: impl FnOnce(Vec<Stamped<K, V>>, Burst)) {
        let (mut locked, mut bits) = (SmallVec::<[_; 8]>::new(), 0);
        // It ends at an instant at which every stripe is either locked or empty.
        while let others @ 1.. = self.occupied.load(SeqCst) & !bits {
            let number = others.trailing_zeros();
            locked.push(self.stripes[number as usize].lock());
            bits |= 1 << number;
        }
        if bits == 0 {
            return;
        }
        self.occupied.fetch_xor(bits | IN_TRANSIT, SeqCst);
        let (mut runs, mut burst) = (SmallVec::<[_; 8]>::new(), Burst::NONE);
        for mut stripe in locked {
            stripe.last_len = stripe.events.len().min(most_room);
            burst = burst.max(replace(&mut stripe.burst, Burst::NONE));
            runs.push(take(&mut stripe.events));
        }
        send(merge_all(&mut runs), burst);
        self.occupied.fetch_and(!IN_TRANSIT, SeqCst);
    }
}

/// Merges runs that are each in order.
fn merge_all<K, V>(runs: &mut [Vec<Stamped<K, V>>]) -> Vec<Stamped<K, V>> {
    if let [only] = runs {
        return take(only);
    }
    let (left, right) = runs.split_at_mut(runs.len() / 2);
    let mut halves = [left, right].map(|half| merge_all(half).into_iter());
    let mut merged = Vec::with_capacity(halves[0].len() + halves[1].len());
    while let ([left, ..], [right, ..]) = (halves[0].as_slice(), halves[1].as_slice()) {
        // An index and not a branch, which the processor would guess wrong half of the time.
        merged.extend(halves[usize::from(right.stamp < left.stamp)].next());
    }
    halves.into_iter().for_each(|rest| merged.extend(rest));
    merged
}
