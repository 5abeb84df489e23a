//! Format 3: what is known of a value, and then the value itself in format 1 or 2.

use sha2::{Digest as _, Sha256};

use crate::store::contract::Digest;

const HEADER: [u8; 2] = [0xEB, 3];
/// It shares a byte with the number of tags.
const RELOADABLE: u8 = 0x80;

/// An escaped prefix has no slash.
pub(crate) fn digest(prefix: &str, tag: &str) -> Digest {
    let hash = Sha256::new().chain_update(prefix).chain_update("/").chain_update(tag).finalize();
    std::array::from_fn(|at| hash[at])
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Envelope<'a> {
    /// Those of the value's tags.
    pub(crate) digests: &'a [Digest],
    /// It was loaded, or its table has a loader. So deleting it by mistake does no harm.
    pub(crate) is_reloadable: bool,
}

impl<'a> Envelope<'a> {
    /// A bare value in format 1 or 2 has no tags, and counts as written.
    pub(crate) fn of(bytes: &'a [u8]) -> Self {
        Self::open(bytes).map(|(envelope, _)| envelope).unwrap_or_default()
    }

    /// Gives the value inside too.
    pub(super) fn open(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (&count, rest) = bytes.strip_prefix(&HEADER)?.split_first()?;
        let length = usize::from(count & !RELOADABLE) * size_of::<Digest>();
        let (digests, value) = rest.split_at_checked(length)?;
        Some((Self { digests: digests.as_chunks().0, is_reloadable: count >= RELOADABLE }, value))
    }

    /// Its bytes, and then those that it has `inside`.
    pub(super) fn around(self, inside: &[u8]) -> Vec<u8> {
        let count = self.digests.len() as u8 | if self.is_reloadable { RELOADABLE } else { 0 };
        [&HEADER[..], &[count], self.digests.as_flattened(), inside].concat()
    }
}
