//! The table, as its events know it.

use std::any::Any;
use std::cell::RefCell;
use std::mem::{ManuallyDrop, needs_drop, replace};
use std::sync::Arc;

use crate::catch_panic::catch_panic;
use crate::clock::{Clock, Tick};
use crate::sync::{Held, LockGroup};

type Discarded = Option<Vec<Box<dyn Any>>>;

// It is `Some` only within `Host::locked`. With no destructor, it works while its thread ends.
thread_local!(static DISCARDED: RefCell<ManuallyDrop<Discarded>> = const {
    RefCell::new(ManuallyDrop::new(None))
});

#[derive(Clone)]
pub(crate) struct Host {
    pub(crate) name: Arc<str>,
    pub(crate) clock: Clock,
    pub(crate) locks: LockGroup,
}

impl Host {
    pub(super) fn now(&self) -> Tick {
        self.clock.coarse_now().tick
    }

    /// Runs `work`, which takes the locks of events, and then drops what it has discarded.
    pub(super) fn locked<R>(&self, work: impl FnOnce() -> R) -> R {
        self.discarding(|| {
            let _held = Held::new(self.locks);
            work()
        })
    }

    /// A `locked` for a `Drop`, which runs no user code under a lock and must not panic.
    pub(super) fn discarding<R>(&self, work: impl FnOnce() -> R) -> R {
        let exchange = |new| DISCARDED.with_borrow_mut(|discarded| replace(&mut **discarded, new));
        let _afterwards = scopeguard::guard(exchange(Some(Vec::new())), |outer| {
            for value in exchange(outer).into_iter().flatten() {
                catch_panic(&self.name, || drop(value));
            }
        });
        work()
    }
}

/// Drops `value` once the locks of events are released, since its `Drop` may call the table.
pub(super) fn discard<T: 'static>(value: T) {
    if !needs_drop::<T>() {
        return;
    }
    let mut value = Some(value);
    DISCARDED.with_borrow_mut(|discarded| {
        if let Some(discarded) = discarded.as_mut() {
            discarded.extend(value.take().map(|value| Box::new(value) as _));
        }
    });
}
