//! The unit of a table's time.

/// A moment on one table's clock, or a span, in microseconds.
pub(crate) type Tick = u64;

pub(crate) const MILLISECOND: Tick = 1_000;
pub(crate) const SECOND: Tick = 1_000 * MILLISECOND;

/// Later than every moment. It is about 557 years, and the most that an entry has bits for.
pub(crate) const NEVER: Tick = (MILLISECOND << 44) - 1;

/// Entries pack the moments that lie in the two years from this one.
pub(crate) const EPOCH: Tick = (1 << 40) * MILLISECOND;
