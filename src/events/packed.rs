//! An event as a write makes it. Its times stay packed, since unpacking them would slow the write.

use super::Event;
use crate::clock::Timeline;
use crate::expiry::Metadata;

#[derive(Clone)]
pub(crate) enum EventKind<V> {
    Added,
    Replaced { old: V },
    Deleted,
    Expired,
    Evicted,
}

#[derive(Clone)]
pub(crate) struct PackedEvent<K, V> {
    pub(crate) kind: EventKind<V>,
    pub(crate) key: K,
    pub(crate) value: V,
    pub(crate) meta: Metadata,
}

impl<K, V> PackedEvent<K, V> {
    #[inline(always)]
    pub(super) fn unpack(self, timeline: &Timeline) -> Event<K, V> {
        let Self { kind, key, value, meta } = self;
        let entry = meta.describe(value, timeline);
        match kind {
            EventKind::Added => Event::Added { key, entry },
            EventKind::Replaced { old } => Event::Replaced { key, entry, old },
            EventKind::Deleted => Event::Deleted { key, entry },
            EventKind::Expired => Event::Expired { key, entry },
            EventKind::Evicted => Event::Evicted { key, entry },
        }
    }
}
