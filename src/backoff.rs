//! The pauses between attempts that keep failing.

use std::time::Duration;

pub(crate) struct Backoff {
    next: Duration,
}

impl Backoff {
    pub(crate) const fn starting_at(first: Duration) -> Self {
        Self { next: first }
    }

    /// Each pause is about twice the last, and at most `longest`. A random part of up to half is
    /// cut off, so that nodes which failed together do not come back together.
    pub(crate) async fn pause(&mut self, longest: Duration) {
        let whole = self.next.min(longest);
        self.next = 2 * whole;
        tokio::time::sleep(whole.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
    }
}
