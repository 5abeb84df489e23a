//! The types and the settings of a function's own table.
//!
//! The macro sees only how a type is written, so it has the compiler work out constants about it.
//! Those also check the type. A constant that fails gives one error, where an unmet bound would
//! give another at each use of the table.

use std::hash::Hash;
use std::marker::PhantomData;

use crate::{Builder, Key, Value};

/// `Probe::<T>::NAME` finds the type's own constant if `T` meets its bounds, and otherwise the one
/// in `Otherwise`.
pub struct Probe<T: ?Sized>(PhantomData<T>);

impl<T: Hash + Eq + ToOwned<Owned: Key> + ?Sized> Probe<T> {
    /// An argument of this type, or a `&` of it, can be part of a key.
    pub const IS_KEY_PART: bool = true;
}

impl<T: Value> Probe<T> {
    /// A table can hold it.
    pub const IS_VALUE: bool = true;
}

impl<V: Value, E> Probe<Result<V, E>> {
    /// A table can hold its `Ok`. Any alias of a `Result` has it too.
    pub const IS_RESULT_OF_VALUE: bool = true;
}

/// The constants of a type that does not meet their bounds.
pub trait Otherwise {
    /// See `Probe`.
    const IS_KEY_PART: bool = false;
    /// See `Probe`.
    const IS_VALUE: bool = false;
    /// See `Probe`.
    const IS_RESULT_OF_VALUE: bool = false;
}

impl<T: ?Sized> Otherwise for Probe<T> {}

/// The type of an argument, without any `&`.
pub trait KeyPart<const IS_KEY_PART: bool> {
    /// Its form in the table.
    type Owned;
}

impl<T: ToOwned + ?Sized> KeyPart<true> for T {
    type Owned = T::Owned;
}

/// A function's return type.
pub trait Kept<const IS_RESULT_OF_VALUE: bool> {
    /// What the table holds.
    type Value;
}

impl<V> Kept<false> for V {
    type Value = V;
}

impl<V, E> Kept<true> for Result<V, E> {
    type Value = V;
}

/// The attribute's settings come after these.
pub fn memoizing<K: Key, V: Value>(mut builder: Builder<K, V>, name: &str) -> Builder<K, V> {
    builder.settings.is_memoized = true;
    builder.name(name)
}
