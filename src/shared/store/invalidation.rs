//! The invalidation of one tag, in one table or in all.

use std::sync::Arc;

use super::feed::Notice;
use super::request::{Space, Token};
use crate::shared::codec::Digest;

#[derive(Clone)]
pub(crate) struct Invalidation {
    pub(crate) space: Arc<Space>,
    pub(crate) tag: Arc<str>,
    pub(crate) digest: Digest,
}

impl Invalidation {
    pub(super) fn notice(&self, origin: Token) -> Vec<u8> {
        Notice::of_tag(&self.space.table, &self.tag, origin)
    }
}

/// What a log calls the invalidation of a tag in a table. The table's name is empty for all.
#[cfg(any(feature = "redis", feature = "postgres"))]
pub(super) fn logged_name(digest: &[u8], table: &str) -> Vec<u8> {
    [digest, table.as_bytes()].concat()
}

/// The names of all the invalidations that reach this value.
#[cfg(any(feature = "redis", feature = "postgres"))]
pub(super) fn names_reaching(space: &Space, value: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let digests = crate::shared::codec::digests_in(value).iter();
    digests.flat_map(|digest| [&*space.table, ""].map(|table| logged_name(digest, table)))
}
