//! The waiting loads of one runtime, and when those that merge are ready to go.

use std::collections::BTreeMap;

use tokio::runtime::{self, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

/// Whether a load was asked for inside another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nesting {
    Outermost,
    InOtherTable,
    /// It runs in that load's turn, which would otherwise wait for itself.
    InOwnTable,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct WaitListId {
    /// Loads merge only on one runtime, since another may be idle or may end.
    pub(super) runtime: runtime::Id,
    /// The keys that fill a batch, or `None` if its loads go one by one.
    pub(super) max_keys: Option<usize>,
    pub(super) nesting: Nesting,
}

/// Loads go in this order: those that a caller waits for, oldest first, and then refreshes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(u64);

impl Rank {
    const FIRST_REFRESH: Self = Self(1 << 63);

    pub(super) fn new(place: u64, is_awaited: bool) -> Self {
        Self(if is_awaited { place } else { place | Self::FIRST_REFRESH.0 })
    }

    pub(super) fn place(self) -> u64 {
        self.0 & !Self::FIRST_REFRESH.0
    }
}

pub(super) struct WaitList<Load> {
    pub(super) id: WaitListId,
    pub(super) runtime: Handle,
    /// Its batches that hold a turn.
    pub(super) running: usize,
    /// Nobody drives its runtime. It gets no turns, and those that it holds do not count.
    pub(super) is_stalled: bool,
    /// Each with the number of its keys.
    waiting: BTreeMap<Rank, (Load, usize)>,
    keys: usize,
    last_place: u64,
    /// Loads up to this place have waited long enough for company.
    released: u64,
    /// It is there while a timer runs for the later loads. Dropping it stops that timer.
    window: Option<DropGuard>,
}

impl<Load> WaitList<Load> {
    pub(super) fn new(id: WaitListId, runtime: Handle) -> Self {
        Self {
            id,
            runtime,
            running: 0,
            is_stalled: false,
            waiting: BTreeMap::new(),
            keys: 0,
            last_place: 0,
            released: 0,
            window: None,
        }
    }

    pub(super) fn needs_turns(&self) -> bool {
        self.id.nesting != Nesting::InOwnTable
    }

    /// The oldest load that is awaited, and the oldest refresh.
    pub(super) fn oldest(&self) -> impl Iterator<Item = (Rank, &Load)> {
        let awaited = self.waiting.range(..Rank::FIRST_REFRESH).take(1);
        let refreshes = self.waiting.range(Rank::FIRST_REFRESH..).take(1);
        awaited.chain(refreshes).map(|(rank, (load, _))| (*rank, load))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running == 0 && self.waiting.is_empty()
    }

    fn rank_of(&self, place: u64) -> Option<Rank> {
        let ranks = [true, false].map(|is_awaited| Rank::new(place, is_awaited));
        ranks.into_iter().find(|rank| self.waiting.contains_key(rank))
    }

    pub(super) fn get_mut(&mut self, place: u64) -> Option<&mut Load> {
        self.waiting.get_mut(&self.rank_of(place)?).map(|(load, _)| load)
    }

    /// Whether a load that arrives now would wait for company.
    pub(super) fn is_gathering(&self) -> bool {
        self.id.max_keys.is_some_and(|max_keys| self.running > 0 && self.keys < max_keys)
    }

    /// The rank of its first load, if that needs nothing but a turn.
    pub(super) fn ready(&self) -> Option<Rank> {
        let (first, _) = self.waiting.first_key_value().filter(|_| !self.is_stalled)?;
        let is_released = || self.oldest().any(|(rank, _)| rank.place() <= self.released);
        (!self.is_gathering() || is_released()).then_some(*first)
    }

    /// If the load opens a window, this gives the token that ends its timer early.
    pub(super) fn push(
        &mut self,
        rank: Rank,
        load: Load,
        keys: usize,
    ) -> Option<CancellationToken> {
        self.waiting.insert(rank, (load, keys));
        self.keys += keys;
        self.last_place = rank.place();
        let opens = self.id.max_keys.is_some() && self.window.is_none();
        opens.then(|| self.window.insert(CancellationToken::new().drop_guard()).token().clone())
    }

    /// Moves a refresh to where it would be if it had been awaited from the start.
    pub(super) fn promote(&mut self, place: u64) {
        if let Some(waiting) = self.waiting.remove(&Rank::new(place, false)) {
            self.waiting.insert(Rank::new(place, true), waiting);
        }
    }

    /// Lets all that wait go, as soon as there are turns.
    pub(super) fn end_window(&mut self) {
        self.released = self.last_place;
        self.window = None;
    }

    pub(super) fn remove(&mut self, place: u64) -> Option<Load> {
        let (load, keys) = self.waiting.remove(&self.rank_of(place)?)?;
        self.keys -= keys;
        self.window.take_if(|_| self.waiting.is_empty());
        Some(load)
    }

    pub(super) fn pop(&mut self) -> Option<Load> {
        self.remove(self.waiting.first_key_value()?.0.place())
    }

    /// Takes the first load, and those after it that fit in its batch.
    pub(super) fn take_batch(&mut self) -> Option<(Load, Vec<Load>)> {
        let (_, &(_, keys)) = self.waiting.first_key_value()?;
        let mut room = self.id.max_keys.unwrap_or(0).saturating_sub(keys);
        let first = self.pop()?;
        let others = std::iter::from_fn(|| {
            let (_, (_, keys)) = self.waiting.first_key_value()?;
            room = room.checked_sub(*keys)?;
            self.pop()
        });
        Some((first, others.collect()))
    }
}
