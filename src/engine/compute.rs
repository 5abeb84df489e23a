//! The two ends of a `compute`. In between, a mark in the key's state says that no write has come.

use std::fmt;

use super::telling::tell_nobody;
use super::{Engine, Slot};
use crate::expiry::{Flag, Metadata};
use crate::tags::Bookmark;
use crate::{Expiry, Key, Value};

/// What [`compute`](crate::Table::compute) is to do with its key.
///
/// ```
/// # tokio_test::block_on(async {
/// use ebbcache::{Change, Table};
/// let table = Table::<&str, u32>::new();
/// let stored = table.compute("tide", |_| async { Ok::<_, ()>(Change::Set(4)) }).await;
/// assert_eq!(stored, Ok(Some(4)));
/// # });
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change<V> {
    /// Nothing.
    Keep,
    /// A [`set`](crate::Table::set).
    Set(V),
    /// A [`set_with`](crate::Table::set_with).
    SetWith(V, Expiry),
    /// A [`delete`](crate::Table::delete).
    Delete,
}

/// Why [`compute`](crate::Table::compute) made no change.
///
/// ```
/// # tokio_test::block_on(async {
/// use ebbcache::{Change, ComputeError, Table};
/// let table = Table::<&str, u32>::new();
/// let overtaken = table.compute("tide", async |_| {
///     table.set("tide", 9).await;
///     Ok::<_, ()>(Change::Set(4))
/// });
/// assert_eq!(overtaken.await, Err(ComputeError::Conflict));
/// # });
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ComputeError<E> {
    /// The closure returned this error.
    Failed(E),
    /// Another call changed or invalidated the key while the closure ran. Call `compute` again to
    /// decide from what the key has now.
    Conflict,
    /// The closure was not run. The `compute` that has the key's turn is waiting for this one, or
    /// has kept it waiting for [`load_timeout`](crate::Builder::load_timeout).
    Deadlock,
}

impl<E: fmt::Display> fmt::Display for ComputeError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(error) => error.fmt(f),
            Self::Conflict => f.write_str("another call changed the key during `compute`"),
            Self::Deadlock => f.write_str(
                "the `compute` that has this key waits for this one, or outlasted `load_timeout`",
            ),
        }
    }
}

/// `E` need not be an `Error` itself, so that `?` works with a boxed error or a string.
impl<E: fmt::Debug + fmt::Display> std::error::Error for ComputeError<E> {}

impl<K: Key, V: Value> Engine<K, V> {
    /// Gives the live value. The caller has the key's turn.
    pub(crate) fn begin_compute(&self, key: &K) -> Option<V> {
        let hash = self.hash(key);
        let mut writer = self.write(hash);
        writer.edit_state(hash, key, |_, state| state.is_computing = true);
        writer.live(hash, key).map(|(_, slot)| slot.value())
    }

    /// For a `compute` whose closure gave no change.
    pub(crate) fn cancel_compute(&self, key: &K) {
        let hash = self.hash(key);
        self.write(hash).end_compute(hash, key);
    }

    /// Makes the change unless a write has come first, and gives the live value.
    pub(crate) fn end_compute<E>(
        &self,
        key: &K,
        change: Change<V>,
        bookmark: Option<&Bookmark>,
    ) -> Result<Option<V>, ComputeError<E>> {
        let (hash, keeps) = (self.hash(key), matches!(change, Change::Keep));
        let mut wanted = match change {
            Change::Keep | Change::Delete => None,
            Change::Set(value) => Some((value, Expiry::DEFAULT)),
            Change::SetWith(value, expiry) => Some((value, expiry)),
        }
        .map(|(value, expiry)| {
            let share = self.share(key, &value);
            self.make_room(Some(share.weight));
            (self.limits(expiry, key, &value), share, key.clone(), value)
        });
        let mut telling = if keeps { None } else { self.will_tell_of(key) };
        let mut new;
        let mut writer = self.write(hash);
        let stands = writer.end_compute(hash, key)
            && !self.is_being_cleared()
            && wanted.as_ref().is_none_or(|(.., value)| !self.is_outdated(bookmark, key, value));
        if !stands && !keeps {
            tell_nobody(&mut telling);
            return Err(ComputeError::Conflict);
        }
        if let Some((limits, share, key, value)) = wanted.take() {
            new = Some((key, Slot::new(hash, value, Metadata::new(writer.now, limits))));
            writer.put(&mut new, share);
            if new.as_ref().is_some_and(|(_, old)| old.meta.has(Flag::Seen)) {
                writer.note_update(hash);
            }
        } else if !keeps {
            writer.delete_unseen(hash, key);
        }
        Ok(writer.live(hash, key).map(|(_, slot)| slot.value()))
    }
}
