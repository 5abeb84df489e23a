//! Applies one feed's proofs and invalidations to one local table.

use std::sync::{Arc, Weak};

use tokio::time::Instant;

use crate::clock::{Clock, NEVER, SECOND, Tick};
use crate::engine::{Engine, FeedNews, FollowUp, Measured, Trust, TrustState};
use crate::pace::Steps;
use crate::{Key, Value};

/// The life of an entry that no invalidation can be relied on to remove.
pub(crate) const UNPROVED_LIFE: Tick = SECOND;

#[derive(Clone, Copy)]
pub(crate) enum Proof {
    Lost,
    /// Lost on purpose, which is no cause for a warning.
    Closed,
    /// No invalidation has been missed, and the feed may be relied on until then, or for ever.
    Until(Option<Instant>),
}

/// A table of any key and value types.
trait Followed: Measured {
    fn trust(&self) -> &Trust;
    fn follow_up(&self, follow_up: FollowUp);
    fn run_soon(&self, steps: Steps);
}

impl<K: Key, V: Value> Followed for Engine<K, V> {
    fn trust(&self) -> &Trust {
        &self.trust
    }

    fn follow_up(&self, follow_up: FollowUp) {
        Engine::follow_up(self, follow_up);
    }

    fn run_soon(&self, steps: Steps) {
        Engine::run_soon(self, steps);
    }
}

/// Removes the key's entry and what is remembered of it, and revokes its load.
pub(crate) fn drop_key<K: Key, V: Value>(engine: &Engine<K, V>, key: &K) {
    let hash = engine.hash(key);
    engine.write(hash).delete_unseen(hash, key);
}

pub(crate) struct Follower {
    table: Weak<dyn Followed>,
    clock: Clock,
    /// The feed's number among those of the table.
    feed: usize,
}

impl Follower {
    /// It has no proof yet. Without one, the table is wiped after each `UNPROVED_LIFE`.
    pub(crate) fn new<K: Key, V: Value>(engine: &Engine<K, V>) -> Self {
        Self::with_unproved_life(engine, UNPROVED_LIFE)
    }

    /// For a table that itself keeps each entry to `longest_life`.
    pub(crate) fn of_copies<K: Key, V: Value>(engine: &Engine<K, V>) -> Self {
        Self::with_unproved_life(engine, NEVER)
    }

    fn with_unproved_life<K: Key, V: Value>(engine: &Engine<K, V>, life: Tick) -> Self {
        let mut feed = 0;
        let follow_up = engine.trust.lock().edit(|state| {
            feed = state.add_feed(life);
            None
        });
        engine.follow_up(follow_up);
        Self { table: engine.weak.clone(), clock: engine.clock, feed }
    }

    /// The most that an entry which is stored now may live.
    pub(crate) fn longest_life(&self) -> Tick {
        let is_proved = self.table.upgrade().is_some_and(|table| table.trust().is_proved());
        if is_proved { NEVER } else { UNPROVED_LIFE }
    }

    pub(crate) fn set_proof<'a>(followers: impl IntoIterator<Item = &'a Self>, proof: Proof) {
        Self::edit_together(followers, |follower, state| {
            let (feed, now) = (follower.feed, follower.clock.now());
            match proof {
                Proof::Lost => state.disprove(feed, now),
                Proof::Closed => state.disprove(feed, now).and(None),
                Proof::Until(None) => state.prove(feed, NEVER, now),
                Proof::Until(Some(until)) => state.prove(feed, follower.clock.tick(until), now),
            }
        });
    }

    /// Removes every entry, and revokes every load.
    pub(crate) fn drop_all<'a>(followers: impl IntoIterator<Item = &'a Self>) {
        Self::edit_together(followers, |follower, state| {
            state.begin_wipe(follower.clock.now(), None);
            None
        });
    }

    /// For invalidating a tag.
    pub(crate) fn table(&self) -> Option<Arc<dyn Measured>> {
        self.table.upgrade().map(|table| table as _)
    }

    /// A small job is done at once, and a large one in the table's tasks.
    pub(crate) fn run_soon(&self, steps: Steps) {
        match self.table.upgrade() {
            Some(table) => table.run_soon(steps),
            None => steps.for_each(drop),
        }
    }

    /// No table loads again until all have had the edit. Otherwise one could keep a value that was
    /// made from another's entry, just before that left.
    fn edit_together<'a>(
        followers: impl IntoIterator<Item = &'a Self>,
        edit: impl Fn(&Self, &mut TrustState) -> Option<FeedNews>,
    ) {
        let with_table = |follower: &'a Self| Some((follower.table.upgrade()?, follower));
        let mut living = Vec::from_iter(followers.into_iter().filter_map(with_table));
        // Everyone locks them in this order.
        living.sort_by_key(|(table, _)| Arc::as_ptr(table).addr());

        let (mut guards, mut follow_ups) = (Vec::new(), Vec::new());
        for of_one_table in living.chunk_by(|(one, _), (other, _)| Arc::ptr_eq(one, other)) {
            let mut guard = of_one_table[0].0.trust().lock();
            for (table, follower) in of_one_table {
                follow_ups.push((table, guard.edit(|state| edit(follower, state))));
            }
            guards.push(guard);
        }
        drop(guards);
        for (table, follow_up) in follow_ups {
            table.follow_up(follow_up);
        }
    }
}
