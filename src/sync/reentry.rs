//! Turns a call that would wait for its own thread into a panic that names the rule.
//!
//! User code runs under a table's locks. A call from there to the same table would block only if
//! the two keys shared a shard, which a test rarely sees. So every such call panics.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;
use smallvec::SmallVec;

/// Names a group of locks, of which a thread may hold only one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LockGroup(usize);

/// A thread's mark while it holds no lock.
const NONE: usize = 0;
/// This bit of a mark says that the thread holds locks of other groups too.
const IS_NESTED: usize = 1;

impl LockGroup {
    pub(crate) fn new() -> Self {
        static LAST: AtomicUsize = AtomicUsize::new(0);
        Self((LAST.fetch_add(1, Relaxed) + 1) << 1)
    }

    fn of(mark: usize) -> Self {
        Self(mark & !IS_NESTED)
    }
}

// Neither has a destructor, so both work while their thread ends.
thread_local! {
    /// The group that this thread entered last, and `IS_NESTED`. It is one word, since every hit
    /// reads and writes it twice.
    static MARK: Cell<usize> = const { Cell::new(NONE) };
    /// The groups that it entered before. It has any only while one table's user code calls
    /// another.
    static OUTER: RefCell<ManuallyDrop<SmallVec<[LockGroup; 4]>>> =
        const { RefCell::new(ManuallyDrop::new(SmallVec::new_const())) };
}

/// A thread that is blocked on one group while it holds others.
struct Blocked {
    thread: ThreadId,
    holds: Vec<LockGroup>,
    wants: LockGroup,
}

static BLOCKED: Mutex<Vec<Blocked>> = Mutex::new(Vec::new());

/// Marks this thread as holding a lock. It is made before the lock is taken, and dropped after.
pub(crate) struct Held(());

impl Held {
    /// Panics if this thread already holds a lock of the group.
    #[inline(always)]
    pub(crate) fn new(group: LockGroup) -> Self {
        #[cfg(test)]
        if super::explore::is_exploring() {
            // Shuttle's threads share one real thread, and so its thread-locals.
            return Self(());
        }
        match MARK.get() {
            NONE => MARK.set(group.0),
            _ => nest(group),
        }
        Self(())
    }
}

impl Drop for Held {
    #[inline(always)]
    fn drop(&mut self) {
        match MARK.get() & IS_NESTED {
            0 => MARK.set(NONE),
            _ => unnest(),
        }
    }
}

#[cold]
fn nest(group: LockGroup) {
    let outer = LockGroup::of(MARK.get());
    let is_held = outer == group || OUTER.with_borrow(|groups| groups.contains(&group));
    assert!(
        !is_held,
        "an ebbcache table was called under its own lock. The closure of `update`, `upsert` or \
         `delete_if`, a filter, a weigher, `pin_if`, `expiry_by`, `tags_by`, and the `Hash`, `Eq` \
         and `Clone` of keys and values must not call the table, and the closure of `retain` must \
         not call `retain`"
    );
    OUTER.with_borrow_mut(|groups| groups.push(outer));
    MARK.set(group.0 | IS_NESTED);
}

#[cold]
fn unnest() {
    OUTER.with_borrow_mut(|groups| {
        let innermost = groups.pop().map_or(NONE, |group| group.0);
        if groups.is_empty() {
            groups.shrink_to_fit();
            MARK.set(innermost);
        } else {
            MARK.set(innermost | IS_NESTED);
        }
    });
}

/// Runs `lock`, which blocks for a lock of the group that this thread has just entered.
///
/// Two tables whose closures call each other can each wait for the other's thread. The thread
/// that would close such a circle panics.
pub(crate) fn block_for<Guard>(lock: impl FnOnce() -> Guard) -> Guard {
    let holds = OUTER.with_borrow(|groups| groups.to_vec());
    if holds.is_empty() {
        return lock();
    }
    let own = Blocked { thread: thread::current().id(), holds, wants: LockGroup::of(MARK.get()) };
    let thread = own.thread;
    {
        let mut blocked = BLOCKED.lock();
        assert!(
            !closes_a_circle(&own, &blocked),
            "two ebbcache tables were called under each other's locks. If a closure of one table \
             calls another table, that one's closures must not call the first"
        );
        blocked.push(own);
    }
    scopeguard::defer!(BLOCKED.lock().retain(|other| other.thread != thread));
    lock()
}

fn closes_a_circle(own: &Blocked, others: &[Blocked]) -> bool {
    let mut awaited = vec![own.wants];
    let mut next = 0;
    while let Some(&group) = awaited.get(next) {
        if own.holds.contains(&group) {
            return true;
        }
        for holder in others.iter().filter(|other| other.holds.contains(&group)) {
            if !awaited.contains(&holder.wants) {
                awaited.push(holder.wants);
            }
        }
        next += 1;
    }
    false
}

/// A lock's guard, with its mark.
pub(crate) struct Marked<Guard> {
    // The fields drop in order.
    pub(crate) guard: Guard,
    pub(crate) _held: Held,
}

impl<Guard> Marked<Guard> {
    /// A `drop` for a hot path. The compiler leaves its own out of line.
    #[inline(always)]
    pub(crate) fn unlock(self) {
        let Self { guard, _held } = self;
        drop(guard);
    }
}

impl<Guard: Deref> Deref for Marked<Guard> {
    type Target = Guard::Target;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.guard
    }
}

impl<Guard: DerefMut> DerefMut for Marked<Guard> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.guard
    }
}
