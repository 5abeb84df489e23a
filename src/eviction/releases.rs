//! Giving the weight of many entries back at once.

use smallvec::SmallVec;

use super::{Budget, Node};

/// Nodes that are released together when this drops. With no lock taken in between, the cache
/// misses of many removals overlap.
pub(crate) struct Releases<'a> {
    budget: Option<&'a Budget>,
    nodes: SmallVec<[Node; 16]>,
}

impl<'a> Releases<'a> {
    #[inline]
    pub(crate) fn new(budget: Option<&'a Budget>) -> Self {
        Self { budget, nodes: SmallVec::new() }
    }

    /// Takes over an entry's node, and leaves it none.
    #[inline]
    pub(crate) fn take(&mut self, node: &mut Node) {
        if self.budget.is_some() {
            self.nodes.push(std::mem::replace(node, Node::NONE));
        }
    }
}

impl Drop for Releases<'_> {
    fn drop(&mut self) {
        if let Some(budget) = self.budget {
            budget.release_all(&mut self.nodes);
        }
    }
}
