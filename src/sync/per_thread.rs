//! A value for each thread, so that threads do not write to the same cache line.

use std::sync::OnceLock;

use super::thread_number;

/// Further threads share the values of these.
const THREADS: usize = 32;

/// Nothing is allocated before its first use.
pub(crate) struct PerThread<T>(OnceLock<Box<[OnceLock<T>; THREADS]>>);

impl<T> Default for PerThread<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T> PerThread<T> {
    #[inline]
    pub(crate) fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        self.0.get_or_init(Box::default)[thread_number() % THREADS].get_or_init(make)
    }
}
