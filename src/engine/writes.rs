//! Writes to one key.

use super::key_state::Retiming;
use super::shard::is_key;
use super::telling::tell_nobody;
use super::writer::{Locked, label};
use super::{Engine, Slot, Writer};
use crate::clock::MILLISECOND;
use crate::events::{Burst, EventKind, Origin, PackedEvent, UnsentEvents};
use crate::eviction::Share;
use crate::expiry::{Flag, Limits, Metadata};
use crate::hash::{KeyHash, Query};
use crate::{Entry, Expiry, Key, Value};

impl<K: Key, V: Value> Engine<K, V> {
    #[inline]
    pub(crate) fn set(&self, key: K, value: V, expiry: Expiry) -> Option<V> {
        if self.peers.get().is_some() {
            return self.set_and_tell(key, value, expiry);
        }
        self.set_here(key, value, expiry)
    }

    #[inline(never)]
    fn set_and_tell(&self, key: K, value: V, expiry: Expiry) -> Option<V> {
        let _telling = self.will_tell_of(&key);
        self.set_here(key, value, expiry)
    }

    #[inline(always)]
    fn set_here(&self, key: K, value: V, expiry: Expiry) -> Option<V> {
        let (hash, share) = (self.hash(&key), self.share(&key, &value));
        let limits = self.limits(expiry, &key, &value);
        let shard = self.shard_of(hash);
        let (mut entries, now) = self.lock(shard, Some(self.make_room(Some(share.weight))));
        let Some((_, old)) = entries.get_mut(hash.wide(), is_key(hash, &key)) else {
            return self.put(key, value, hash, limits, share, (entries, now));
        };
        // Most overwrites need only a swap: the old entry is surely live, its timer and reservation
        // serve the new one, and it has no tags. Timers go by the millisecond.
        let (old, mut meta) = (old.get_mut(), Metadata::new(now, limits));
        let (filed, deadline) = (old.meta.deadline_at(now), meta.deadline());
        let full_share = self.full_share(share, &meta, &None);
        if filed >= now + MILLISECOND
            && (filed <= deadline || filed <= deadline.next_multiple_of(MILLISECOND))
            && !old.meta.has(Flag::KeyState)
            && self.tagging.is_none()
            && self.inherit_reservation(old, &mut meta, full_share)
        {
            if self.events.wants(&self.shards[shard].outbox, hash) {
                return self.swap_and_announce(key, value, hash, meta, (entries, now));
            }
            old.meta = meta;
            let old = std::mem::replace(&mut old.value, value);
            entries.unlock();
            return Some(old);
        }
        // The write will ask whether the entry is live, which a recent time cannot tell.
        self.put(key, value, hash, limits, share, (entries, self.clock.now()))
    }

    /// The swap of `set`, for a key that somebody listens to.
    #[inline(never)]
    fn swap_and_announce(
        &self,
        key: K,
        value: V,
        hash: KeyHash,
        meta: Metadata,
        locked: Locked<'_, K, V>,
    ) -> Option<V> {
        // They come before the lock, so that if a `Clone` panics they are dropped after it.
        let (key_copy, value_copy, old_copy);
        let ((mut entries, now), shard) = (locked, self.shard_of(hash));
        let (stored, slot) = entries.get_mut(hash.wide(), is_key(hash, &key))?;
        let slot = slot.get_mut();
        key_copy = stored.clone();
        value_copy = value.clone();
        old_copy = slot.value();
        slot.meta = meta.clone();
        let old = std::mem::replace(&mut slot.value, value);

        let kind = EventKind::Replaced { old: old_copy };
        let event = PackedEvent { kind, key: key_copy, value: value_copy, meta };
        let origin = Origin { shard, outbox: &self.shards[shard].outbox, burst: Burst::NONE, now };
        let mut unsent = UnsentEvents::default();
        self.events.stage(origin, hash, event, &mut unsent);
        entries.unlock();
        self.events.send(origin, unsent);
        Some(old)
    }

    /// Whether the `old` entry's reservation serves one with this share. If so, the write counts as
    /// a use.
    #[inline(always)]
    pub(super) fn inherit_reservation(
        &self,
        old: &Slot<V>,
        new: &mut Metadata,
        share: Share,
    ) -> bool {
        let Some(budget) = self.budget.get() else { return true };
        let serves = budget.serves(old.reservation, share);
        new.set(
            Flag::UsesFull,
            serves && (old.meta.has(Flag::UsesFull) || budget.touch(old.reservation)),
        );
        serves
    }

    /// The rest of `set`, out of line so that a swap stays short.
    #[inline(never)]
    fn put(
        &self,
        key: K,
        value: V,
        hash: KeyHash,
        limits: Limits,
        share: Share,
        locked: Locked<'_, K, V>,
    ) -> Option<V> {
        let mut new;
        // A block, since `drop` would first copy the writer.
        {
            let mut writer = self.writer(self.shard_of(hash), locked);
            new = Some((key, Slot::new(hash, value, Metadata::new(writer.now, limits))));
            writer.put(&mut new, share);
        }
        new.map(|(_, old)| old.value)
    }

    pub(crate) fn set_if_absent(&self, key: K, value: V, expiry: Expiry) -> bool {
        let (hash, limits) = (self.hash(&key), self.limits(expiry, &key, &value));
        let mut telling = self.will_tell_of(&key);
        let is_set =
            self.set_if(key, value, limits, |writer, key, _| writer.live(hash, key).is_none());
        if !is_set {
            tell_nobody(&mut telling);
        }
        is_set
    }

    /// Stores an entry if `is_allowed` says so under the lock, and says whether it did.
    pub(crate) fn set_if(
        &self,
        key: K,
        value: V,
        limits: Limits,
        is_allowed: impl FnOnce(&mut Writer<'_, K, V>, &K, &V) -> bool,
    ) -> bool {
        let (hash, share) = (self.hash(&key), self.share(&key, &value));
        let mut new;
        let mut writer = self.write_at(hash, self.make_room(Some(share.weight)));
        if !is_allowed(&mut writer, &key, &value) {
            return false;
        }
        new = Some((key, Slot::new(hash, value, Metadata::new(writer.now, limits))));
        writer.put(&mut new, share);
        true
    }

    pub(crate) fn update(&self, key: impl Query<K>, f: impl FnOnce(&V) -> V) -> Option<V> {
        let hash = self.hash(key);
        let _telling = self.will_tell_of_query(key);
        let (mut new, result);
        self.make_room(None);
        let mut writer = self.write(hash);
        let now = writer.now;
        let Some((stored, old)) = writer.live(hash, key) else {
            writer.revoke(hash, key);
            return None;
        };
        new = Slot::new(hash, f(&old.value), old.meta.updated(now, self.tracks_access));
        let label = label(self.tagging.as_ref(), stored, &new.value);
        let share = self.full_share(self.share(stored, &new.value), &new.meta, &label);
        result = new.value.clone();
        if old.meta.has(Flag::Seen) {
            writer.note_update(hash);
        }
        writer.revoke(hash, key);
        writer.replace(key, &mut new, share, label);
        Some(result)
    }

    pub(crate) fn upsert(
        &self,
        key: K,
        if_new: Expiry,
        f: impl FnOnce(Option<&V>) -> V,
    ) -> Entry<V> {
        let hash = self.hash(&key);
        let _telling = self.will_tell_of(&key);
        let (value, entry, mut new);
        self.make_room(None);
        let mut writer = self.write(hash);
        let now = writer.now;
        let old = writer.live(hash, &key).map(|(_, slot)| slot);
        value = f(old.map(|slot| &slot.value));
        let meta = match old {
            Some(old) => old.meta.updated(now, self.tracks_access),
            None => Metadata::new(now, self.limits(if_new, &key, &value)),
        };
        let share = self.share(&key, &value);
        entry = meta.describe(value.clone(), &self.clock.timeline());
        if old.is_some_and(|old| old.meta.has(Flag::Seen)) {
            writer.note_update(hash);
        }
        new = Some((key, Slot::new(hash, value, meta)));
        writer.put(&mut new, share);
        entry
    }

    pub(crate) fn expire(&self, key: impl Query<K>, expiry: Expiry) -> bool {
        let hash = self.hash(key);
        let _telling = self.will_tell_of_query(key);
        let mut writer = self.write(hash);
        let (now, live) = (writer.now, writer.live(hash, key));
        let meta =
            live.map(|(key, old)| old.meta.retimed(now, self.limits(expiry, key, &old.value)));
        let limits = self.rules.limits_without_entry(expiry, &self.clock).counted_from(now);
        if meta.as_ref().map_or(limits.is_over(now), |meta| !meta.is_live(now)) {
            writer.revoke(hash, key);
        } else {
            let retiming = Retiming { expiry, asked: now, deadline: limits.fixed_deadline() };
            writer.retime_state(hash, key, retiming);
        }
        meta.map(|meta| writer.retime(hash, key, meta)).is_some()
    }

    pub(crate) fn delete_if(&self, key: impl Query<K>, f: impl FnOnce(&V) -> bool) -> Option<V> {
        let hash = self.hash(key);
        let mut telling = self.will_tell_of_query(key);
        let mut writer = self.write(hash);
        if writer.live(hash, key).is_some_and(|(_, slot)| !f(&slot.value)) {
            tell_nobody(&mut telling);
            return None;
        }
        writer.delete(hash, key)
    }
}
