//! The ends of a load that leave its waiters nothing to return, so that each loads for itself.
//!
//! They travel as an init's error does, and their types name the terms of their flights.

use std::sync::Arc;

use crate::Error;
use crate::engine::Failure;

/// A user's claim was passed. It is no failure, so nothing is counted and no stale value answers.
pub(crate) struct Pass;

impl Pass {
    pub(super) fn error() -> Error {
        Error::from_init(Arc::new(Self))
    }

    pub(super) fn is(error: &Error) -> bool {
        carries::<Self>(error)
    }
}

/// A memoized function failed, and its caller has kept the error.
pub(crate) struct OwnError;

impl OwnError {
    #[cfg(feature = "macros")]
    pub(super) fn error() -> Error {
        Error::from_init(Arc::new(Self))
    }
}

pub(super) fn is_unshared<V>(Failure { error, stale, .. }: &Failure<V>) -> bool {
    Pass::is(error) || stale.is_none() && carries::<OwnError>(error)
}

fn carries<T: 'static>(error: &Error) -> bool {
    error.of_init().is_some_and(|error| error.is::<T>())
}
