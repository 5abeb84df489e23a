//! Where the callers of one load wait for its outcome.

use std::any::{Any, TypeId};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use tokio::runtime::{self, Handle};
use tokio::sync::SetOnce;

use super::slot::Slot;
use super::succession::Succession;
use crate::Error;
use crate::clock::Tick;
use crate::sync::{AtomicU32, AtomicU64};
use crate::tags::{Bookmark, ShortMark};

/// The loaded entry, no such key, or a failure.
pub(crate) type Outcome<V> = Result<Option<Slot<V>>, Failure<V>>;

pub(crate) struct Failure<V> {
    pub(crate) error: Error,
    pub(crate) stale: Option<Slot<V>>,
    /// The load never ran, so its waiters are to ask the table again and not return the error.
    pub(crate) is_given_up: bool,
}

impl<V> Failure<V> {
    pub(crate) fn new(error: Error, stale: Option<Slot<V>>) -> Self {
        Self { error, stale, is_given_up: false }
    }
}

/// How far a flight goes for its callers, least first. A caller joins only one that goes as far
/// as its own would.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Guarantee {
    /// It looks in another cache, and has no loader to fall back on.
    Looks,
    /// It asks a loader, which may find nothing.
    Loads,
    /// It ends in a value or an error.
    Finds,
}

/// What brings a flight to its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Runner {
    /// One of the table's tasks, which keeps to `load_timeout`.
    Task,
    /// An async caller. It may stall, so its waiters keep the time.
    Caller,
    /// A caller that blocks its thread. Its waiters keep the time too.
    Thread,
}

/// What a caller must know of a flight before it joins.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) guarantee: Guarantee,
    pub(crate) runner: Runner,
    /// Names the error type of an init, in a third of the bytes. Other loads have none.
    init_error: Option<fn() -> TypeId>,
}

impl Terms {
    pub(crate) fn of_task(guarantee: Guarantee) -> Self {
        Self { guarantee, runner: Runner::Task, init_error: None }
    }

    pub(crate) fn of_init<E: 'static>(runner: Runner) -> Self {
        Self { guarantee: Guarantee::Finds, runner, init_error: Some(TypeId::of::<E>) }
    }

    pub(crate) fn is_init(self) -> bool {
        self.init_error.is_some()
    }

    pub(crate) fn fails_like(self, other: Self) -> bool {
        self.init_error.map(|name| name()) == other.init_error.map(|name| name())
    }
}

pub(crate) struct Flight<V> {
    pub(crate) terms: Terms,
    pub(crate) started: Tick,
    pub(crate) outcome: SetOnce<Outcome<V>>,
    /// It rises only under the shard's lock, so a zero that is read there stays zero.
    pub(crate) waiters: AtomicU32,
    /// Since its batch began, a caller has joined it, or a batch has come to wait for it.
    pub(crate) is_joined: AtomicBool,
    /// Its error is that of several keys of one caller, and may be about another of them.
    pub(crate) fails_with_others: AtomicBool,
    /// Where its task is to run, if a task ends it and there is a runtime.
    pub(crate) runtime: Option<Handle>,
    /// Its load's place in the `LoadQueue`, or 0 if it has not had to queue.
    pub(crate) queued_at: AtomicU64,
    /// Its newest load's step in a chain of loads, once user code runs.
    pub(crate) step: parking_lot::Mutex<Option<Weak<dyn Any + Send + Sync>>>,
    /// A merged batch waits for it, itself or through other loads.
    pub(crate) holds_up_a_batch: AtomicBool,
    /// It is there on a table with tags.
    pub(crate) bookmark: Option<Box<Bookmark>>,
    /// A tag that its answer has, or might have had, was invalidated while it ran.
    pub(crate) is_outdated: AtomicBool,
    /// A shared store had its answer, so nothing was loaded.
    pub(crate) is_from_store: AtomicBool,
    /// That answer is old, and only the closure of the caller that began it can refresh it.
    pub(crate) wants_refresh: AtomicBool,
    /// Made for its first successor.
    pub(crate) succession: OnceLock<Box<Succession>>,
}

impl<V> Flight<V> {
    pub(crate) fn new(
        terms: Terms,
        started: Tick,
        bookmark: Option<Bookmark>,
        runtime: Option<Handle>,
    ) -> Arc<Self> {
        Arc::new(Self {
            terms,
            started,
            outcome: SetOnce::new(),
            waiters: AtomicU32::new(0),
            is_joined: false.into(),
            fails_with_others: false.into(),
            runtime,
            queued_at: AtomicU64::new(0),
            step: None.into(),
            holds_up_a_batch: false.into(),
            bookmark: bookmark.map(Box::new),
            is_outdated: false.into(),
            is_from_store: false.into(),
            wants_refresh: false.into(),
            succession: OnceLock::new(),
        })
    }

    pub(crate) fn runtime_id(&self) -> Option<runtime::Id> {
        self.runtime.as_ref().map(Handle::id)
    }

    /// Its table's tag mark when it began.
    pub(crate) fn mark(&self) -> ShortMark {
        ShortMark::of(self.bookmark.as_ref().map_or(0, |bookmark| bookmark.began))
    }

    pub(crate) fn succession(&self) -> &Succession {
        self.succession.get_or_init(|| Box::new(Succession::new(self.started)))
    }

    pub(crate) fn led_since(&self) -> Tick {
        self.succession.get().map_or(self.started, |succession| succession.led_since())
    }
}
