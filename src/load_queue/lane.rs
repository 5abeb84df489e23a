//! The waiting loads of one runtime, and when those that merge are ready to go.

use std::collections::BTreeMap;

use tokio::runtime;
use tokio_util::sync::{CancellationToken, DropGuard};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LaneId {
    /// Loads merge only on one runtime, since another may be idle or may end.
    pub(super) runtime: runtime::Id,
    /// The keys that fill a batch, or `None` if its loads go one by one.
    pub(super) max_keys: Option<usize>,
}

pub(super) struct Lane<Load> {
    pub(super) id: LaneId,
    /// Its batches that hold a turn.
    pub(super) running: usize,
    /// By place, each with the number of its keys.
    waiting: BTreeMap<u64, (Load, usize)>,
    keys: usize,
    /// Loads up to this place have waited long enough for company.
    released: u64,
    /// It is there while a timer runs for the later loads. Dropping it stops that timer.
    window: Option<DropGuard>,
}

impl<Load> Lane<Load> {
    pub(super) fn new(id: LaneId) -> Self {
        Self { id, running: 0, waiting: BTreeMap::new(), keys: 0, released: 0, window: None }
    }

    pub(super) fn first(&self) -> Option<(u64, &Load)> {
        self.waiting.first_key_value().map(|(place, (load, _))| (*place, load))
    }

    pub(super) fn get_mut(&mut self, place: u64) -> Option<&mut Load> {
        self.waiting.get_mut(&place).map(|(load, _)| load)
    }

    /// Whether a load that arrives now would wait for company.
    pub(super) fn is_gathering(&self) -> bool {
        self.id.max_keys.is_some_and(|max_keys| self.running > 0 && self.keys < max_keys)
    }

    /// The place of its first load, if that needs nothing but a turn.
    pub(super) fn ready(&self) -> Option<u64> {
        self.first()
            .map(|(place, _)| place)
            .filter(|place| *place <= self.released || !self.is_gathering())
    }

    /// If the load opens a window, this gives the token that ends its timer early.
    pub(super) fn push(
        &mut self,
        place: u64,
        load: Load,
        keys: usize,
    ) -> Option<CancellationToken> {
        self.waiting.insert(place, (load, keys));
        self.keys += keys;
        let opens = self.id.max_keys.is_some() && self.window.is_none();
        opens.then(|| self.window.insert(CancellationToken::new().drop_guard()).token().clone())
    }

    /// Lets all that wait go, as soon as there are turns.
    pub(super) fn end_window(&mut self) {
        self.released = self.waiting.last_key_value().map_or(0, |(place, _)| *place);
        self.window = None;
    }

    pub(super) fn remove(&mut self, place: u64) -> Option<Load> {
        let (load, keys) = self.waiting.remove(&place)?;
        self.keys -= keys;
        self.window.take_if(|_| self.waiting.is_empty());
        Some(load)
    }

    /// Takes the first load, and those after it that fit in its batch.
    pub(super) fn take_batch(&mut self) -> Option<(Load, Vec<Load>)> {
        let (&place, &(_, keys)) = self.waiting.first_key_value()?;
        let (first, mut room) =
            (self.remove(place)?, self.id.max_keys.unwrap_or(0).saturating_sub(keys));
        let others = std::iter::from_fn(|| {
            let (place, (_, keys)) = self.waiting.first_key_value()?;
            room = room.checked_sub(*keys)?;
            self.remove(*place)
        });
        Some((first, others.collect()))
    }
}
