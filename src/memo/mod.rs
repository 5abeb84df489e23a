//! What the code that `#[memoize]` writes calls. None of it is for users.

mod arguments;
mod call;
mod returned;
mod tables;

pub use arguments::{KeyArguments, KeyPart, part};
pub use call::{Miss, cooperate, look_up, look_up_sync};
pub use returned::{Kept, NotResult, Probe, Returned, hit};
#[cfg(feature = "shared")]
pub(crate) use tables::AsksStore;
pub use tables::{LocalTable, MemoTable, MissedTable, builder};
