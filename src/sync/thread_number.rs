//! A small number for each living thread, so that threads can keep to their own stripes of data.

use std::cell::Cell;
use std::collections::BTreeSet;

use parking_lot::Mutex;
use scopeguard::{ScopeGuard, guard};

/// The number of a thread that has not asked for one yet, or that is ending.
const NONE: usize = usize::MAX;

static TAKEN: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// It is apart from its guard, since a thread-local with a `Drop` is slower to read.
    static OWN: Cell<usize> = const { Cell::new(NONE) };
    static GUARD: ScopeGuard<usize, fn(usize)> = {
        let mut taken = TAKEN.lock();
        OWN.set((0..).find(|number| taken.insert(*number)).unwrap_or(NONE));
        guard(OWN.get(), |number| {
            OWN.set(NONE);
            TAKEN.lock().remove(&number);
        })
    };
}

/// A number that no other thread has. It is `usize::MAX` before the first call of `thread_number`,
/// and while the thread ends.
#[inline(always)]
pub(crate) fn known_thread_number() -> usize {
    OWN.get()
}

/// The lowest number that was free when this thread first asked. A thread that is ending gets 0,
/// which another may have.
#[inline]
pub(crate) fn thread_number() -> usize {
    #[cfg(test)]
    if super::explore::is_exploring() {
        // Shuttle's threads share one real thread, and so its thread-locals.
        return shuttle::thread::current().id().into();
    }
    match OWN.get() {
        NONE => GUARD.try_with(|number| **number).unwrap_or(0),
        number => number,
    }
}
