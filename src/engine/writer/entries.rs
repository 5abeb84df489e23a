//! The one place where an entry is put in or taken out.

use std::mem::swap;
use std::ptr;

use dashmap::SharedValue;
use scopeguard::{ScopeGuard, guard};

use super::Writer;
use super::tagging::label;
use crate::clock::{NEVER, Tick};
use crate::engine::effects::{Effects, Garbage};
use crate::engine::shard::{Pair, is_key, rehash};
use crate::engine::{KeyState, Slot};
use crate::events::{EventKind, PackedEvent};
use crate::eviction::{Decision, Share};
use crate::expiry::{Flag, Metadata};
use crate::hash::{KeyHash, Query};
use crate::stats::Counter;
use crate::tags::{Label, Tags};
use crate::{Key, Value};

impl<K: Key, V: Value> Writer<'_, K, V> {
    /// The key's live entry. A due one leaves first.
    #[inline]
    pub(crate) fn live(&mut self, hash: KeyHash, key: impl Query<K>) -> Option<(&K, &Slot<V>)> {
        if self.find(hash, key)?.1.meta.deadline_at(self.now) <= self.now {
            self.reap_hash(hash, None);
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

    /// Stores an entry as a write does. If that replaces a live one, `new` is left with it. The
    /// caller owns `new`, so that whatever is left in it is dropped after the lock.
    #[inline(always)]
    pub(crate) fn put(&mut self, new: &mut Option<(K, Slot<V>)>, share: Share) {
        let (engine, Some((key, slot))) = (self.effects.engine, &mut *new) else { return };
        let label = label(engine.tagging.as_ref(), key, &slot.value);
        let share = engine.full_share(share, &slot.meta, &label);
        if self.revoke(slot.hash, &*key) {
            return self.replace(&*key, slot, share, label);
        }
        if self.effects.is_heard(slot.hash) {
            let (key, value, meta) = (key.clone(), slot.value(), slot.meta.clone());
            // After the clones, which may panic, and before a subscriber can hear of it.
            engine.counters.add(Counter::Added, 1);
            self.effects
                .announce(slot.hash, PackedEvent { kind: EventKind::Added, key, value, meta });
        } else {
            engine.counters.add(Counter::Added, 1);
        }
        let Some((key, slot)) = new.take() else { return };
        match label {
            None => self.install(key, slot, share, NEVER),
            Some(label) => self.install_tagged(key, slot, share, label),
        }
    }

    #[inline(never)]
    fn install_tagged(&mut self, key: K, slot: Slot<V>, share: Share, label: (K, Tags)) {
        let (hash, outdated) = (slot.hash, self.outdated_tag(&label.1));
        if !self.tag(hash, label) {
            return self.discard(key, slot, Counter::Evicted);
        }
        self.install(key, slot, share, NEVER);
        if let Some(tag) = outdated {
            self.delete_tagged(hash, &tag, |_, _| {});
        }
    }

    /// Swaps `new` with the key's live entry.
    pub(in crate::engine) fn replace(
        &mut self,
        key: impl Query<K>,
        new: &mut Slot<V>,
        share: Share,
        label: Label<K>,
    ) {
        let (hash, now) = (new.hash, self.now);
        let fits = label.as_ref().is_none_or(|(_, tags)| tags.is_some());
        let stays = self.change(hash, key, |effects, key, slot| {
            if effects.is_heard(hash) {
                let (key, value) = (key.clone(), new.value());
                // If the next clone panics, this copy is dropped after the lock.
                let value = guard(value, |value| effects.drop_later(Some(Garbage::Value(value))));
                let kind = EventKind::Replaced { old: slot.value() };
                let (value, meta) = (ScopeGuard::into_inner(value), new.meta.clone());
                effects.announce(hash, PackedEvent { kind, key, value, meta });
            }
            let has_reservation = effects.engine.inherit_reservation(slot, &mut new.meta, share);
            new.reservation = slot.reservation;
            swap(slot, new);
            fits && slot.meta.is_live(now)
                && (has_reservation || effects.reserve(&mut slot.reservation, hash, share))
        });
        match label {
            Some(label) if stays || !fits => {
                let outdated = self.outdated_tag(&label.1);
                self.tag(hash, label);
                if let Some(tag) = outdated {
                    self.delete_tagged(hash, &tag, |_, _| {});
                }
            }
            label => self.effects.drop_later(label.map(|(key, _)| Garbage::Key(key))),
        }
    }

    /// Gives the key's live entry new times.
    pub(crate) fn retime(&mut self, hash: KeyHash, key: impl Query<K>, mut meta: Metadata) {
        let is_live = meta.is_live(self.now);
        self.change(hash, key, |effects, key, slot| {
            let engine = effects.engine;
            let changes_size = engine.counts_bytes && meta.heap_bytes() != slot.meta.heap_bytes();
            let share = changes_size.then(|| {
                let label = label(engine.tagging.as_ref(), key, &slot.value);
                let share = engine.full_share(engine.share(key, &slot.value), &meta, &label);
                effects.drop_later(label.map(|(key, _)| Garbage::Key(key)));
                share
            });
            for flag in [Flag::Seen, Flag::KeyState] {
                meta.set(flag, slot.meta.has(flag));
            }
            slot.meta = meta;
            is_live && share.is_none_or(|share| effects.reserve(&mut slot.reservation, hash, share))
        });
    }

    /// `edit` says whether the entry may stay, and so does this. It is changed where it lies,
    /// since taking it out would write to cache lines that every search of the shard reads.
    fn change(
        &mut self,
        hash: KeyHash,
        key: impl Query<K>,
        edit: impl FnOnce(&mut Effects<'_, K, V>, &K, &mut Slot<V>) -> bool,
    ) -> bool {
        let Some((key, slot)) = self.entries.get_mut(hash.wide(), is_key(hash, key)) else {
            return false;
        };
        let (filed, address) = (slot.get().meta.deadline(), ptr::from_ref(slot));
        let stays = edit(&mut self.effects, key, slot.get_mut());
        let deadline = slot.get().meta.deadline();
        if stays && deadline < filed {
            self.file_timer(hash, deadline);
        } else if !stays && let Some((key, slot)) = self.take(hash, |at| ptr::eq(&at.1, address)) {
            self.discard(key, slot, Counter::Evicted);
        }
        stays
    }

    /// Puts an entry in the map, unless it is due or too heavy. It has a timer due by `filed`.
    #[inline(always)]
    pub(in crate::engine) fn install(
        &mut self,
        key: K,
        mut slot: Slot<V>,
        share: Share,
        filed: Tick,
    ) {
        if slot.meta.is_live(self.now)
            && self.effects.reserve(&mut slot.reservation, slot.hash, share)
        {
            self.insert(key, slot, filed);
        } else {
            self.discard(key, slot, Counter::Evicted);
        }
    }

    #[inline]
    pub(super) fn insert(&mut self, key: K, slot: Slot<V>, filed: Tick) {
        let (hash, deadline) = (slot.hash, slot.meta.deadline());
        self.entries.insert(hash.wide(), (key, SharedValue::new(slot)), rehash);
        self.note_new_length();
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
        self.depart(key, slot, Counter::Deleted, copy.is_some()).or(copy)
    }

    /// A `delete` for a caller that has no use for the value.
    pub(crate) fn delete_unseen(&mut self, hash: KeyHash, key: &K) {
        self.revoke(hash, key);
        if let Some((key, slot)) = self.take(hash, is_key(hash, key)) {
            self.discard(key, slot, Counter::Deleted);
        }
    }

    /// Does what the policy decided about an entry or a key state, unless that has left already.
    #[inline(always)]
    pub(in crate::engine) fn carry_out(
        &mut self,
        Decision { hash, reservation, is_victim }: Decision,
    ) {
        let is_meant = |(_, slot): &Pair<K, V>| {
            slot.get().reservation == reservation && slot.get().hash == hash
        };
        if !is_victim {
            // The write lock has waited for any reader that saw the count while it was full.
            if let Some((_, slot)) = self.entries.get_mut(hash.wide(), is_meant) {
                slot.get_mut().meta.set(Flag::UsesFull, false);
            }
            return;
        }
        match self.take(hash, is_meant) {
            Some((key, slot)) => self.discard(key, slot, Counter::Evicted),
            None => {
                _ = self.edit_states(
                    hash,
                    |state| state.reservation == reservation,
                    KeyState::forget,
                )
            }
        }
    }

    /// Deletes every entry, and says how many there were.
    pub(in crate::engine) fn clear(&mut self) -> usize {
        self.edit_all_states(KeyState::revoke);
        self.drain(|writer, key, slot| writer.discard(key, slot, Counter::Deleted))
    }

    /// Revokes every load and `compute`, removes every entry, and says how many there were.
    pub(in crate::engine) fn wipe(&mut self, stale_since: Option<Tick>) -> usize {
        let keeps_stale = stale_since.is_some();
        let revoke = if keeps_stale { KeyState::revoke_but_keep_stale } else { KeyState::revoke };
        self.edit_all_states(revoke);
        match stale_since {
            // Draining would give an unused shard its side data.
            _ if self.entries.is_empty() => 0,
            Some(since) => self.drain(|writer, key, slot| writer.expire_at(key, slot, since)),
            None => self.drain(|writer, key, slot| writer.discard(key, slot, Counter::Deleted)),
        }
    }

    /// Takes out every entry, hands it to `dispose`, and says how many there were.
    pub(in crate::engine) fn drain(&mut self, dispose: impl Fn(&mut Self, K, Slot<V>)) -> usize {
        // With the side data locked, the timers are tidied afterwards.
        self.side();
        let entries = std::mem::take(&mut *self.entries).into_iter();
        entries.map(|(key, slot)| dispose(self, key, slot.into_inner())).count()
    }

    /// Accounts for an entry that reached its deadline, and that no write bars from being stale.
    #[inline]
    pub(super) fn expire(&mut self, key: K, slot: Slot<V>) {
        self.expire_at(key, slot, self.now);
    }

    /// It counts as stale from its deadline, or from `latest` if that is earlier.
    #[inline]
    fn expire_at(&mut self, key: K, mut slot: Slot<V>, latest: Tick) {
        if self.effects.engine.loading.stale_if_error != 0 {
            self.keep_stale(&key, &mut slot, latest);
        }
        self.discard(key, slot, Counter::Expired);
    }

    /// An entry that is due leaves as expired, whatever the cause.
    #[inline(always)]
    pub(super) fn discard(&mut self, key: K, slot: Slot<V>, cause: Counter) {
        let cause = if slot.meta.is_live(self.now) { cause } else { Counter::Expired };
        let is_heard = self.effects.is_heard(slot.hash);
        let value = self.depart(key, slot, cause, is_heard);
        self.effects.drop_later(value.map(Garbage::Value));
    }

    /// Accounts for an entry that is out of the map, under the counter of its `cause`. It gives
    /// back the value, unless that went into the event.
    #[inline(always)]
    fn depart(&mut self, key: K, mut slot: Slot<V>, cause: Counter, is_heard: bool) -> Option<V> {
        let engine = self.effects.engine;
        engine.counters.add(cause, 1);
        self.note_new_length();
        self.effects.release(&mut slot.reservation);
        if slot.meta.has(Flag::KeyState) {
            self.end_pause(slot.hash);
        }
        if engine.tagging.is_some() {
            self.untag_unless_stale(slot.hash, &key);
        }
        if !is_heard {
            self.effects.drop_later(Some(Garbage::Key(key)));
            return Some(slot.value);
        }
        let kind = match cause {
            Counter::Deleted => EventKind::Deleted,
            Counter::Expired => EventKind::Expired,
            _ => EventKind::Evicted,
        };
        let Slot { value, meta, hash, .. } = slot;
        self.effects.announce(hash, PackedEvent { kind, key, value, meta });
        None
    }
}
