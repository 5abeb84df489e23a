//! `set`, with a short way for the overwrite that changes nothing but its own slot.

use dashmap::RwLockWriteGuard;

use crate::clock::MILLISECOND;
use crate::expiry::{Limits, Metadata};
use crate::hash::KeyHash;
use crate::sync;
use crate::table::core::{Core, Shard, is_key};
use crate::{Key, Value};

impl<K: Key, V: Value> Core<K, V> {
    #[inline]
    pub(crate) fn set(&self, key: K, value: V, limits: Limits) -> Option<V> {
        let (hash, weight) = (self.hash(&key), self.weigh(&key, &value));
        let (shard, now) = (self.shard_of(hash), self.clock.recent());
        self.prefer_due(now, weight);
        let mut map = sync::write(self.shard(shard));
        let Some((_, slot)) = map.get_mut(hash.wide(), is_key(hash, &key)) else {
            let mut writer = self.writer(map, shard, now);
            writer.forget(hash, &key);
            writer.insert(hash, key, value, weight, Metadata::new(now, limits));
            return None;
        };
        let (slot, meta, budget) = (slot.get_mut(), Metadata::new(now, limits), self.budget.get());
        // The old entry is surely live, its timer serves the new one, and nobody else cares.
        if (now + MILLISECOND..=meta.deadline()).contains(&slot.meta.deadline())
            && budget.is_none_or(|budget| budget.weight_of(slot.seat) == weight)
            && !self.events.wants(shard, hash)
            && !self.sides[shard].has_load_state()
            && !self.expirer.is_missing()
        {
            budget.inspect(|budget| budget.touch(slot.seat));
            slot.meta = meta;
            return Some(std::mem::replace(&mut slot.value, value));
        }
        self.overwrite(map, hash, (key, value), weight, limits)
    }

    #[inline(never)]
    fn overwrite(
        &self,
        map: RwLockWriteGuard<'_, Shard<K, V>>,
        hash: KeyHash,
        (key, mut value): (K, V),
        weight: u64,
        limits: Limits,
    ) -> Option<V> {
        let mut writer = self.writer(map, self.shard_of(hash), self.clock.now());
        let meta = Metadata::new(writer.now, limits);
        let replaced = writer.replace(hash, &key, &mut value, weight, |_| meta.clone());
        writer.forget(hash, &key);
        if replaced {
            return Some(value);
        }
        writer.insert(hash, key, value, weight, meta);
        None
    }
}
