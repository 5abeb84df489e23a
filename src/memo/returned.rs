//! Which part of what a function returns is kept: all of it, or the `Ok` of a `Result`.

use std::convert::Infallible;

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

/// A cached value.
pub struct Hit<V>(pub(super) V);

impl<V> Hit<V> {
    /// What the function returns for it.
    #[inline(always)]
    pub fn returned<R: Returned<V>>(self) -> R {
        R::from_result(Ok(self.0))
    }
}
