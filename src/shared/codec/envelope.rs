//! Format 3, which is a value of another format with digests of its tags before it.

use sha2::{Digest as _, Sha256};

const TAGGED: [u8; 2] = [0xEB, 3];
/// It shares a byte with the number of tags.
const RELOADABLE: u8 = 0x80;

/// Stands for one tag under one prefix.
pub(crate) type Digest = [u8; 16];

/// An escaped prefix has no slash.
pub(crate) fn digest(prefix: &str, tag: &str) -> Digest {
    let hash = Sha256::new().chain_update(prefix).chain_update("/").chain_update(tag).finalize();
    std::array::from_fn(|at| hash[at])
}

pub(crate) struct Envelope<'a> {
    pub(crate) digests: &'a [Digest],
    /// It was loaded, or its table has a loader. So deleting it by mistake does no harm.
    pub(crate) is_reloadable: bool,
    pub(crate) value: &'a [u8],
}

impl<'a> Envelope<'a> {
    pub(crate) fn open(bytes: &'a [u8]) -> Option<Self> {
        let (&count, rest) = bytes.strip_prefix(&TAGGED)?.split_first()?;
        let length = usize::from(count & !RELOADABLE) * size_of::<Digest>();
        let (digests, value) = rest.split_at_checked(length)?;
        Some(Self { digests: digests.as_chunks().0, is_reloadable: count >= RELOADABLE, value })
    }

    pub(crate) fn seal(&self) -> Vec<u8> {
        let count = self.digests.len() as u8 | if self.is_reloadable { RELOADABLE } else { 0 };
        [&TAGGED[..], &[count], self.digests.as_flattened(), self.value].concat()
    }
}

pub(crate) fn digests_in(bytes: &[u8]) -> &[Digest] {
    Envelope::open(bytes).map_or(&[], |envelope| envelope.digests)
}
