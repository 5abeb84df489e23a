//! Drops from the tables what one poll's changes have outdated.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::row::Row;
use crate::pace::run_in_slices;
use crate::remote::Follower;

/// The longest chain of tables, each with values made from the next, that a poll keeps right.
const MAX_PASSES: usize = 8;

/// A table of any types, as it follows one trigger.
pub(super) trait Dependent: Send + Sync {
    fn follower(&self) -> &Follower;

    /// Asks the user's closure about each row.
    fn judge<'a>(&'a self, rows: &'a [Row]) -> BoxFuture<'a, Loss>;
}

/// What a table has to drop.
pub(super) enum Loss {
    Nothing,
    Part(Box<dyn Removal>),
    Everything,
}

pub(super) trait Removal: Send + Sync {
    /// They may be asked for again.
    fn steps(&self) -> Box<dyn Iterator<Item = usize> + Send + '_>;
}

/// One table's loader may read another table, and we do not know which. So an entry that has been
/// dropped can be made again from one that is about to be. Each pass leaves one more table of such
/// a chain free of old values for good.
pub(super) async fn drop_outdated(losses: &[(Arc<dyn Dependent>, Loss)]) {
    let (mut emptied, mut removals) = (Vec::new(), Vec::new());
    for (dependent, loss) in losses {
        match loss {
            Loss::Nothing => {}
            Loss::Part(removal) => removals.push(removal),
            Loss::Everything => emptied.push(dependent.follower()),
        }
    }
    // Those that are emptied are emptied at one moment, so with no others they need one pass.
    let passes = if removals.is_empty() { 1 } else { removals.len() + emptied.len() };
    for _ in 0..passes.min(MAX_PASSES) {
        Follower::drop_all(emptied.iter().copied());
        for removal in &removals {
            run_in_slices(removal.steps()).await;
        }
    }
}
