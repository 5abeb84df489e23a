//! The table, as its events know it.

use std::cell::RefCell;
use std::mem::{ManuallyDrop, needs_drop, replace};
use std::sync::{Arc, Weak};

use super::backlogs::{Backlogs, Findings};
use crate::catch_panic::catch_panic;
use crate::clock::Clock;
use crate::sync::{Held, LockGroup};

/// Each step of one of these drops one value.
type Discarded = Option<Vec<Box<dyn Iterator<Item = ()>>>>;

// It is `Some` only within `Host::locked`. With no destructor, it works while its thread ends.
thread_local!(static DISCARDED: RefCell<ManuallyDrop<Discarded>> = const {
    RefCell::new(ManuallyDrop::new(None))
});

fn with_discarded<R>(work: impl FnOnce(&mut Discarded) -> R) -> R {
    #[cfg(test)]
    if crate::sync::explore::is_exploring() {
        // Shuttle's threads share one real thread, and so its thread-locals.
        shuttle::thread_local!(static EXPLORED: RefCell<Discarded> = RefCell::default());
        return EXPLORED.with(|discarded| work(&mut discarded.borrow_mut()));
    }
    DISCARDED.with_borrow_mut(|discarded| work(discarded))
}

/// Has the expirer look at when the backlogs are next due.
pub(crate) trait Reviewer: Send + Sync {
    fn plan_review(&self);
}

pub(crate) struct Host {
    pub(super) name: Arc<str>,
    pub(super) clock: Clock,
    locks: LockGroup,
    pub(crate) backlogs: Backlogs,
    reviewer: Weak<dyn Reviewer>,
}

impl Host {
    pub(crate) fn new(
        name: Arc<str>,
        clock: Clock,
        locks: LockGroup,
        reviewer: Weak<dyn Reviewer>,
    ) -> Arc<Self> {
        Arc::new(Self { name, clock, locks, backlogs: Backlogs::new(), reviewer })
    }

    pub(crate) fn review_backlogs(&self) {
        self.locked(|| self.backlogs.review_if_due(self.clock.now()));
    }

    /// The caller holds none of the locks of events.
    pub(super) fn follow_up(&self, findings: &Findings) {
        if findings.has_new_backlog
            && let Some(reviewer) = self.reviewer.upgrade()
        {
            reviewer.plan_review();
        }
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
        let exchange = |new| with_discarded(|discarded| replace(discarded, new));
        let _afterwards = scopeguard::guard(exchange(Some(Vec::new())), |outer| {
            for mut drops in exchange(outer).into_iter().flatten() {
                while catch_panic(&self.name, || drops.next()) != Some(None) {}
            }
        });
        work()
    }
}

/// Drops `value` once the locks of events are released, since its `Drop` may call the table.
pub(super) fn discard<T: 'static>(value: T) {
    discard_all(std::iter::once(value));
}

/// A `discard` of each of `values`.
pub(super) fn discard_all<T: 'static>(values: impl Iterator<Item = T> + 'static) {
    if !needs_drop::<T>() {
        return;
    }
    let mut drops = Some(values.map(drop));
    with_discarded(|discarded| {
        if let Some(discarded) = discarded {
            discarded.extend(drops.take().map(|drops| Box::new(drops) as _));
        }
    });
}
