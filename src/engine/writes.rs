//! Writes to one key.

use super::shard::is_key;
use super::writer::label;
use super::{Engine, Slot, Writer};
use crate::clock::MILLISECOND;
use crate::expiry::{Limits, Metadata};
use crate::hash::Query;
use crate::{Entry, Expiry, Key, Value};

impl<K: Key, V: Value> Engine<K, V> {
    #[inline]
    pub(crate) fn set(&self, key: K, value: V, expiry: Expiry) -> Option<V> {
        let (hash, weight) = (self.hash(&key), self.weigh(&key, &value));
        let limits = self.limits(expiry, &key, &value);
        let shard = self.shard_of(hash);
        let mut new;
        let (mut entries, mut now) = self.lock(shard, Some(self.make_room(Some(weight))));
        if let Some((_, old)) = entries.get_mut(hash.wide(), is_key(hash, &key)) {
            // Most overwrites need only a swap: the old entry is surely live, its timer and seat
            // serve the new one, it has no tags, and nobody listens. Timers go by the millisecond.
            let (old, meta) = (old.get_mut(), Metadata::new(now, limits));
            let served = now + MILLISECOND..=meta.deadline().next_multiple_of(MILLISECOND);
            if served.contains(&old.meta.deadline())
                && !old.meta.has_key_state()
                && self.tagging.is_none()
                && !self.events.wants(&self.shards[shard].outbox, hash)
                && self.budget.get().is_none_or(|budget| budget.touch_if_weighs(old.seat, weight))
            {
                old.meta = meta;
                return Some(std::mem::replace(&mut old.value, value));
            }
            // The write will ask whether the entry is live, which a recent time cannot tell.
            now = self.clock.now();
        }
        let mut writer = self.writer(shard, (entries, now));
        new = Some((key, Slot::new(hash, value, Metadata::new(now, limits))));
        writer.put(&mut new, weight);
        drop(writer);
        new.map(|(_, old)| old.value)
    }

    pub(crate) fn set_if_absent(&self, key: K, value: V, expiry: Expiry) -> bool {
        let (hash, limits) = (self.hash(&key), self.limits(expiry, &key, &value));
        self.set_if(key, value, limits, |writer, key, _| writer.live(hash, key).is_none())
    }

    /// Stores an entry if `is_allowed` says so under the lock, and says whether it did.
    pub(crate) fn set_if(
        &self,
        key: K,
        value: V,
        limits: Limits,
        is_allowed: impl FnOnce(&mut Writer<'_, K, V>, &K, &V) -> bool,
    ) -> bool {
        let (hash, weight) = (self.hash(&key), self.weigh(&key, &value));
        let mut new;
        let mut writer = self.write_at(hash, self.make_room(Some(weight)));
        if !is_allowed(&mut writer, &key, &value) {
            return false;
        }
        new = Some((key, Slot::new(hash, value, Metadata::new(writer.now, limits))));
        writer.put(&mut new, weight);
        true
    }

    pub(crate) fn update(&self, key: impl Query<K>, f: impl FnOnce(&V) -> V) -> Option<V> {
        let hash = self.hash(key);
        let (mut new, result);
        self.make_room(None);
        let mut writer = self.write(hash);
        let now = writer.now;
        let Some((stored, old)) = writer.live(hash, key) else {
            writer.revoke(hash, key);
            return None;
        };
        new = Slot::new(hash, f(&old.value), old.meta.updated(now));
        let weight = self.weigh(stored, &new.value);
        let label = label(self.tagging.as_ref(), stored, &new.value);
        result = new.value.clone();
        writer.revoke(hash, key);
        writer.replace(key, &mut new, weight, label);
        Some(result)
    }

    pub(crate) fn upsert(
        &self,
        key: K,
        if_new: Expiry,
        f: impl FnOnce(Option<&V>) -> V,
    ) -> Entry<V> {
        let hash = self.hash(&key);
        let (value, entry, mut new);
        self.make_room(None);
        let mut writer = self.write(hash);
        let now = writer.now;
        let old = writer.live(hash, &key).map(|(_, slot)| slot);
        value = f(old.map(|slot| &slot.value));
        let meta = match old {
            Some(old) => old.meta.updated(now),
            None => Metadata::new(now, self.limits(if_new, &key, &value)),
        };
        let weight = self.weigh(&key, &value);
        entry = meta.describe(value.clone(), &self.clock);
        new = Some((key, Slot::new(hash, value, meta)));
        writer.put(&mut new, weight);
        entry
    }

    pub(crate) fn expire(&self, key: impl Query<K>, expiry: Expiry) -> bool {
        let hash = self.hash(key);
        let mut writer = self.write(hash);
        let (now, live) = (writer.now, writer.live(hash, key));
        let meta =
            live.map(|(key, old)| old.meta.retimed(now, self.limits(expiry, key, &old.value)));
        writer.revoke(hash, key);
        meta.map(|meta| writer.retime(hash, key, meta)).is_some()
    }

    pub(crate) fn delete_if(&self, key: impl Query<K>, f: impl FnOnce(&V) -> bool) -> Option<V> {
        let hash = self.hash(key);
        let mut writer = self.write(hash);
        if writer.live(hash, key).is_some_and(|(_, slot)| !f(&slot.value)) {
            return None;
        }
        writer.delete(hash, key)
    }
}
