//! Recipes for common tasks. This module holds only documentation.
//!
// The first definition of a link wins, so these replace the page's links to its neighbour.
//! [fleet]: shared/index.html#share-a-table
//! [lists]: shared/index.html#invalidate-a-row-and-its-lists
//! [rate]: shared/index.html#limit-a-rate-across-nodes
//! [login]: shared/index.html#act-when-a-login-ends
//! [start]: shared/index.html#start-while-the-store-is-down-and-stop-cleanly
//!
#![doc = include_str!("../docs/cookbook.md")]

/// Recipes for tables that several processes share.
///
#[doc = include_str!("../docs/cookbook-shared.md")]
#[cfg(feature = "redis")]
pub mod shared {}
