//! Stops a panic in user code from unwinding through work done on others' behalf.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `user_code`, and gives `None` if it panics.
///
/// The payload stays out of the log, since it may quote a key or a value.
pub(crate) fn catch_panic<T>(table: &str, user_code: impl FnOnce() -> T) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(user_code)).ok();
    if result.is_none() {
        tracing::warn!(table, "a filter, Clone, Eq or Drop panicked; the table carries on");
    }
    result
}
