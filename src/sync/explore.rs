//! Runs the real code under shuttle, which makes threads take turns in many different orders.
//! Every operation is sequentially consistent there, so it finds no fault of memory ordering.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::atomic;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, FailurePersistence, Runner};

const SCHEDULES: usize = 1_500;

thread_local!(static IS_EXPLORING: Cell<bool> = const { Cell::new(false) });

pub(crate) fn is_exploring() -> bool {
    IS_EXPLORING.get() && !std::thread::panicking()
}

/// Lets other threads run, at least once and for as long as `is_blocked`.
pub(crate) fn wait_while(is_blocked: impl Fn() -> bool) {
    if is_exploring() {
        shuttle::thread::sleep(std::time::Duration::ZERO);
        while is_blocked() {
            shuttle::thread::yield_now();
        }
    }
}

pub(crate) fn check(scenario: fn()) {
    let mut config = Config::new();
    (config.stack_size, config.failure_persistence) = (1 << 20, FailurePersistence::None);
    IS_EXPLORING.set(true);
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config.clone()).run(scenario);
    Runner::new(PctScheduler::new_from_seed(1, 3, SCHEDULES), config).run(scenario);
    IS_EXPLORING.set(false);
}

pub(crate) fn yield_now() {
    if is_exploring() { shuttle::thread::yield_now() } else { std::thread::yield_now() }
}

#[derive(Default)]
pub(crate) struct Mutex<T>(parking_lot::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    pub(crate) fn try_lock(&self) -> Option<parking_lot::MutexGuard<'_, T>> {
        Some(self.lock())
    }

    pub(crate) fn lock(&self) -> parking_lot::MutexGuard<'_, T> {
        wait_while(|| self.0.is_locked());
        self.0.lock()
    }
}

macro_rules! atomics {
    ($($name:ident: $value:ty),+) => {$(
        #[derive(Default)]
        pub(crate) struct $name(atomic::$name);

        impl $name {
            pub(crate) fn new(value: $value) -> Self {
                Self(value.into())
            }
        }

        impl Deref for $name {
            type Target = atomic::$name;

            fn deref(&self) -> &Self::Target {
                wait_while(|| false);
                &self.0
            }
        }
    )+};
}

atomics!(AtomicBool: bool, AtomicU32: u32, AtomicU64: u64, AtomicUsize: usize);
