//! What each thing that a table keeps weighs under `max_bytes`. Room that belongs to no one key is
//! in `eviction/budget/spare.rs`.

use std::hash::{Hash, Hasher};
use std::mem::needs_drop;

use super::key_state::KeyState;
use super::shard::Pair;
use super::slot::Slot;
use crate::Error;
use crate::expiry::Metadata;
use crate::hash::ByteCount;
use crate::tags::{TagIndex, Tags};

/// Without its tags, and any times that do not pack.
pub(super) fn of_entry<K, V>(heap: usize) -> u64 {
    (heap as u64).saturating_add(size_of::<Pair<K, V>>() as u64)
}

/// What an entry takes in the index of tags.
pub(super) fn of_tags<K: Hash>(key: &K, tags: &Tags) -> u64 {
    let tags = tags.as_ref().filter(|tags| !tags.is_empty());
    tags.map_or(0, |tags| TagIndex::<K>::bytes_for(tags) + heap_of_copy(key)) as u64
}

/// What an entry gains by becoming a stale value, which has `stale` in place of its `live` times.
pub(super) fn of_going_stale<K, V>(live: &Metadata, stale: &Metadata) -> u64 {
    let gained = size_of::<KeyState<K, V>>() + size_of::<Slot<V>>() + stale.heap_bytes();
    gained.saturating_sub(size_of::<Pair<K, V>>() + live.heap_bytes()) as u64
}

/// A remembered miss or error.
pub(super) fn of_absence<K: Hash, V>(key: &K, error: Option<&Error>) -> u64 {
    (size_of::<KeyState<K, V>>() + heap_of_copy(key) + error.map_or(0, Error::bytes)) as u64
}

/// The user's closure cannot weigh a key without a value, so this goes by what the key hashes.
fn heap_of_copy<K: Hash>(key: &K) -> usize {
    if !needs_drop::<K>() {
        return 0;
    }
    let mut bytes = ByteCount(0);
    key.hash(&mut bytes);
    bytes.finish() as usize
}
