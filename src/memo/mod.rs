//! What the code that `#[memoize]` writes calls. None of it is for users.

mod arguments;
mod call;
mod own_table;
mod returned;
mod tables;

pub use arguments::KeyArguments;
pub use call::{Miss, cooperate, look_up, look_up_sync};
pub use own_table::{Kept, KeyPart, Otherwise, Probe, memoizing};
pub use returned::{Hit, Returned};
#[cfg(feature = "shared")]
pub(crate) use tables::AsksStore;
pub use tables::{LocalTable, MemoTable, MissedTable};
