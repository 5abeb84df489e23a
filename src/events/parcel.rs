//! An event, as it lies in the broadcast channel.

use super::Event;
use super::host::discard;

/// The channel drops what it holds under its own locks, where a value's `Drop` could not call the
/// table or own a subscription. So a parcel that is dropped only discards its event.
#[derive(Clone)]
pub(super) struct Parcel<K, V> {
    event: Option<Event<K, V>>,
    /// A pointer, since naming `discard` in `Drop` would put its bound on every table's type.
    discard: fn(Event<K, V>),
}

impl<K: 'static, V: 'static> Parcel<K, V> {
    pub(super) fn new(event: Event<K, V>) -> Self {
        Self { event: Some(event), discard }
    }

    pub(super) fn open(mut self) -> Option<Event<K, V>> {
        self.event.take()
    }
}

impl<K, V> Drop for Parcel<K, V> {
    fn drop(&mut self) {
        if std::mem::needs_drop::<Event<K, V>>()
            && let Some(event) = self.event.take()
        {
            (self.discard)(event);
        }
    }
}
