//! The one place where an entry is put in or taken out.

use std::mem::{replace, swap};

use dashmap::SharedValue;
use scopeguard::{ScopeGuard, guard};

use super::Writer;
use crate::clock::{MILLISECOND, NEVER, Tick};
use crate::engine::key_state::KeyState;
use crate::engine::shard::{Pair, Slot, is_key, rehash};
use crate::eviction::Victim;
use crate::expiry::Metadata;
use crate::hash::{KeyHash, Query};
use crate::stats::Counter;
use crate::{Event, Key, Value};

#[derive(Clone, Copy)]
enum Cause {
    Deleted,
    Expired,
    Evicted,
}

impl<K: Key, V: Value> Writer<'_, K, V> {
    /// The key's live entry. A due one leaves first.
    #[inline]
    pub(crate) fn live(&mut self, hash: KeyHash, key: impl Query<K>) -> Option<(&K, &Slot<V>)> {
        if self.find(hash, key)?.1.meta.deadline() <= self.now + MILLISECOND {
            self.reap_hash(hash);
        }
        self.find(hash, key)
    }

    #[inline]
    fn find(&self, hash: KeyHash, key: impl Query<K>) -> Option<(&K, &Slot<V>)> {
        self.entries.get(hash.wide(), is_key(hash, key)).map(|(key, slot)| (key, slot.get()))
    }

    #[inline]
    pub(super) fn take(
        &mut self,
        hash: KeyHash,
        wanted: impl Fn(&Pair<K, V>) -> bool,
    ) -> Option<(K, Slot<V>)> {
        self.entries.remove_entry(hash.wide(), wanted).map(|(key, slot)| (key, slot.into_inner()))
    }

    /// Swaps `new` with the key's entry if that changes nothing else, and says whether it did.
    #[inline]
    pub(crate) fn overwrite(&mut self, key: &K, new: &mut Slot<V>, weight: u64) -> bool {
        let found = self.entries.get_mut(new.hash.wide(), is_key(new.hash, key));
        let Some(old) = found.map(|(_, slot)| slot.get_mut()) else { return false };
        let budget = self.effects.engine.budget.get();
        // The old entry is surely live, its timer serves the new one, and nobody else cares.
        let is_plain = (self.now + MILLISECOND..=new.meta.deadline())
            .contains(&old.meta.deadline())
            && !old.meta.has_key_state()
            && !self.effects.is_heard(old.hash)
            && budget.is_none_or(|budget| budget.weight_of(old.seat) == weight);
        if is_plain {
            budget.inspect(|budget| budget.touch(old.seat));
            new.seat = old.seat;
            swap(old, new);
        }
        is_plain
    }

    /// Stores an entry as a write does, and gives the live value that it replaced. It takes the
    /// writer, so that the lock is released before the key or a value is dropped.
    #[inline]
    pub(crate) fn put(self, key: K, mut slot: Slot<V>, weight: u64) -> Option<V> {
        let mut writer = self;
        if writer.revoke(slot.hash, &key) {
            writer.replace(&key, &mut slot, weight);
            return Some(slot.value);
        }
        let engine = writer.effects.engine;
        if writer.effects.is_heard(slot.hash) {
            let event = Event::Added { key: key.clone(), entry: engine.describe(&slot) };
            writer.effects.announce(slot.hash, event);
        }
        engine.counters.add(Counter::Added, 1);
        writer.install(key, slot, Some(weight), NEVER);
        None
    }

    /// Swaps `new` with the key's live entry.
    pub(crate) fn replace(&mut self, key: impl Query<K>, new: &mut Slot<V>, weight: u64) {
        let (hash, effects) = (new.hash, &mut self.effects);
        if effects.is_heard(hash)
            && let Some((key, old)) = self.entries.get(hash.wide(), is_key(hash, key))
        {
            let (key, entry) = (key.clone(), effects.engine.describe(new));
            // If the next clone panics, this copy is dropped after the lock.
            let entry = guard(entry, |entry| effects.drop_later(None, Some(entry.value)));
            let (old, entry) = (old.get().value.clone(), ScopeGuard::into_inner(entry));
            effects.announce(hash, Event::Replaced { key, entry, old });
        }
        let Some((key, mut slot)) = self.take(hash, is_key(hash, key)) else { return };
        new.seat = slot.seat;
        swap(&mut slot, new);
        self.install(key, slot, Some(weight), new.meta.deadline());
    }

    /// Gives the key's live entry new times.
    pub(crate) fn retime(&mut self, hash: KeyHash, key: impl Query<K>, meta: Metadata) {
        let Some((key, mut slot)) = self.take(hash, is_key(hash, key)) else { return };
        let filed = replace(&mut slot.meta, meta).deadline();
        self.install(key, slot, None, filed);
    }

    /// Puts an entry in the map, unless it is due or too heavy. It has a timer due by `filed`.
    #[inline]
    pub(in crate::engine) fn install(
        &mut self,
        key: K,
        mut slot: Slot<V>,
        weight: Option<u64>,
        filed: Tick,
    ) {
        let (hash, deadline) = (slot.hash, slot.meta.deadline());
        if deadline <= self.now {
            return self.discard(key, slot, Cause::Expired);
        }
        if weight.is_some_and(|weight| !self.effects.reseat(&mut slot.seat, hash, weight)) {
            return self.discard(key, slot, Cause::Evicted);
        }
        self.entries.insert(hash.wide(), (key, SharedValue::new(slot)), rehash);
        if deadline < filed {
            self.file_timer(hash, deadline);
        }
    }

    /// Deletes the key as a write does, and gives its live value.
    pub(crate) fn delete(&mut self, hash: KeyHash, key: impl Query<K>) -> Option<V> {
        self.revoke(hash, key);
        let (_, slot) = self.find(hash, key)?;
        let copy = self.effects.is_heard(hash).then(|| slot.value.clone());
        let (key, slot) = self.take(hash, is_key(hash, key))?;
        self.depart(key, slot, Cause::Deleted, copy.is_some()).or(copy)
    }

    /// A `delete` for a caller that has no use for the value.
    pub(crate) fn delete_unseen(&mut self, hash: KeyHash, key: &K) {
        self.revoke(hash, key);
        if let Some((key, slot)) = self.take(hash, is_key(hash, key)) {
            self.discard(key, slot, Cause::Deleted);
        }
    }

    /// Takes out an entry or a key state that the policy chose, unless it has left already.
    #[inline]
    pub(in crate::engine) fn evict(&mut self, Victim { hash, seat }: Victim) {
        match self.take(hash, |(_, slot)| slot.get().seat == seat && slot.get().hash == hash) {
            Some((key, slot)) => self.discard(key, slot, Cause::Evicted),
            None => _ = self.edit_states(hash, |state| state.seat == seat, KeyState::forget),
        }
    }

    /// Deletes every entry, and says how many there were.
    pub(in crate::engine) fn clear(&mut self) -> usize {
        self.revoke_all();
        self.drain(|writer, key, slot| writer.discard(key, slot, Cause::Deleted))
    }

    /// Takes out every entry, hands it to `dispose`, and says how many there were.
    pub(crate) fn drain(&mut self, dispose: fn(&mut Self, K, Slot<V>)) -> usize {
        self.exact_now();
        let entries = std::mem::take(&mut *self.entries).into_iter();
        entries.map(|(key, slot)| dispose(self, key, slot.into_inner())).count()
    }

    /// Accounts for an entry that reached its deadline, and that no write bars from being stale.
    #[inline]
    pub(crate) fn expire(&mut self, key: K, mut slot: Slot<V>) {
        if self.effects.engine.loading.stale_if_error != 0 {
            self.keep_stale(&key, &mut slot);
        }
        self.discard(key, slot, Cause::Expired);
    }

    /// An entry that is due leaves as expired, whatever the cause.
    #[inline]
    fn discard(&mut self, key: K, slot: Slot<V>, cause: Cause) {
        let cause = if slot.meta.is_live(self.now) { cause } else { Cause::Expired };
        let is_heard = self.effects.is_heard(slot.hash);
        let value = self.depart(key, slot, cause, is_heard);
        self.effects.drop_later(None, value);
    }

    /// Accounts for an entry that is out of the map. It gives back the value, unless that went
    /// into the event.
    #[inline]
    fn depart(&mut self, key: K, mut slot: Slot<V>, cause: Cause, is_heard: bool) -> Option<V> {
        let engine = self.effects.engine;
        engine.counters.add(Counter::Removed, 1);
        match cause {
            Cause::Deleted => {}
            Cause::Expired => _ = engine.counters.add(Counter::Expired, 1),
            Cause::Evicted => _ = engine.counters.add(Counter::Evicted, 1),
        }
        self.effects.unseat(&mut slot.seat);
        if slot.meta.has_key_state() {
            self.end_pause(slot.hash);
        }
        if !is_heard {
            self.effects.drop_later(Some(key), None);
            return Some(slot.value);
        }
        let entry = slot.meta.describe(slot.value, &engine.clock);
        let event = match cause {
            Cause::Deleted => Event::Deleted { key, entry },
            Cause::Expired => Event::Expired { key, entry },
            Cause::Evicted => Event::Evicted { key, entry },
        };
        self.effects.announce(slot.hash, event);
        None
    }
}
