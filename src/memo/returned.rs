//! Which part of what a function returns is kept: all of it, or the `Ok` of a `Result`.

use std::convert::Infallible;
use std::marker::PhantomData;

use crate::Value;

/// A function's return type, for a table of `V`.
#[diagnostic::on_unimplemented(
    message = "the function returns `{Self}`, and its table holds `{V}`",
    note = "return the table's value, or a `Result` of it"
)]
pub trait Returned<V> {
    /// What is not kept.
    type Error;

    /// Takes it apart.
    fn into_result(self) -> Result<V, Self::Error>;

    /// Puts it together.
    fn from_result(result: Result<V, Self::Error>) -> Self;
}

#[diagnostic::do_not_recommend]
impl<V> Returned<V> for V {
    type Error = Infallible;

    fn into_result(self) -> Result<V, Infallible> {
        Ok(self)
    }

    #[inline(always)]
    fn from_result(Ok(value): Result<V, Infallible>) -> Self {
        value
    }
}

#[diagnostic::do_not_recommend]
impl<V, E> Returned<V> for Result<V, E> {
    type Error = E;

    fn into_result(self) -> Self {
        self
    }

    #[inline(always)]
    fn from_result(result: Self) -> Self {
        result
    }
}

/// What a function returns for a cached value.
#[inline(always)]
pub fn hit<R: Returned<V>, V>(value: V) -> R {
    R::from_result(Ok(value))
}

/// `Probe::<R>::IS_RESULT` finds the type's own constant if it has one, and otherwise the trait's.
pub struct Probe<R>(PhantomData<R>);

impl<V, E> Probe<Result<V, E>> {
    /// It is.
    pub const IS_RESULT: bool = true;
}

/// See `Probe`.
pub trait NotResult {
    /// It is not.
    const IS_RESULT: bool = false;
}

impl<R> NotResult for Probe<R> {}

/// A function's return type, which gives its own table the type of its values.
#[diagnostic::on_unimplemented(
    message = "a memoized function cannot return `{Self}`",
    label = "the value to keep is not `Clone + Send + Sync`",
    note = "derive `Clone`, or return the value in an `Arc`"
)]
pub trait Kept<const IS_RESULT: bool> {
    /// What the table holds.
    type Value: Value;
}

#[diagnostic::do_not_recommend]
impl<V: Value> Kept<false> for V {
    type Value = V;
}

#[diagnostic::do_not_recommend]
impl<V: Value, E> Kept<true> for Result<V, E> {
    type Value = V;
}
